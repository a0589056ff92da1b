"""`mgym calibrate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.options import EditOptions, ReadingOptions, ShapeOptions, TerminalOptions, option
from modelgym_cli.settings.precision import CalibrationMethod

if TYPE_CHECKING:
    from modelgym_cli.api.calibrate import CalibrationResult


def calibrate(
    *,
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The fp32 model.", show_default=False)],
    data: Annotated[Path, option(None, "--data", metavar="PATH", help="Samples like the model's real inputs.")],
    output: Annotated[
        Path | None, option(None, "--output", "-o", metavar="FILE", help="The table.", default="MODEL.cache")
    ] = None,
    method: Annotated[
        str,
        option(
            None,
            "--method",
            metavar="NAME",
            help=f"How values become ranges: {', '.join(CalibrationMethod)}.",
            default="mse",
        ),
    ] = "mse",
    samples: Annotated[
        int | None, option(None, "--samples", metavar="N", help="Read at most this many samples.")
    ] = None,
    all_tensors: Annotated[
        bool, option(None, "--all-tensors", help="Give a range even to tensors that are sensitive to 8 bits.")
    ] = False,
    reading: ReadingOptions,
    shapes: ShapeOptions,
    edits: EditOptions,
    terminal: TerminalOptions,
) -> None:
    """Measure activation ranges on the CPU, and write a TensorRT calibration cache."""
    from modelgym_cli.api.calibrate import calibrate as write_table

    with terminal.watching():
        result = write_table(
            model,
            data,
            output,
            method=method,
            samples=samples,
            all_tensors=all_tensors,
            data_options=reading,
            shapes=shapes,
            cut_at=edits.cut_at,
            freeze=edits.freeze,
        )
    build = ["build", model, "--int8", "--calib-table", result.output, *shapes.to_flags(), *edits.to_flags()]
    terminal.show(result, lambda written: _render(written, views.command(*build), terminal.verbose))


def _render(result: "CalibrationResult", next_command: str, verbose: bool) -> Iterator[RenderableType]:
    tensors = views.counted(len(result.table.scales), "tensor")
    samples = views.counted(result.samples, "sample")
    yield views.headline("Wrote", f"{result.output} ({tensors}, {samples}, {result.method})")
    if result.left_out:
        sensitive = views.counted(len(result.left_out), "tensor")
        left = f"Left in float, with a scale of 0: {sensitive} that 8 bits would hurt."
        yield left if verbose else f"{left} -v says which."
        if verbose:
            rows = [(name, f"{error:.1e}") for name, error in result.left_out.items()]
            yield from ("", views.table(("Tensor", "Output error"), rows), "")
    yield f"Next: {next_command}"
