"""The HTML and JUnit reports of `eval`."""

from pathlib import Path

from modelgym_cli.api.evaluate.results import EvalResult
from modelgym_cli.reports.junit import JunitCase, write_suite
from modelgym_cli.reports.pages import write_page

_MOST_ROWS = 500
# The ends of the interval's axis, in the pixels of the template's SVG.
_LEFT, _RIGHT = 60, 580


def write_eval_report(path: Path, outcome: EvalResult | Exception, title: str) -> None:
    """Write the verdict, the drop against its limit and the changed answers, or the error that stopped the run."""
    if isinstance(outcome, Exception):
        write_page(path, "eval", [], [], result=None, error=str(outcome), subject=title)
        return
    rows = outcome.changed[:_MOST_ROWS]
    write_page(path, "eval", [], outcome.notes, result=outcome, subject=title, rows=rows, at=_positions(outcome))


def _positions(result: EvalResult) -> dict[str, float]:
    """Return the pixel of each mark on the axis of the drop."""
    low, high = result.interval
    marks = {"zero": 0, "low": low, "high": high, "drop": result.drop}
    if result.max_drop is not None:
        marks["limit"] = result.max_drop
    least, most = min(marks.values()), max(marks.values())
    # A NaN fails the first comparison.
    if not (low <= high and least < most):
        return {}
    return {
        name: round(_LEFT + (_RIGHT - _LEFT) * (value - least) / (most - least), 1) for name, value in marks.items()
    }


def write_eval_junit(path: Path, outcome: EvalResult | Exception) -> None:
    """Write a test case for the gate. What was not checked is skipped, and a run that stopped is an error."""
    if isinstance(outcome, Exception):
        write_suite(path, "mgym eval", [JunitCase(group="eval", name="run", outcome="error", message=str(outcome))])
        return
    figures = ("samples", "source", "candidate", "drop", "interval", "max_drop")
    scores = f"The source scores {outcome.source:.4f}, and the candidate {outcome.candidate:.4f}"
    cases = [
        JunitCase(
            group="eval",
            name=outcome.metric,
            outcome=None if outcome.passed else "failure",
            message=f"{scores}: {outcome.problem}.",
            properties={name: getattr(outcome, name) for name in figures},
            output="\n".join(outcome.notes),
        )
    ]
    if outcome.source_at_chance:
        message = "The source is not clearly above chance, so the gate shows little."
        cases.append(JunitCase(group="source", name="above chance", outcome="skipped", message=message))
    if not outcome.engine_ran:
        cases.append(JunitCase(group="engine", name="run", outcome="skipped", message="No engine was run."))
    write_suite(path, "mgym eval", cases)
