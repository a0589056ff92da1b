"""`mgym verify`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType
from rich.text import Text

from modelgym_cli.cli import views
from modelgym_cli.cli.options import (
    BudgetOptions,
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


def verify(
    *,
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The original model.", show_default=False)],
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
        option(
            None,
            "--samples",
            metavar="N",
            help="Generate at least this many samples, or read about this many from --data.",
        ),
    ] = None,
    seed: Annotated[int, option(None, "--seed", metavar="N", help="The seed of generated inputs.", default="0")] = 0,
    against: Annotated[
        str | None,
        option(None, "--against", metavar="MODEL", help="Also compare the ONNX file with this PyTorch model."),
    ] = None,
    trust_remote_code: Annotated[
        bool, option(None, "--trust-remote-code", help="Run Python code that comes with the PyTorch model.")
    ] = False,
    locate: Annotated[
        bool, option(None, "--locate", help="On a failure, find the first node whose result is wrong.")
    ] = False,
    save_failure: Annotated[
        Path | None, option(None, "--save-failure", metavar="DIR", help="Keep a failure's inputs, outputs and command.")
    ] = None,
    junit: Annotated[Path | None, option(None, "--junit", metavar="FILE.xml", help="Write a JUnit report.")] = None,
    report: Report = None,
    budget: BudgetOptions,
    reading: ReadingOptions,
    precision_settings: PrecisionOptions,
    shapes: ShapeOptions,
    engine_options: LoadingOptions,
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
            trust_remote_code=trust_remote_code,
            locate=locate,
            save_failure=save_failure,
            junit=junit,
            report=report,
            sdk=engine_options.sdk,
            device=engine_options.device,
            plugins=engine_options.plugins,
            allow_host_code=engine_options.allow_host_code,
            max_error=budget.max_error,
            min_cosine=budget.min_cosine,
            min_agreement=budget.min_agreement,
            ignore_output=budget.ignore_output,
        )
    terminal.show(result, render_verification)
    if not result.passed:
        raise typer.Exit(CheckFailedError.exit_code)


def render_verification(result: "VerifyResult") -> Iterator[RenderableType]:
    """Yield the verdict, a table of every output's error in every stage, and what to do about a failure."""
    samples = views.counted(result.samples, f"{result.inputs} sample")
    scope = f"{result.precision}, {samples} in {views.counted(result.cases, 'run')}"
    if result.passed:
        yield views.headline("Passed", f"({scope})")
    else:
        yield views.headline("FAILED", f"({scope})", "bold red")
    if not result.engine_ran:
        yield Text("No engine was run. This checked only the graph, on the CPU.", "yellow")
    headings = ("Stage", "Output", "Judged as", "Max error", "Rel. L2", "Limit", "Cosine", "Agreement", "Result")
    yield ""
    yield views.table(headings, _output_rows(result))
    yield "Errors and cosine are the worst sample's. Agreement is over all samples."
    if remarks := list(_remarks(result)):
        yield ""
        yield from remarks


def _output_rows(result: "VerifyResult") -> Iterator[list[object]]:
    for stage in result.stages:
        for output in stage.outputs:
            yield [
                stage.name,
                output.name,
                output.kind,
                views.number(output.max_abs_error, ".1e"),
                views.number(output.relative_l2, ".1e"),
                views.number(output.limit, ".1e"),
                views.number(output.cosine, ".6f"),
                views.number(output.agreement, ".1%"),
                Text("ok", "green") if output.passed else Text("FAIL", "bold red"),
            ]


def _remarks(result: "VerifyResult") -> Iterator[str]:
    for stage in result.stages:
        for output in stage.outputs:
            if output.problem:
                yield f"{stage.name}, '{output.name}', {output.worst_case}: {output.problem}."
    yield from result.notes
    yield from result.advice
    if result.location:
        yield from _location_remarks(result.location)
    if result.saved_to:
        yield f"The inputs, both outputs and repeat.sh are in {result.saved_to}."


def _location_remarks(location: "Location") -> Iterator[str]:
    if location.node:
        place = "near" if location.hidden else "at"
        yield f"The results first diverge {place} '{location.node}' ({location.op}), found in {location.trials} trials."
    if location.remark:
        yield location.remark
    if location.suggestion:
        command = f"mgym build ... {location.suggestion}"
        if location.mends:
            yield f"This fixes the failing input: {command}"
        else:
            yield f"This did not fix it alone, but is the place to start: {command}"
