"""The HTML report of `bench`."""

from pathlib import Path

from modelgym_cli.api.bench.results import BenchResult
from modelgym_cli.reports import charts
from modelgym_cli.reports.pages import write_page


def write_bench_report(path: Path, result: BenchResult) -> None:
    """Write a page with each back end's throughput and latency by batch size."""
    throughputs: dict[str, list[charts.Point]] = {}
    latencies: dict[str, list[charts.Point]] = {}
    for timing in result.timings:
        label = f"{timing.backend} ({timing.name})"
        throughputs.setdefault(label, []).append((timing.batch, timing.throughput))
        latencies.setdefault(label, []).append((timing.batch, timing.end_to_end.median))
    drawn = (
        charts.by_batch_size("Throughput by batch size", "Samples a second", throughputs, "From NumPy to NumPy."),
        charts.by_batch_size("Latency by batch size", "Median milliseconds", latencies, "From NumPy to NumPy."),
    )
    best = max(result.timings, key=lambda timing: timing.throughput)
    write_page(path, "bench", drawn, result.notes, result=result, best=best, order=list(throughputs))
