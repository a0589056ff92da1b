"""`mgym doctor`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType
from rich.text import Text

from modelgym_cli.cli import views
from modelgym_cli.cli.options import TargetOptions, TerminalOptions, option
from modelgym_cli.errors import CheckFailedError, InputError, UnavailableError, listing

if TYPE_CHECKING:
    from modelgym_cli.api.doctor import Diagnosis
    from modelgym_cli.formats.self_test import SelfTestReport, SelfTestRow

_STATUS_STYLES = {"passed": "green", "failed": "bold red", "built": "yellow", "skipped": "dim"}


def doctor(
    *,
    self_test: Annotated[
        bool, option(None, "--self-test", help="Build, run, verify and time small built-in models in each precision.")
    ] = False,
    output: Annotated[
        Path | None, option(None, "--output", "-o", metavar="FILE.json", help="Write the self-test's report.")
    ] = None,
    target: TargetOptions,
    terminal: TerminalOptions,
) -> None:
    """Show what this machine can do, and how to install what it cannot."""
    if self_test:
        _self_test(output, target, terminal)
        return
    if output:
        raise InputError("-o is for the self-test's report.", "Add --self-test, or save the output of --json.")

    from modelgym_cli.api.doctor import diagnose

    with terminal.watching():
        diagnosis = diagnose(sdk=target.sdk, device=target.device)
    terminal.show(diagnosis, _render)


def _render(diagnosis: "Diagnosis") -> Iterator[RenderableType]:
    yield views.facts(_machine_facts(diagnosis))
    rows = []
    for ability in diagnosis.abilities:
        answer = Text("yes", "green") if ability.available else Text("no", "bold red")
        rows.append((ability.name, answer, views.lines(filter(None, (ability.detail, ability.hint)))))
    yield ""
    yield views.table(("This machine can", "", ""), rows)
    if diagnosis.install:
        # Outside the table, the command stays on one line and can be copied.
        yield "\nFor engines on this machine, run:"
        yield diagnosis.install


def _machine_facts(diagnosis: "Diagnosis") -> Iterator[tuple[str, str]]:
    for name, version in diagnosis.versions.items():
        yield name, version or "not installed"
    if sdk := diagnosis.sdk:
        yield "TensorRT", f"{sdk['name']} {sdk['version']}"
    else:
        yield "TensorRT", "not installed"
    if gpu := diagnosis.gpu:
        yield "GPU", f"{gpu}, {views.size_text(gpu.memory_bytes)}"
    else:
        yield "GPU", "none" if diagnosis.versions["cuda-bindings"] else "unknown without cuda-bindings"
    yield "Driver", f"CUDA {diagnosis.cuda_driver}" if diagnosis.cuda_driver else "none"
    if diagnosis.is_jetson:
        yield "Platform", "Jetson"


def _self_test(output: Path | None, target: TargetOptions, terminal: TerminalOptions) -> None:
    from modelgym_cli.api.selftest.run import self_test

    with terminal.watching():
        report = self_test(output, sdk=target.sdk, device=target.device)
    terminal.show(report, _render_self_test)
    if not report.engine_ran:
        raise typer.Exit(UnavailableError.exit_code)
    if not report.passed:
        raise typer.Exit(CheckFailedError.exit_code)


def _render_self_test(report: "SelfTestReport") -> Iterator[RenderableType]:
    headings = ("Graph", "Precision", "Rewrites", "Error", "Limit", "GPU ms", "Result")
    yield views.table(headings, map(_cells, report.rows))
    yield ""
    names_by_detail = defaultdict(list)
    for row in report.rows:
        if row.detail:
            names_by_detail[row.detail].append(row.name)
    for detail, names in names_by_detail.items():
        yield f"{listing(names)}: {detail.removesuffix('.')}."

    counts = ", ".join(f"{count} {status}" for status, count in Counter(row.status for row in report.rows).items())
    gpu = f"the {report.gpu['name']}" if report.gpu else "no GPU"
    summary = f"{counts}, in {report.seconds:.0f} s with {report.sdk['name']} {report.sdk['version']} on {gpu}."
    if not report.engine_ran:
        yield views.headline("No engine ran:", f"{summary} See: mgym doctor", "bold red")
    elif report.passed:
        yield views.headline("Passed:", summary)
    else:
        yield views.headline("Failed:", summary, "bold red")


def _cells(row: "SelfTestRow") -> tuple[object, ...]:
    return (
        row.graph,
        row.precision,
        "yes" if row.rewrites else "no",
        views.number(row.error, ".1e"),
        views.number(row.limit, ".1e"),
        views.number(row.gpu_ms, ".3f"),
        Text(row.status, _STATUS_STYLES[row.status]),
    )
