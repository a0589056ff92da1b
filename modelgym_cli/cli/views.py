"""Pieces of output that several commands share."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from modelgym_cli.settings.shapes import shape_text
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec

if TYPE_CHECKING:
    from modelgym_cli.formats.rewrite_report import PrecisionReport

_NAMES_PER_REASON = 2


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    view = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headings))
    for heading in headings:
        view.add_column(heading, overflow="fold")
    for row in rows:
        view.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    return view


def headline(word: str, rest: str, style: str = "bold green") -> Text:
    return Text.assemble((word, style), f" {rest}")


def size_text(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def tensors(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Iterator[RenderableType]:
    roles = [("shape input" if spec.holds_shape else "input", spec) for spec in inputs]
    roles += [("output", spec) for spec in outputs]
    yield ""
    yield table(("Role", "Name", "Type", "Shape"), [(role, s.name, s.dtype, s.shape_text()) for role, s in roles])


def profiles(found: Sequence[Profile]) -> Iterator[RenderableType]:
    rows = [
        (index, name, *map(shape_text, (bounds.min, bounds.opt, bounds.max)))
        for index, profile in enumerate(found)
        for name, bounds in profile.items()
    ]
    yield ""
    yield table(("Profile", "Input", "Min", "Opt", "Max"), rows)


def precision(report: "PrecisionReport", every_node: bool) -> Iterator[RenderableType]:
    if report.rewrites:
        yield ""
        yield "Speed rewrites: " + (", ".join(f"{r.name} x{r.applied}" for r in report.rewrites if r.applied) or "none")
        for each in report.rewrites:
            yield from (f"Not applied: {each.name} x{count}, since {why}." for why, count in each.declined.items())
    yield ""
    yield "Nodes: " + (", ".join(f"{count} in {dtype}" for dtype, count in report.nodes.items()) or "no floats")
    yield from _by_reason(
        ("Kept in", "Nodes", "Because"), [(n.type, n.name, n.reason) for n in report.kept], every_node
    )
    if eight := report.quantization:
        yield ""
        yield (
            f"{eight.type}: {eight.quantized} of {counted(eight.products, 'weight product')}, "
            f"{eight.share:.1%} of their arithmetic"
            + (
                f"; {eight.weights_only_share:.1%} more has only its weights in 8 bits"
                if eight.weights_only_share
                else ""
            )
            + (f"; {eight.smoothed} smoothed" if eight.smoothed else "")
        )
        left = [("weights" if each.weights_quantized else "nothing", each.name, each.reason) for each in eight.left]
        yield from _by_reason(("In 8 bits", "Products", "Because"), left, every_node)


def _by_reason(
    headings: Sequence[str], nodes: Iterable[tuple[str, str, str]], every_node: bool
) -> Iterator[RenderableType]:
    groups: dict[tuple[str, str], list[str]] = {}
    for outcome, name, reason in nodes:
        groups.setdefault((outcome, reason), []).append(name)
    rows = []
    for (outcome, reason), names in groups.items():
        shown = names if every_node or len(names) <= _NAMES_PER_REASON + 1 else names[:_NAMES_PER_REASON]
        more = [f"and {len(names) - len(shown)} more (-v lists all)"] if len(shown) < len(names) else []
        rows.append((outcome, "\n".join(shown + more), reason))
    if rows:
        yield ""
        yield table(headings, rows)


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
