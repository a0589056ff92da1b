"""`mgym inspect`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.options import LoadingOptions, TerminalOptions, option
from modelgym_cli.errors import listing
from modelgym_cli.formats.tables.table import INT8_MAX

if TYPE_CHECKING:
    from modelgym_cli.api.inspect.engine_layers import Verdicts
    from modelgym_cli.api.inspect.engines import EngineInfo
    from modelgym_cli.api.inspect.models import OnnxInfo
    from modelgym_cli.api.inspect.tables import TableInfo
    from modelgym_cli.formats.export_metadata import ExportMetadata
    from modelgym_cli.formats.manifest import Manifest

_ENTRIES_SHOWN = 20
_LAYER_NAMES_SHOWN = 3
_REVISION_DIGITS = 12


def inspect(
    *,
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="An ONNX model, an engine or a calibration table.", show_default=False),
    ],
    layers: Annotated[bool, option(None, "--layers", help="List every layer, or every entry of a table.")] = False,
    model: Annotated[
        Path | None, option(None, "--model", metavar="MODEL.onnx", help="Show how much of this model a table covers.")
    ] = None,
    engine_options: LoadingOptions,
    terminal: TerminalOptions,
) -> None:
    """Show what is in an ONNX model, an engine or a calibration table."""
    from modelgym_cli.api.inspect.run import inspect_file

    with terminal.watching():
        info = inspect_file(
            file,
            layers=layers,
            model=model,
            sdk=engine_options.sdk,
            device=engine_options.device,
            plugins=engine_options.plugins,
            allow_host_code=engine_options.allow_host_code,
        )
    if info.kind == "onnx":
        terminal.show(info, lambda onnx: _render_onnx(onnx, terminal.verbose))
    elif info.kind == "table":
        terminal.show(info, lambda table: _render_table(table, layers))
    else:
        terminal.show(info, lambda engine: _render_engine(engine, terminal.verbose))


def _render_onnx(info: "OnnxInfo", verbose: bool) -> Iterator[RenderableType]:
    yield views.headline("ONNX model", f"{info.path} ({views.size_text(info.bytes)})", "bold")
    yield views.facts(_onnx_facts(info))
    yield from views.tensors(info.inputs, info.outputs)
    nodes = views.counted(sum(info.operators.values()), "node")
    operators = ", ".join(f"{name} {count}" for name, count in info.operators.items())
    yield ""
    yield views.facts([(nodes, operators)])
    yield from _render_unsupported_nodes(info, verbose)
    if info.layers is not None:
        rows = [(layer.name, layer.type, ", ".join(layer.outputs)) for layer in info.layers]
        yield ""
        yield views.table(("Node", "Operator", "Outputs"), rows)


def _render_unsupported_nodes(info: "OnnxInfo", every_node: bool) -> Iterator[RenderableType]:
    groups = defaultdict(list)
    for node in info.unsupported_nodes or ():
        if node.repaired:
            outcome = f"It repairs them with {node.rule}." if node.rule else "It drops them, as nothing reads them."
        elif node.rule:
            outcome = f"{node.rule} declines, since {node.reason}."
        else:
            outcome = f"It cannot repair them, since {node.reason}."
        groups[node.type, outcome].append(node.name)
    yield from views.names_by_reason(("TensorRT cannot take", "Nodes", "What build does"), groups, every_node)


def _onnx_facts(info: "OnnxInfo") -> Iterator[tuple[str, str]]:
    yield "Opset", f"{info.opset} (IR version {info.ir_version})"
    yield "Made by", info.producer or "not stated"
    if info.export:
        yield from _export_facts(info.export)
    weights = ", ".join(f"{views.size_text(size)} {dtype}" for dtype, size in info.weight_bytes.items())
    yield "Weights", weights or "none"
    if info.unsupported is None:
        yield "TensorRT", f"Operators not checked. {info.support_note}"
    elif info.unsupported:
        yield "TensorRT", f"{info.support_note} cannot take: {', '.join(info.unsupported)}"
    else:
        yield "TensorRT", f"{info.support_note} knows every operator"


def _export_facts(export: "ExportMetadata") -> Iterator[tuple[str, str]]:
    if export.revision:
        yield "Source", f"{export.source} at {export.revision[:_REVISION_DIGITS]}"
    else:
        yield "Source", export.source
    if export.task:
        yield "Task", export.task
    for name, limit in export.axis_limits.items():
        if limit.max or limit.multiple > 1:
            yield f"Axis {name}", str(limit)


def _render_engine(info: "EngineInfo", verbose: bool) -> Iterator[RenderableType]:
    yield views.headline("Engine", f"{info.path} ({views.size_text(info.bytes)})", "bold")
    if info.manifest:
        yield views.facts(_manifest_facts(info.manifest))
    if isinstance(info.prefix, dict):
        yield views.facts(info.prefix.items())
    elif info.prefix is not None:
        yield views.facts([("Prefix", info.prefix)])
    yield from views.tensors(info.inputs, info.outputs)
    yield from views.profiles(info.profiles)
    if info.manifest:
        yield from views.engine_extras(info.manifest)
    if info.row_length:
        exact = f", with exact profiles for {', '.join(map(str, info.ladder))} rows" if info.ladder else ""
        yield ""
        yield f"Packed: any number of texts, in rows of {info.row_length} tokens{exact}."
    if info.manifest:
        yield from views.precision(info.manifest.precision, verbose)
    yield ""
    yield views.facts(_verdict_facts(info.verdicts, verbose))
    if info.verdicts.note:
        yield info.verdicts.note
    if info.layers is not None:
        rows = [
            (layer.name, layer.type or "-", "+".join(layer.output_types or ["-"]), listing(layer.nodes))
            for layer in info.layers
        ]
        yield ""
        yield views.table(("Layer", "Kind", "Writes", "ONNX nodes"), rows)


def _manifest_facts(manifest: "Manifest") -> Iterator[tuple[str, str]]:
    yield "Source", manifest.source["path"]
    yield "Precision", manifest.precision_name
    yield "SDK", f"{manifest.sdk['name']} {manifest.sdk['version']}"
    yield "Built on", manifest.gpu["name"] if manifest.gpu else "a machine with no GPU"
    yield from manifest.meta.items()


def _verdict_facts(verdicts: "Verdicts", verbose: bool) -> Iterator[tuple[str, str]]:
    has_no_attention = verdicts.attention_blocks == 0 and not verdicts.attention_fused
    if not has_no_attention:
        yield "Attention fused", _attention_text(verdicts.attention_fused, verdicts.attention_blocks)
    yield "Left in fp32", _layers_text(verdicts.fp32_layers, verbose)
    yield "Q/DQ not fused", _layers_text(verdicts.unfused_qdq, verbose)


def _attention_text(fused: int | None, blocks: int | None) -> str:
    if fused is None:
        return "not known"
    if blocks is None:
        return f"{fused}, of an unknown number"
    return f"{fused} of {views.counted(blocks, 'block')}"


def _layers_text(layers: tuple[str, ...] | None, every_layer: bool) -> str:
    if layers is None:
        return "not known"
    if not layers:
        return "none"
    shown = layers if every_layer else layers[:_LAYER_NAMES_SHOWN]
    return f"{views.counted(len(layers), 'layer')}: {', '.join(shown)}"


def _render_table(info: "TableInfo", every_entry: bool) -> Iterator[RenderableType]:
    scales = info.table.scales
    yield views.headline("Calibration table", f"{info.path} ({info.table.format}, {len(scales)} entries)", "bold")
    if facts := list(_table_facts(info)):
        yield views.facts(facts)
    entries = list(scales.items())
    if not every_entry:
        entries = entries[:_ENTRIES_SHOWN]
    rows = [(name, f"{scale:.6g}", f"{scale * INT8_MAX:.6g}") for name, scale in entries]
    yield ""
    yield views.table(("Tensor", "Scale", "Range"), rows)
    if len(entries) < len(scales):
        yield f"and {len(scales) - len(entries)} more (--layers lists all)"


def _table_facts(info: "TableInfo") -> Iterator[tuple[str, str]]:
    if info.table.header:
        yield "Header", info.table.header
    coverage = info.coverage
    if coverage is None:
        return
    yield "Coverage", f"{coverage.covered} of {views.counted(coverage.needed, 'tensor')} to quantize"
    if coverage.missing:
        yield "No entry", listing(coverage.missing)
    if coverage.unusable:
        yield "No usable scale", listing(coverage.unusable)
