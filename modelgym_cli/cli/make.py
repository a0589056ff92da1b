"""`mgym make`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from modelgym_cli.cli import views
from modelgym_cli.cli.options import BudgetOptions, TerminalOptions, option
from modelgym_cli.errors import CheckFailedError

if TYPE_CHECKING:
    from modelgym_cli.project.results import MakeResult, TargetResult


def make(
    *,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="The models to make. Default: all.", show_default=False),
    ] = None,
    file: Annotated[
        Path, option(None, "--file", "-f", metavar="FILE", help="The project file.", default="mgym.toml")
    ] = Path("mgym.toml"),
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="The engines' folder. Default: out, beside the file."),
    ] = None,
    jobs: Annotated[
        int | None,
        option(None, "--jobs", "-j", metavar="N", help="How many steps run at once.", default="one for each GPU"),
    ] = None,
    ray: Annotated[
        str | None, option(None, "--ray", metavar="HOST:PORT", help="Run the steps on this Ray cluster.")
    ] = None,
    step_timeout: Annotated[
        float, option(None, "--step-timeout", metavar="SECONDS", help="Stop a step that takes longer.", default="3600")
    ] = 3600,
    dry_run: Annotated[bool, option(None, "--dry-run", help="Only say which steps would run.")] = False,
    no_engine: Annotated[
        bool, option(None, "--no-engine", help="Check only the rewritten graphs, on the CPU, and time nothing.")
    ] = False,
    baseline: Annotated[
        Path | None,
        option(
            None, "--baseline", metavar="FILE.json", help="An earlier --json result. A target that got worse fails."
        ),
    ] = None,
    junit: Annotated[Path | None, option(None, "--junit", metavar="FILE.xml", help="Write a JUnit report.")] = None,
    report: Annotated[Path | None, option(None, "--report", metavar="FILE.html", help="Write a report.")] = None,
    budget: BudgetOptions,
    terminal: TerminalOptions,
) -> None:
    """Build and check the engines of a project file, where something has changed."""
    from modelgym_cli.cli import project_keys

    with terminal.watching():
        result = project_keys.make(
            file,
            names or (),
            output=output,
            jobs=jobs,
            step_timeout=step_timeout,
            dry_run=dry_run,
            no_engine=no_engine,
            budget=budget,
            baseline=baseline,
            report=report,
            junit=junit,
            ray=ray,
        )
    terminal.show(result, _render)
    if not result.passed:
        raise typer.Exit(CheckFailedError.exit_code)


def _render(result: "MakeResult") -> Iterator[RenderableType]:
    if result.passed:
        yield views.headline("Done", f"({result.summary})")
    else:
        yield views.headline("FAILED", f"({result.summary})", "bold red")
    yield ""
    yield views.table(("Target", "Status", "Steps", "Error", "Score", "ms by batch"), map(_row, result.targets))
    problems = [f"{target.label}, {target.problem}" for target in result.targets if target.problem]
    if problems or result.notes:
        yield from ("", *problems, *result.notes)


def _row(target: "TargetResult") -> list[str]:
    return [
        target.label,
        target.status,
        ", ".join(target.steps) or "-",
        views.number(target.error, ".1e"),
        f"{target.metric or ''} {views.number(target.score, '.4f')}".strip(),
        ", ".join(f"{batch}: {ms:.3f}" for batch, ms in target.latency_ms.items()) or "-",
    ]
