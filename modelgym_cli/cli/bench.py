"""`mgym bench`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.options import LoadingOptions, ReadingOptions, Report, ShapeOptions, TerminalOptions, option
from modelgym_cli.errors import InputError

if TYPE_CHECKING:
    from modelgym_cli.api.bench.results import BenchResult, Timing

_LAYERS_SHOWN = 15
# Up to 18 digits, which always fit 64 bits.
_WHOLE_NUMBER = re.compile(r"[0-9]{1,18}")


def bench(
    *,
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The model.", show_default=False)],
    engines: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[ENGINE]...", help="The engines to time. Default: MODEL.engine, if it exists.", show_default=False
        ),
    ] = None,
    backends: Annotated[
        list[str] | None,
        option(None, "--backends", metavar="A,B", help="Any of onnx, trt and torch.", default="onnx,trt"),
    ] = None,
    batch_sizes: Annotated[
        list[str] | None, option(None, "--batch-sizes", metavar="N,N", help="The batches to time.", default="1,8,32")
    ] = None,
    data: Annotated[
        Path | None, option(None, "--data", metavar="PATH", help="Real samples, in place of generated inputs.")
    ] = None,
    runs: Annotated[
        int, option(None, "--runs", metavar="N", help="Timed runs for each backend and batch size.", default="200")
    ] = 200,
    layers: Annotated[bool, option(None, "--layers", help="Time each layer of an engine too.")] = False,
    torch_model: Annotated[
        str | None,
        option(
            None,
            "--torch-model",
            metavar="MODEL",
            help="The torch backend's model: a Hub id or a folder.",
            default="the export's source",
        ),
    ] = None,
    trust_remote_code: Annotated[
        bool, option(None, "--trust-remote-code", help="Run Python code that comes with the PyTorch model.")
    ] = False,
    out: Annotated[Path | None, option(None, "--out", metavar="FILE.json", help="Save the results.")] = None,
    report: Report = None,
    shapes: ShapeOptions,
    reading: ReadingOptions,
    engine_options: LoadingOptions,
    terminal: TerminalOptions,
) -> None:
    """Time a model on ONNX Runtime, TensorRT and PyTorch."""
    sizes = parse_batch_sizes(batch_sizes or [])
    from modelgym_cli.api.bench import run

    with terminal.watching():
        result = run.bench(
            model,
            engines or (),
            backends=backends or (),
            batch_sizes=sizes,
            shapes=shapes,
            runs=runs,
            layers=layers,
            torch_model=torch_model,
            trust_remote_code=trust_remote_code,
            out=out,
            report=report,
            sdk=engine_options.sdk,
            device=engine_options.device,
            plugins=engine_options.plugins,
            allow_host_code=engine_options.allow_host_code,
            data=data,
            data_options=reading,
        )
    terminal.show(result, lambda timed: _render(timed, terminal.verbose))


def parse_batch_sizes(texts: list[str]) -> list[int]:
    """Read the text of each --batch-sizes."""
    if not texts:
        return []
    words = [word.strip() for word in ",".join(texts).split(",")]
    if not all(_WHOLE_NUMBER.fullmatch(word) for word in words):
        raise InputError(f"Cannot read --batch-sizes {','.join(words)}.", "Give whole numbers: 1,8,32.")
    return [int(word) for word in words]


def _render(result: "BenchResult", verbose: bool) -> Iterator[RenderableType]:
    gpu = result.machine["gpu"]
    conditions = [gpu["name"] if gpu else "no GPU"]
    conditions += [f"{axis}={size}" for axis, size in result.sizes.items()]
    yield views.headline("Timed", f"{result.model} ({', '.join(conditions)}), in milliseconds")
    yield ""
    headings = ("Back end", "On", "Batch", "GPU only", "Median", "p90", "p99", "Samples/s", "Memory")
    yield views.table(headings, map(_timing_row, result.timings))
    for timing in result.timings:
        yield from _render_layers(timing, every_layer=verbose)
    if result.notes:
        yield ""
        yield from result.notes


def _timing_row(timing: "Timing") -> list[object]:
    return [
        timing.backend,
        timing.name,
        timing.batch,
        f"{timing.gpu.median:.3f}" if timing.gpu else "-",
        f"{timing.end_to_end.median:.3f}",
        f"{timing.end_to_end.p90:.3f}",
        f"{timing.end_to_end.p99:.3f}",
        f"{timing.throughput:,.0f}",
        "-" if timing.memory_bytes is None else views.size_text(timing.memory_bytes),
    ]


def _render_layers(timing: "Timing", every_layer: bool) -> Iterator[RenderableType]:
    times = timing.layers
    if not times:
        return
    slowest = sorted(times, key=lambda name: times[name], reverse=True)
    if not every_layer:
        slowest = slowest[:_LAYERS_SHOWN]
    total = sum(times.values()) or 1
    rows = [(f"{times[name]:.4f}", f"{times[name] / total:.1%}", name) for name in slowest]
    yield ""
    yield f"{timing.name} at batch {timing.batch}: the slowest {len(slowest)} of {len(times)} layers"
    yield views.table(("ms", "Share", "Layer"), rows)
