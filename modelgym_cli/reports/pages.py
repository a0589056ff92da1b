"""The reports of `tune`, `verify` and `bench`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from modelgym_cli.files.outputs import atomic_write
from modelgym_cli.reports import charts
from modelgym_cli.version import __version__

if TYPE_CHECKING:
    from modelgym_cli.api.bench.results import BenchResult, Timing
    from modelgym_cli.api.verify.results import VerifyResult
    from modelgym_cli.tuning.results import TuneResult


def _write(
    path: Path, template: str, drawn: Iterable[charts.Chart | None], notes: Sequence[str], **values: object
) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters["number"] = lambda value, style: "-" if value is None else format(value, style)
    page = templates.get_template(f"{template}.html").render(
        charts=[chart for chart in drawn if chart], frame=charts, notes=notes, version=__version__, **values
    )
    with atomic_write(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def write_tune_report(path: Path, result: "TuneResult", machine: str) -> None:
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
    _write(path, "tune", drawn, result.notes, result=result, machine=machine, order=[each.name for each in tried])


def write_verify_report(path: Path, outcome: "VerifyResult | Exception", subject: str) -> None:
    """A check that could not run replaces an earlier report too."""
    if isinstance(outcome, Exception):
        return _write(path, "verify", [], [], result=None, error=str(outcome), subject=subject, order=[])
    drawn = []
    for output in dict.fromkeys(each.name for stage in outcome.stages for each in stage.outputs):
        found = {stage.name: each for stage in outcome.stages for each in stage.outputs if each.name == output}
        limit = (found.get("engine") or next(iter(found.values()))).limit
        errors = {stage: each.sample_errors for stage, each in found.items()}
        drawn.append(charts.error_distribution(errors, limit, f"The output '{output}'. Exact results are not drawn."))
    order = [stage.name for stage in outcome.stages]
    return _write(path, "verify", drawn[:8], outcome.notes, result=outcome, subject=subject, order=order)


def write_bench_report(path: Path, result: "BenchResult") -> None:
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
    _write(path, "bench", drawn, result.notes, result=result, best=best, order=list(runs))
