"""The JUnit and HTML reports of `make`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modelgym_cli.errors import MgymError
from modelgym_cli.project.results import MakeResult, Status, TargetResult
from modelgym_cli.reports.junit import JunitCase, write_suite


@contextmanager
def reporting_errors(report: Path | None, junit: Path | None) -> Iterator[None]:
    """Write an error that ends the run into the reports, so that an earlier run's do not stand for this one."""
    try:
        yield
    except MgymError as error:
        write_reports(error, report, junit)
        raise


def write_reports(outcome: MakeResult | MgymError, report: Path | None, junit: Path | None) -> None:
    """Write those of the reports that were asked for, of a run or of the error that kept it from starting."""
    if isinstance(outcome, MakeResult):
        targets, notes, summary = outcome.targets, outcome.notes, outcome.summary
    else:
        targets, notes, summary = (), (outcome.message, outcome.hint), "Nothing was made"
    if junit:
        refusal = JunitCase(group="mgym make", name="project", outcome="error", message=" ".join(notes))
        write_suite(junit, "mgym make", [_case(target) for target in targets] or [refusal])
    if report:
        from modelgym_cli.reports.pages import write_page  # Jinja is slow to import.

        passed = isinstance(outcome, MakeResult) and outcome.passed
        write_page(report, "make", (), notes, targets=targets, summary=summary, passed=passed)


def _case(target: TargetResult) -> JunitCase:
    figures = {"status": target.status, "engine": target.engine, "error": target.error, "score": target.score}
    return JunitCase(
        group=target.name,
        name=target.label,
        outcome="failure" if target.problem else "skipped" if target.status is Status.OUTDATED else None,
        message=target.problem or "",
        properties={name: value for name, value in figures.items() if value is not None},
    )
