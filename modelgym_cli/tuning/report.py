"""The HTML report of `tune`."""

from pathlib import Path

from modelgym_cli.reports import charts
from modelgym_cli.reports.pages import write_page
from modelgym_cli.tuning.results import Candidate, TuneResult


def write_tune_report(path: Path, result: TuneResult, machine: str) -> None:
    """Write a page with the verdict, charts of latency, throughput and error, and a row for each candidate."""
    tried = result.candidates
    limit = result.budget.max_error
    timed = {each.name: (each.error or 0, each.latency_ms) for each in tried if each.latency_ms}
    rates = {each.name: _throughput_points(each) for each in tried}
    errors = {each.name: each.sample_errors for each in tried}
    drawn = (
        charts.latency_against_error(timed, limit, "Lower is faster. Only candidates within the budget were timed."),
        charts.by_batch_size("Throughput by batch size", "Samples a second", rates, "GPU time, at one batch's length."),
        charts.error_distribution(errors, limit, "On samples not used to calibrate."),
    )
    write_page(path, "tune", drawn, result.notes, result=result, machine=machine, order=[each.name for each in tried])


def _throughput_points(candidate: Candidate) -> list[tuple[int, float]]:
    return [(int(batch_size), rate) for batch_size, rate in candidate.throughput.items()]
