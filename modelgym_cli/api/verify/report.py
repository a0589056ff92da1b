"""The HTML report of `verify`."""

from pathlib import Path

from modelgym_cli.api.verify.results import StageName, VerifyResult
from modelgym_cli.metrics.results import OutputResult
from modelgym_cli.reports import charts
from modelgym_cli.reports.pages import write_page

_MOST_CHARTS = 8


def write_verify_report(path: Path, outcome: VerifyResult | Exception, title: str) -> None:
    """Write the verdict with a chart for each output, or the error that kept the check from running."""
    if isinstance(outcome, Exception):
        write_page(path, "verify", [], [], result=None, error=str(outcome), subject=title, order=[])
        return
    by_output: dict[str, dict[str, OutputResult]] = {}
    for stage in outcome.stages:
        for output in stage.outputs:
            by_output.setdefault(output.name, {})[stage.name] = output
    drawn = [_error_chart(name, by_stage) for name, by_stage in by_output.items()]
    order = [stage.name for stage in outcome.stages]
    write_page(path, "verify", drawn[:_MOST_CHARTS], outcome.notes, result=outcome, subject=title, order=order)


def _error_chart(output: str, by_stage: dict[str, OutputResult]) -> charts.Chart | None:
    """Draw each stage's errors for one output, against the engine's limit or else the first stage's."""
    limit = by_stage.get(StageName.ENGINE, next(iter(by_stage.values()))).limit
    errors = {stage: result.sample_errors for stage, result in by_stage.items()}
    return charts.error_distribution(errors, limit, f"The output '{output}'. Exact results are not drawn.")
