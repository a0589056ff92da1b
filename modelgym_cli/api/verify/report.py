"""The HTML report of `verify`."""

from pathlib import Path

from modelgym_cli.api.verify.results import VerifyResult
from modelgym_cli.reports import charts
from modelgym_cli.reports.pages import write_page


def write_verify_report(path: Path, outcome: VerifyResult | Exception, subject: str) -> None:
    """A check that could not run replaces an earlier report too."""
    if isinstance(outcome, Exception):
        return write_page(path, "verify", [], [], result=None, error=str(outcome), subject=subject, order=[])
    drawn = []
    for output in dict.fromkeys(each.name for stage in outcome.stages for each in stage.outputs):
        found = {stage.name: each for stage in outcome.stages for each in stage.outputs if each.name == output}
        limit = (found.get("engine") or next(iter(found.values()))).limit
        errors = {stage: each.sample_errors for stage, each in found.items()}
        drawn.append(charts.error_distribution(errors, limit, f"The output '{output}'. Exact results are not drawn."))
    order = [stage.name for stage in outcome.stages]
    return write_page(path, "verify", drawn[:8], outcome.notes, result=outcome, subject=subject, order=order)
