"""`mgym eval`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType
from rich.text import Text

from modelgym_cli.cli import views
from modelgym_cli.cli.options import (
    GateOptions,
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
    from modelgym_cli.api.evaluate.results import EvalResult

_ANSWERS = "Answers"
_CHANGES_SHOWN = 10
_CHARACTERS_SHOWN = 60


def eval(
    *,
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The original model.", show_default=False)],
    engine: Annotated[
        Path | None,
        typer.Argument(help="An engine, or a second ONNX file. Default: MODEL.engine.", show_default=False),
    ] = None,
    data: Annotated[
        Path,
        option(None, "--data", metavar="PATH", help="Labelled rows or .npz, class folders, COCO JSON, a BEIR folder."),
    ],
    no_engine: Annotated[bool, option(None, "--no-engine", help="Score the rewritten graph, on the CPU.")] = False,
    samples: Annotated[
        int | None, option(None, "--samples", metavar="N", help="Score this many, chosen at random.", default="all")
    ] = None,
    seed: Annotated[
        int,
        option(None, "--seed", metavar="N", help="The seed of --samples and of the confidence interval.", default="0"),
    ] = 0,
    junit: Annotated[Path | None, option(None, "--junit", metavar="FILE.xml", help="Write a JUnit report.")] = None,
    report: Report = None,
    gate: GateOptions,
    task: Annotated[str | None, option(_ANSWERS, "--task", metavar="NAME", help="The task, as in mgym run.")] = None,
    output_name: Annotated[
        str | None,
        option(_ANSWERS, "--output-name", metavar="NAME", help="The output to score, if the model has several."),
    ] = None,
    pooling: Annotated[
        str | None,
        option(_ANSWERS, "--pooling", metavar="MODE", help="Pool token vectors into an embedding: mean, cls or max."),
    ] = None,
    reading: ReadingOptions,
    precision_settings: PrecisionOptions,
    shapes: ShapeOptions,
    engine_options: LoadingOptions,
    terminal: TerminalOptions,
) -> None:
    """Score the ONNX model and its engine on labelled data, by the task's own metric."""
    from modelgym_cli.api.evaluate import run

    with terminal.watching():
        result = run.evaluate(
            model,
            engine,
            data=data,
            metric=gate.metric,
            max_drop=gate.max_drop,
            label_column=gate.label_column,
            no_engine=no_engine,
            data_options=reading,
            samples=samples,
            seed=seed,
            task=task,
            output_name=output_name,
            pooling=pooling,
            precision=precision_settings,
            shapes=shapes,
            junit=junit,
            report=report,
            sdk=engine_options.sdk,
            device=engine_options.device,
            plugins=engine_options.plugins,
            allow_host_code=engine_options.allow_host_code,
        )
    terminal.show(result, render_evaluation)
    if not result.passed:
        raise typer.Exit(CheckFailedError.exit_code)


def render_evaluation(result: "EvalResult") -> Iterator[RenderableType]:
    """Yield the verdict, the two scores side by side, and the first answers that changed."""
    scope = f"({result.candidate_name}; {views.counted(result.samples, 'sample')})"
    verdict = "Scored" if result.max_drop is None else "Passed"
    if not result.passed:
        yield views.headline("FAILED", f"{scope}: {result.problem}.", "bold red")
    elif result.source_at_chance:
        yield views.headline(f"{verdict}, but the source is not clearly above chance", scope, "bold yellow")
    else:
        yield views.headline(verdict, scope)
    if not result.engine_ran:
        yield Text("No engine was run. This scored only the graph, on the CPU.", "yellow")
    yield ""
    yield views.table(("Metric", "Source", "Candidate", "Drop", "95% interval", "Limit"), [_scores(result)])
    yield ""
    yield from _changes(result)
    yield from result.notes


def _scores(result: "EvalResult") -> list[str]:
    low, high = result.interval
    return [
        f"{result.description} (lower is better)" if result.lower_is_better else result.description,
        f"{result.source:.4f}",
        f"{result.candidate:.4f}",
        views.number(result.drop, ".4f"),
        f"{views.number(low, '.4f')} to {views.number(high, '.4f')}",
        views.number(result.max_drop, "g"),
    ]


def _changes(result: "EvalResult") -> Iterator[RenderableType]:
    if not result.changed:
        yield "No answer changed."
        return
    counts = f"{result.count('worse')} for the worse, {result.count('better')} for the better"
    more = " --json lists all." if len(result.changed) > _CHANGES_SHOWN else ""
    yield f"{views.counted(len(result.changed), 'answer')} changed: {counts}.{more}"
    yield ""
    rows = []
    for change in result.changed[:_CHANGES_SHOWN]:
        sample = views.lines(filter(None, [change.place, _shortened(change.text)]))
        rows.append([sample, *map(_shortened, (change.label, change.source, change.candidate)), change.effect])
    yield views.table(("Sample", "Label", "Source", "Candidate", "Effect"), rows)
    if result.notes:
        yield ""


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[: _CHARACTERS_SHOWN - 3]}..."
