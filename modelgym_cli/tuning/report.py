"""The HTML report of `tune`."""

from pathlib import Path

from modelgym_cli.reports import charts
from modelgym_cli.reports.pages import write_page
from modelgym_cli.tuning.results import TuneResult


def write_tune_report(path: Path, result: TuneResult, machine: str) -> None:
    tried, limit = result.candidates, result.budget.max_error
    timed = {each.name: (each.error or 0, each.latency_ms) for each in tried if each.latency_ms}
    rates = {each.name: [(int(size), rate) for size, rate in each.throughput.items()] for each in tried}
    drawn = (
        charts.latency_against_error(timed, limit, "Lower is faster. Only candidates within the budget were timed."),
        charts.by_batch_size("Throughput by batch size", "Samples a second", rates, "GPU time, at one batch's length."),
        charts.error_distribution(
            {each.name: each.sample_errors for each in tried}, limit, "On samples not used to calibrate."
        ),
    )
    write_page(path, "tune", drawn, result.notes, result=result, machine=machine, order=[each.name for each in tried])
