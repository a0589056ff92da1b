"""Renders the pieces of output that several commands share."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from modelgym_cli.cli.tables import FittedTable
from modelgym_cli.compat.python import format_number
from modelgym_cli.errors import listing
from modelgym_cli.files.escapes import printable
from modelgym_cli.settings.shapes import shape_text
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec

if TYPE_CHECKING:
    from modelgym_cli.formats.manifest import Manifest
    from modelgym_cli.formats.rewrite_report import PrecisionReport, QuantizationReport, Repair, SpeedRewrite

_NAMES_PER_REASON = 2
_TENSORS_IN_BRIEF = 4


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Return a table whose long cells wrap, so that no name is cut. A cell of several lines is made with `lines`."""
    view = FittedTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headings))
    for heading in headings:
        view.add_column(printable(heading), overflow="fold")
    for row in rows:
        cells = [cell if isinstance(cell, Text) else lines([str(cell)]) for cell in row]
        view.add_row(*cells)
    return view


def lines(texts: Iterable[str]) -> Text:
    """Return a table's cell with one line for each text, whatever characters the texts hold."""
    return Text("\n".join(map(printable, texts)))


def facts(rows: Iterable[tuple[str, object]]) -> Table:
    """Return a table of labels and values, with no headings."""
    return table(("", ""), rows)


def headline(word: str, rest: str, style: str = "bold green") -> Text:
    """Return a result's first line, with its first word in `style`."""
    return Text.assemble((word, style), f" {printable(rest)}")


def size_text(size: int) -> str:
    """Write a number of bytes in the largest unit that it fills."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def number(value: float | None, style: str) -> str:
    """Format a number with the format specification `style`, or give a dash if there is none."""
    return "-" if value is None else format_number(value, style)


def counted(count: int, noun: str) -> str:
    """Write a count with its noun: "1 layer", "2 layers"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def tensors(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], *, brief: bool = False
) -> Iterator[RenderableType]:
    """Yield a table of a model's inputs and outputs. A brief one has no headings, and only the first few of each."""
    rows = []
    for role, specs in (("input", inputs), ("output", outputs)):
        shown = specs[: _TENSORS_IN_BRIEF - 1] if brief and len(specs) > _TENSORS_IN_BRIEF else specs
        for spec in shown:
            rows.append(("shape input" if spec.holds_shape else role, spec.name, spec.dtype, spec.shape_text()))
        if len(shown) < len(specs):
            rows.append((role, f"and {len(specs) - len(shown)} more (-v lists all)", "", ""))
    if brief:
        yield table(("", "", "", ""), rows)
    else:
        yield ""
        yield table(("Role", "Name", "Type", "Shape"), rows)


def profiles(engine_profiles: Sequence[Profile]) -> Iterator[RenderableType]:
    """Yield a table of each input's range in each profile."""
    rows = []
    for index, profile in enumerate(engine_profiles):
        for name, bounds in profile.items():
            rows.append((index, name, shape_text(bounds.min), shape_text(bounds.opt), shape_text(bounds.max)))
    yield ""
    yield table(("Profile", "Input", "Min", "Opt", "Max"), rows)


def precision(report: "PrecisionReport", every_node: bool) -> Iterator[RenderableType]:
    """Yield what was done to a graph: its repairs, its speed rewrites, its dtype summary and its quantization."""
    if report.repairs:
        yield ""
        yield from _repairs(report.repairs, every_node)
    if report.rewrites:
        yield ""
        yield from _speed_rewrites(report.rewrites)
    yield ""
    yield from _dtype_summary(report, every_node)
    if report.quantization:
        yield ""
        yield from _quantization(report.quantization, every_node)


def precision_in_brief(report: "PrecisionReport") -> Iterator[RenderableType]:
    """Yield a line or two on what was done to a graph, and whatever makes it differ from the source."""
    if report.repairs:
        yield from _repairs(report.repairs, every_node=False)
    rewritten = counted(sum(bool(rewrite.applied) for rewrite in report.rewrites), "speed rewrite")
    yield f"{_node_counts(report)}; {rewritten}. -v says which, and why."
    yield from _approximations(report.rewrites)
    if report.quantization:
        yield _quantized_share(report.quantization)


def _repairs(repairs: Sequence["Repair"], every_node: bool) -> Iterator[RenderableType]:
    applied = [repair for repair in repairs if repair.nodes]
    yield f"Repairs: {', '.join(f'{repair.name} x{len(repair.nodes)}' for repair in applied) or 'none'}"
    for repair in applied:
        if repair.limit and repair.error is not None:
            yield (
                f"Inexact: {repair.name} changes a tensor by up to {repair.error:.1e}, and may by {repair.limit:.1e}."
            )
    declined = defaultdict(list)
    for repair in repairs:
        for name, reason in repair.declined.items():
            declined[repair.name, reason].append(name)
    yield from names_by_reason(("Not repaired by", "Nodes", "Because"), declined, every_node)


def _speed_rewrites(rewrites: Sequence["SpeedRewrite"]) -> Iterator[str]:
    applied = ", ".join(f"{rewrite.name} x{rewrite.applied}" for rewrite in rewrites if rewrite.applied)
    yield f"Speed rewrites: {applied or 'none'}"
    yield from _approximations(rewrites)
    for rewrite in rewrites:
        for reason, count in rewrite.declined.items():
            yield f"Not applied: {rewrite.name} x{count}, since {reason}."


def _approximations(rewrites: Sequence["SpeedRewrite"]) -> Iterator[str]:
    for rewrite in rewrites:
        if rewrite.applied and rewrite.max_error:
            yield f"Approximate: {rewrite.name} is within {rewrite.max_error:.1e} of the function that it replaces."


def _node_counts(report: "PrecisionReport") -> str:
    counts = ", ".join(f"{count} in {dtype}" for dtype, count in report.nodes.items())
    return f"Nodes: {counts or 'no floats'}"


def _dtype_summary(report: "PrecisionReport", every_node: bool) -> Iterator[RenderableType]:
    from modelgym_cli.formats.rewrite_report import UNCOUNTED_OPS

    yield _node_counts(report)
    kept = defaultdict(list)
    for node in report.kept:
        # The table must add up to the counts above it.
        if node.op not in UNCOUNTED_OPS:
            kept[node.type, node.reason].append(node.name)
    yield from names_by_reason(("Kept in", "Nodes", "Because"), kept, every_node)


def _quantized_share(report: "QuantizationReport") -> str:
    clauses = [f"{report.quantized} of {counted(report.products, 'weight layer')}, {report.share:.1%} of their MACs"]
    if report.weights_only_share:
        clauses.append(f"{report.weights_only_share:.1%} more has only its weights in 8 bits")
    if report.smoothed:
        clauses.append(f"{report.smoothed} smoothed")
    return f"{report.type}: {'; '.join(clauses)}"


def _quantization(report: "QuantizationReport", every_node: bool) -> Iterator[RenderableType]:
    yield _quantized_share(report)
    in_float = defaultdict(list)
    for layer in report.left:
        left = "activations" if layer.weights_quantized else "whole layer"
        in_float[left, layer.reason].append(layer.name)
    yield from names_by_reason(("Left in float", "Layers", "Because"), in_float, every_node)


def names_by_reason(
    headings: Sequence[str], groups: Mapping[tuple[str, str], list[str]], every_node: bool
) -> Iterator[RenderableType]:
    """Yield a table with a row for each outcome and reason, and the names of the nodes that share them."""
    if not groups:
        return
    rows = []
    for (outcome, reason), names in groups.items():
        shown = names if every_node else _shortened(names)
        rows.append((outcome, lines(shown), reason))
    yield ""
    yield table(headings, rows)


def _shortened(names: list[str]) -> list[str]:
    hidden = len(names) - _NAMES_PER_REASON
    # One more name takes no more room than the line that would count it.
    if hidden <= 1:
        return names
    return [*names[:_NAMES_PER_REASON], f"and {hidden} more (-v lists all)"]


def engine_extras(manifest: "Manifest") -> Iterator[RenderableType]:
    """Yield a table of an engine's task and of `engine_facts`."""
    rows = [("Task", manifest.task)] if manifest.task else []
    if rows := rows + engine_facts(manifest):
        yield ""
        yield facts(rows)


def engine_facts(manifest: "Manifest") -> list[tuple[str, str]]:
    """Say what lies beside an engine, where it fell back, and what it does to an image before the model sees it."""
    rows = []
    if manifest.edits.cut_at:
        rows.append(("Cut at", ", ".join(manifest.edits.cut_at)))
    if frozen := manifest.edits.freeze:
        rows.append(("Frozen", " ".join(f"{name}={value}" for name, value in frozen.items())))
    if (layers := manifest.settings.get("gpu_fallback_layers")) is not None:
        rows.append(("DLA core", str(manifest.settings.get("dla_core"))))
        rows.append(("On the GPU", listing(layers)))
    if tensors := manifest.settings.get("tensors_without_scales"):
        rows.append(("No INT8 scale", listing(tensors)))
    if manifest.processor:
        rows.append(("Processor", manifest.processor.folder))
    if image := manifest.io.image:
        scale, offset = (", ".join(f"{value:.4g}" for value in each) for each in (image.scale, image.offset))
        order = ", in BGR order" if image.is_bgr else ""
        rows.append(("Normalizes", f"{image.name} * ({scale}) + ({offset}){order}"))
    return rows


def command(*words: object) -> str:
    """Write an mgym command so that it can be pasted into a shell."""
    return shlex.join(["mgym", *map(str, words)])
