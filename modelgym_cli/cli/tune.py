"""`mgym tune`."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.options import (
    BudgetOptions,
    GateOptions,
    IoOptions,
    ReadingOptions,
    Report,
    ShapeOptions,
    TargetOptions,
    TerminalOptions,
    option,
)
from modelgym_cli.errors import CheckFailedError
from modelgym_cli.settings.export import ExportSettings

if TYPE_CHECKING:
    from modelgym_cli.tuning.results import Candidate, TuneResult

_EXPORT = "Export"


def tune(
    *,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An ONNX file, or anything export takes.", show_default=False)
    ],
    output: Annotated[
        Path | None, option(None, "--output", "-o", metavar="FILE", help="The engine.", default="MODEL.engine")
    ] = None,
    data: Annotated[
        Path | None, option(None, "--data", metavar="PATH", help="Real samples. Without them, no 8-bit builds.")
    ] = None,
    samples: Annotated[
        int, option(None, "--samples", metavar="N", help="How many samples to read.", default="256")
    ] = 256,
    time_limit: Annotated[
        float | None,
        option(None, "--time-limit", metavar="SECONDS", help="Stop after this long, and keep the best engine so far."),
    ] = None,
    trial_timeout: Annotated[
        float, option(None, "--trial-timeout", metavar="SECONDS", help="Stop a step that takes longer.", default="1800")
    ] = 1800,
    work_dir: Annotated[
        Path | None, option(None, "--work-dir", metavar="DIR", help="Keep every trial here, also after the search.")
    ] = None,
    report: Report = None,
    ray: Annotated[
        str | None, option("Cluster", "--ray", metavar="HOST:PORT", help="Run the trials on this Ray cluster.")
    ] = None,
    gpu: Annotated[
        str | None,
        option(
            "Cluster",
            "--gpu",
            metavar="TYPE",
            help="The type of the cluster's GPUs to use, such as L4.",
            default="its only one",
        ),
    ] = None,
    task: Annotated[str | None, option(_EXPORT, "--task", metavar="NAME", help="The task, as in mgym export.")] = None,
    component: Annotated[
        str | None, option(_EXPORT, "--component", metavar="NAME", help="One part of the model, as in mgym export.")
    ] = None,
    revision: Annotated[
        str | None, option(_EXPORT, "--revision", metavar="REF", help="A branch, tag or commit on the Hub.")
    ] = None,
    trust_remote_code: Annotated[
        bool, option(_EXPORT, "--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False,
    budget: BudgetOptions,
    gate: GateOptions,
    eval_data: Annotated[
        Path | None,
        option(
            "Labelled data", "--eval-data", metavar="PATH", help="Labelled data, as in mgym eval.", default="--data"
        ),
    ] = None,
    reading: ReadingOptions,
    io: IoOptions,
    shapes: ShapeOptions,
    target: TargetOptions,
    terminal: TerminalOptions,
) -> None:
    """Find the fastest engine within an accuracy budget, which is --max-error 0.01 unless one is given."""
    start = time.monotonic()
    from modelgym_cli.tuning import run

    if time_limit is not None and time_limit > 0:
        # Loading the libraries counts too.
        time_limit = max(time_limit - (time.monotonic() - start), 0.001)

    export_settings = ExportSettings(
        task=task or None, component=component or None, revision=revision or None, trust_remote_code=trust_remote_code
    )
    with terminal.watching():
        result = run.tune(
            model,
            output,
            data=data,
            data_options=reading,
            samples=samples,
            max_error=budget.max_error,
            min_cosine=budget.min_cosine,
            min_agreement=budget.min_agreement,
            ignore_output=budget.ignore_output,
            max_drop=gate.max_drop,
            eval_data=eval_data,
            metric=gate.metric,
            label_column=gate.label_column,
            shapes=shapes,
            uint8_images=io.uint8_images,
            io_dtype=io.io_dtype,
            time_limit=time_limit,
            trial_timeout=trial_timeout,
            work_dir=work_dir,
            report=report,
            export_settings=export_settings,
            sdk=target.sdk,
            device=target.device,
            ray=ray,
            gpu=gpu,
        )
    terminal.show(result, _render)
    if not result.passed:
        raise typer.Exit(CheckFailedError.exit_code)


def _render(result: "TuneResult") -> Iterator[RenderableType]:
    scope = f"{result.limits}, on {views.counted(result.checked_samples, 'sample')}"
    if result.winner:
        yield views.headline("Tuned", f"{result.engine} ({result.winner.name}; {scope})")
    else:
        yield views.headline("NOTHING FITS", f"({scope})", "bold red")
    yield ""
    yield _table(result)
    yield ""
    yield from result.notes
    if result.command:
        yield f"To build it again: {result.command}"
    elif nearest := result.nearest:
        yield f"The nearest is {nearest.name}: {nearest.reason}. The engines are kept for a run with a wider budget."


def _table(result: "TuneResult") -> RenderableType:
    def row(candidate: "Candidate") -> dict[str, str]:
        cells = {
            "Candidate": candidate.name,
            f"GPU ms for {result.batch}": views.number(candidate.latency_ms, ".3f"),
            "Error": views.number(candidate.error, ".1e"),
        }
        if result.budget.min_cosine:
            cells["Cosine"] = views.number(candidate.cosine, ".6f")
        if result.budget.min_agreement:
            cells["Agreement"] = views.number(candidate.agreement, ".1%")
        if result.metric:
            cells[f"Drop from {result.source_score:.4f}"] = views.number(candidate.drop, ".4f")
        cells["Size"] = "-" if candidate.bytes is None else views.size_text(candidate.bytes)
        cells["Outcome"] = f"{candidate.status}: {candidate.reason}" if candidate.reason else str(candidate.status)
        return cells

    rows = [row(candidate) for candidate in result.candidates]
    return views.table(list(rows[0]), [list(cells.values()) for cells in rows])
