"""`mgym bench`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.options import LoadingOptions, Report, ShapeOptions, TerminalOptions, option
from modelgym_cli.errors import InputError

if TYPE_CHECKING:
    from modelgym_cli.api.bench.results import BenchResult, Timing

_LAYERS_SHOWN = 15


def bench(
    *,
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The model.", show_default=False)],
    engines: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[ENGINE]...", help="Default: MODEL.engine, if it exists.", show_default=False),
    ] = None,
    backends: Annotated[
        list[str] | None, option(None, "--backends", metavar="A,B", help="onnx, trt or torch.", default="onnx,trt")
    ] = None,
    batch_sizes: Annotated[
        list[str] | None, option(None, "--batch-sizes", metavar="N,N", help="The batches to time.", default="1,8,32")
    ] = None,
    runs: Annotated[int, option(None, "--runs", metavar="N", help="Timed runs for each.", default="200")] = 200,
    layers: Annotated[bool, option(None, "--layers", help="Time each layer of an engine too.")] = False,
    torch_model: Annotated[
        str | None,
        option(None, "--torch-model", metavar="MODEL", help="A Hub id or a folder.", default="the export's source"),
    ] = None,
    out: Annotated[Path | None, option(None, "--out", metavar="FILE.json", help="Save the results.")] = None,
    report: Report = None,
    shapes: ShapeOptions,
    loading: LoadingOptions,
    terminal: TerminalOptions,
) -> None:
    """Time a model on ONNX Runtime, TensorRT and PyTorch."""
    sizes = [word.strip() for text in batch_sizes or () for word in text.split(",")]
    if not all(word.isascii() and word.isdecimal() and len(word) < 19 for word in sizes):
        raise InputError(f"Cannot read --batch-sizes {','.join(sizes)}.", "Give whole numbers: 1,8,32.")
    from modelgym_cli.api.bench import run

    with terminal.watching():
        result = run.bench(
            model,
            engines or (),
            backends=backends or (),
            batch_sizes=map(int, sizes),
            shapes=shapes,
            runs=runs,
            layers=layers,
            torch_model=torch_model,
            out=out,
            report=report,
            **loading,
        )
    terminal.show(result, lambda timed: _render(timed, terminal.verbose))


def _render(result: "BenchResult", verbose: bool) -> Iterator[RenderableType]:
    gpu = result.machine["gpu"]
    place = [gpu["name"] if gpu else "no GPU", *(f"{axis}={size}" for axis, size in result.sizes.items())]
    yield views.headline("Timed", f"{result.model} ({', '.join(place)}), in milliseconds")
    yield ""
    headings = ("Back end", "On", "Batch", "GPU only", "Median", "p90", "p99", "Samples/s", "Memory")
    yield views.table(headings, map(_row, result.timings))
    for timing in result.timings:
        if timing.layers:
            slowest = sorted(timing.layers.items(), key=lambda layer: -layer[1])[: None if verbose else _LAYERS_SHOWN]
            total = sum(timing.layers.values()) or 1
            yield ""
            yield f"{timing.name} at batch {timing.batch}: the slowest {len(slowest)} of {len(timing.layers)} layers"
            yield views.table(("ms", "Share", "Layer"), [(f"{t:.4f}", f"{t / total:.1%}", n) for n, t in slowest])
    if result.notes:
        yield ""
        yield from result.notes


def _row(timing: "Timing") -> list[object]:
    whole = timing.end_to_end
    return [
        timing.backend,
        timing.name,
        timing.batch,
        f"{timing.gpu.median:.3f}" if timing.gpu else "-",
        *(f"{value:.3f}" for value in (whole.median, whole.p90, whole.p99)),
        f"{timing.throughput:,.0f}",
        "-" if timing.memory_bytes is None else views.size_text(timing.memory_bytes),
    ]
