"""`mgym inspect`."""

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

_ENTRIES_SHOWN = 20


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
    loading: LoadingOptions,
    terminal: TerminalOptions,
) -> None:
    """Show what is in an ONNX model, an engine or a calibration table."""
    from modelgym_cli.api.inspect.run import inspect_file

    with terminal.watching():
        info = inspect_file(file, layers=layers, model=model, **loading)
    if info.kind == "onnx":
        terminal.show(info, _render_onnx)
    elif info.kind == "table":
        terminal.show(info, lambda table: _render_table(table, layers))
    else:
        terminal.show(info, lambda engine: _render_engine(engine, terminal.verbose))


def _render_onnx(info: "OnnxInfo") -> Iterator[RenderableType]:
    yield views.headline("ONNX model", f"{info.path} ({views.size_text(info.bytes)})", "bold")
    facts = [
        ("Opset", f"{info.opset} (IR version {info.ir_version})"),
        ("Made by", info.producer or "not stated"),
    ]
    if export := info.export:
        facts.append(("Source", export.source + (f" at {export.revision[:12]}" if export.revision else "")))
        facts += [("Task", export.task)] if export.task else []
        facts += [(f"Axis {name}", f"{a.min} to {a.max}") for name, a in export.axis_limits.items() if a.max]
    weights = ", ".join(f"{views.size_text(size)} {dtype}" for dtype, size in info.weight_bytes.items())
    facts.append(("Weights", weights or "none"))
    if info.unsupported is None:
        facts.append(("TensorRT", f"Operators not checked. {info.support_note}"))
    elif info.unsupported:
        facts.append(("TensorRT", f"{info.support_note} cannot take: {', '.join(info.unsupported)}"))
    else:
        facts.append(("TensorRT", f"{info.support_note} knows every operator"))
    yield views.table(("", ""), facts)
    yield from views.tensors(info.inputs, info.outputs)
    yield ""
    operators = ", ".join(f"{name} {count}" for name, count in info.operators.items())
    yield views.table(("", ""), [(views.counted(sum(info.operators.values()), "node"), operators)])
    if info.layers is not None:
        yield ""
        rows = [(layer.name, layer.type, ", ".join(layer.outputs)) for layer in info.layers]
        yield views.table(("Node", "Operator", "Outputs"), rows)


def _render_engine(info: "EngineInfo", verbose: bool) -> Iterator[RenderableType]:
    yield views.headline("Engine", f"{info.path} ({views.size_text(info.bytes)})", "bold")
    if manifest := info.manifest:
        facts = [
            ("Source", manifest.source["path"]),
            ("Precision", manifest.precision_name),
            ("SDK", f"{manifest.sdk['name']} {manifest.sdk['version']}"),
            ("Built on", manifest.gpu["name"] if manifest.gpu else "a machine with no GPU"),
            *manifest.meta.items(),
        ]
        yield views.table(("", ""), facts)
    if info.prefix is not None:
        yield views.table(("", ""), info.prefix.items() if isinstance(info.prefix, dict) else [("Prefix", info.prefix)])
    yield from views.tensors(info.inputs, info.outputs)
    yield from views.profiles(info.profiles)
    if manifest:
        yield from views.precision(manifest.precision, verbose)
    yield ""
    yield from _render_verdicts(info.verdicts, verbose)
    if info.layers is not None:
        yield ""
        rows = [
            (each.name, each.type or "-", "+".join(each.output_types or "-"), listing(each.nodes))
            for each in info.layers
        ]
        yield views.table(("Layer", "Kind", "Writes", "ONNX nodes"), rows)


def _render_verdicts(verdicts: "Verdicts", verbose: bool) -> Iterator[RenderableType]:
    def named(layers: tuple[str, ...] | None) -> str:
        if not layers:
            return "not known" if layers is None else "none"
        return f"{views.counted(len(layers), 'layer')}: " + (", ".join(layers) if verbose else listing(layers[:3]))

    fused, blocks = verdicts.attention_fused, verdicts.attention_blocks
    attention = f"{fused}, of an unknown number" if blocks is None else f"{fused} of {views.counted(blocks, 'block')}"
    facts = [("Attention fused", "not known" if fused is None else attention)] if blocks != 0 or fused else []
    facts += [("Left in fp32", named(verdicts.fp32_layers)), ("Q/DQ not fused", named(verdicts.unfused_qdq))]
    yield views.table(("", ""), facts)
    if verdicts.note:
        yield verdicts.note


def _render_table(info: "TableInfo", every_entry: bool) -> Iterator[RenderableType]:
    table = info.table
    yield views.headline("Calibration table", f"{info.path} ({table.format}, {len(table.scales)} entries)", "bold")
    facts = [("Header", table.header)] if table.header else []
    if coverage := info.coverage:
        facts.append(("Coverage", f"{coverage.covered} of {views.counted(coverage.needed, 'tensor')} to quantize"))
        facts += [("No entry", listing(coverage.missing))] if coverage.missing else []
        facts += [("No usable scale", listing(coverage.unusable))] if coverage.unusable else []
    if facts:
        yield views.table(("", ""), facts)
    entries = list(table.scales.items())[: None if every_entry else _ENTRIES_SHOWN]
    yield ""
    yield views.table(("Tensor", "Scale", "Range"), [(n, f"{s:.6g}", f"{s * INT8_MAX:.6g}") for n, s in entries])
    if len(entries) < len(table.scales):
        yield f"and {len(table.scales) - len(entries)} more (--layers lists all)"
