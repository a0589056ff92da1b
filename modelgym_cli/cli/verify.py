"""`mgym verify`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType
from rich.text import Text

from modelgym_cli.cli import views
from modelgym_cli.cli.options import (
    LoadingOptions,
    PrecisionOptions,
    ReadingOptions,
    Report,
    ShapeOptions,
    TerminalOptions,
    option,
)
from modelgym_cli.errors import CheckFailedError

if TYPE_CHECKING:
    from modelgym_cli.api.verify.results import Location, VerifyResult

_BLAME = {
    "inputs": "The model itself gives NaN on these inputs. Give valid ones with --data.",
    "export": "The ONNX file does not compute what the PyTorch model does.",
    "precision": "The precision loses too much. Try --calib-data or --keep-fp32 when building, or a wider type.",
    "engine": "The engine does not compute what the model does.",
    "onnx": "The two ONNX files do not compute the same thing.",
}


def verify(
    *,
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The reference.", show_default=False)],
    engine: Annotated[
        Path | None,
        typer.Argument(help="An engine, or a second ONNX file. Default: MODEL.engine.", show_default=False),
    ] = None,
    no_engine: Annotated[bool, option(None, "--no-engine", help="Check only the rewritten graph, on the CPU.")] = False,
    atol: Annotated[
        float | None,
        option(None, "--atol", metavar="X", help="NumPy's atol, in place of the default limits."),
    ] = None,
    rtol: Annotated[
        float | None,
        option(None, "--rtol", metavar="X", help="NumPy's rtol, in place of the default limits."),
    ] = None,
    data: Annotated[
        Path | None,
        option(None, "--data", metavar="PATH", help="Real samples, in place of generated inputs."),
    ] = None,
    samples: Annotated[
        int | None,
        option(None, "--samples", metavar="N", help="Generate at least, or read about, this many."),
    ] = None,
    seed: Annotated[int, option(None, "--seed", metavar="N", help="For generated inputs.", default="0")] = 0,
    against: Annotated[
        str | None, option(None, "--against", metavar="MODEL", help="Compare the ONNX file with PyTorch too.")
    ] = None,
    locate: Annotated[bool, option(None, "--locate", help="On a failure, find the first node that is off.")] = False,
    save_failure: Annotated[
        Path | None, option(None, "--save-failure", metavar="DIR", help="Keep a failure's inputs, outputs and command.")
    ] = None,
    junit: Annotated[Path | None, option(None, "--junit", metavar="FILE.xml", help="Write a JUnit report.")] = None,
    report: Report = None,
    reading: ReadingOptions,
    precision_settings: PrecisionOptions,
    shapes: ShapeOptions,
    loading: LoadingOptions,
    terminal: TerminalOptions,
) -> None:
    """Run ONNX Runtime and the engine on the same inputs, and compare every output."""
    from modelgym_cli.api.verify import run

    with terminal.watching():
        result = run.verify(
            model,
            engine,
            no_engine=no_engine,
            atol=atol,
            rtol=rtol,
            data=data,
            data_options=reading,
            samples=samples,
            seed=seed,
            precision=precision_settings,
            shapes=shapes,
            against=against,
            locate=locate,
            save_failure=save_failure,
            junit=junit,
            report=report,
            **loading,
        )
    terminal.show(result, render_verification)
    if not result.passed:
        raise typer.Exit(CheckFailedError.exit_code)


def render_verification(result: "VerifyResult") -> Iterator[RenderableType]:
    scope = f"{result.precision}, {views.counted(result.samples, 'sample')} in {views.counted(result.cases, 'run')}"
    if result.passed:
        yield views.headline("Passed", f"({scope})")
    else:
        yield views.headline("FAILED", f"({scope})", "bold red")
    if not result.engine_ran:
        yield Text("No engine was run. This checked only the graph, on the CPU.", "yellow")
    rows = [
        (
            stage.name,
            output.name,
            views.number(output.max_abs_error, ".1e"),
            views.number(output.relative_l2, ".1e"),
            views.number(output.limit, ".1e"),
            views.number(output.cosine, ".6f"),
            views.number(output.top1_agreement, ".1%"),
            Text("ok", "green") if output.passed else Text("FAIL", "bold red"),
        )
        for stage in result.stages
        for output in stage.outputs
    ]
    yield ""
    yield views.table(("Stage", "Output", "Max error", "Rel. L2", "Limit", "Cosine", "Top-1", "Result"), rows)
    remarks = [
        f"{stage.name}, '{output.name}', {output.worst_case}: {output.problem}."
        for stage in result.stages
        for output in stage.outputs
        if output.problem
    ]
    remarks += [*(_BLAME[cause] for cause in result.blame), *result.notes]
    if location := result.location:
        remarks += _located(location)
    if result.saved_to:
        remarks.append(f"The inputs, both outputs and repeat.sh are in {result.saved_to}.")
    if remarks:
        yield ""
        yield from remarks


def _located(location: "Location") -> Iterator[str]:
    if location.node:
        place = "near" if location.hidden else "at"
        yield f"The results first part {place} '{location.node}' ({location.op}), found in {location.trials} trials."
    if location.remark:
        yield location.remark
    if location.suggestion:
        outcome = (
            "This mends the failing input"
            if location.mends
            else "This did not mend it alone, but is the place to start"
        )
        yield f"{outcome}: mgym build ... {location.suggestion}"
