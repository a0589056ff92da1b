"""The HTML report of `bench`."""

from pathlib import Path

from modelgym_cli.api.bench.results import BenchResult, Timing
from modelgym_cli.reports import charts
from modelgym_cli.reports.pages import write_page


def write_bench_report(path: Path, result: BenchResult) -> None:
    runs: dict[str, list[Timing]] = {}
    for each in result.timings:
        runs.setdefault(f"{each.backend} ({each.name})", []).append(each)
    rates = {name: [(each.batch, each.throughput) for each in timings] for name, timings in runs.items()}
    times = {name: [(each.batch, each.end_to_end.median) for each in timings] for name, timings in runs.items()}
    drawn = (
        charts.by_batch_size("Throughput by batch size", "Samples a second", rates, "From NumPy to NumPy."),
        charts.by_batch_size("Latency by batch size", "Median milliseconds", times, "From NumPy to NumPy."),
    )
    best = max(result.timings, key=lambda each: each.throughput)
    write_page(path, "bench", drawn, result.notes, result=result, best=best, order=list(runs))
