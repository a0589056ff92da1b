"""Times mgym's engines against stock ones and torch.compile on this GPU, in one run.

    python examples/benchmarks/speed.py WORK_FOLDER [MODEL...]

Weights are seeded. Each route is built and checked by `verify` in a process of its own. Once all
are ready they are timed one at a time, taking turns. All the models together keep 16 cores busy for
five minutes; name fewer on a smaller machine.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import routes
import worker
from routes import BATCHES, DEFAULT_MODELS, MGYM_FP16, MODELS, STOCK_FP16, Route

from modelgym_cli import diagnose

ROUNDS = 3
SPAWN = multiprocessing.get_context("spawn")


class Row:
    """One row of the table: a model and a route, with the process that runs it and the times taken so far."""

    def __init__(self, work: Path, model: str, route: Route, exported: dict) -> None:
        self.model = model
        self.route = route
        self.engine_path = routes.engine_path(work, model, route)
        self.times = {batch: [] for batch in BATCHES}
        self._process = ProcessPoolExecutor(1, SPAWN)
        self._pid = self._process.submit(os.getpid)
        self.prepared = self._process.submit(worker.prepare, work, model, route, exported)

    def call(self, function: Callable, *arguments: object):
        """Run one of `worker`'s functions in this row's process, and return its result."""
        return self._process.submit(function, *arguments).result()

    def give_up(self) -> None:
        """End the process, which makes the row's outcome an error."""
        os.kill(self._pid.result(), signal.SIGKILL)

    @property
    def outcome(self) -> str:
        """What `verify` found, or the error that stopped the route before that."""
        error = self.prepared.exception()
        return f"ERROR {error!r:.300}" if error else self.prepared.result()

    def median(self, batch: int) -> float:
        """Return the median GPU milliseconds, or 0 if this batch size was not timed."""
        return statistics.median(self.times[batch] or [0])


def export(work: Path, model: str, kind: str, ended) -> None:
    """Write one ONNX file. The event is set even if that fails, so that no route waits for ever."""
    try:
        routes.export(work, model, kind)
    finally:
        ended.set()


def start_exports(work: Path, model: str, manager) -> dict:
    """Start a process for each export that the model's routes need, and return each one's event by kind."""
    events = {}
    for kind in dict.fromkeys(route.export_kind for route in MODELS[model].routes):
        events[kind] = manager.Event()
        SPAWN.Process(target=export, args=(work, model, kind, events[kind])).start()
    return events


def wait_until_prepared(rows: list[Row], patience: float) -> None:
    """Wait for every route to be ready, and give up those that take more than `patience` seconds."""
    wait([row.prepared for row in rows], patience)
    for row in rows:
        if not row.prepared.done():
            row.give_up()


def take_times(rows: list[Row]) -> None:
    """Time the routes that are ready. They take turns, so that a drifting clock treats them alike."""
    ready = [row for row in rows if not row.prepared.exception()]
    for _ in range(ROUNDS):
        for batch in BATCHES:
            for row in ready:
                row.times[batch] += row.call(worker.gpu_times, batch)


def print_table(rows: list[Row]) -> None:
    """Print the machine, and a line for each row."""
    machine = diagnose()
    print(machine.gpu, *(machine.sdk or {}).values(), "\nMedian GPU milliseconds, and speed relative to stock fp16.\n")
    print("| Model | Route | MiB | " + " | ".join(f"Batch {batch}" for batch in BATCHES) + " | verify |")
    baselines = {row.model: row for row in rows if row.route == STOCK_FP16}
    for row in rows:
        size = f"{row.engine_path.stat().st_size / 2**20:.0f}" if row.engine_path.exists() else "-"
        cells = " | ".join(time_cell(row.median(batch), baselines[row.model].median(batch)) for batch in BATCHES)
        print(f"| {row.model} | {row.route} | {size} | {cells} | {row.outcome} |", flush=True)


def time_cell(milliseconds: float, baseline: float) -> str:
    """Format a time with its speed relative to the baseline."""
    return f"{milliseconds:.3f} ({baseline / milliseconds:.2f}x)" if milliseconds else "-"


def print_runtime_figures(rows: list[Row], model: str) -> None:
    """Print the figures that include the host's time, for the model's routes that passed `verify`."""
    passed = {row.route: row for row in rows if row.model == model and row.outcome == worker.PASSED}
    if MGYM_FP16 not in passed:
        return
    for route in worker.RAGGED_ROUTES:
        if route in passed:
            print(passed[route].call(worker.ragged_figures), flush=True)
    print(passed[MGYM_FP16].call(worker.runtime_figures), flush=True)


def main(work: Path, models: list[str], patience: float) -> int:
    """Prepare and time every route of the models, and return 1 if any of them failed."""
    manager = SPAWN.Manager()
    exported = {model: start_exports(work, model, manager) for model in models}
    rows = []
    for model in models:
        rows += [Row(work, model, route, exported[model]) for route in MODELS[model].routes]
    wait_until_prepared(rows, patience)
    take_times(rows)
    print_table(rows)
    for model in models:
        if MODELS[model].times_runtime:
            print_runtime_figures(rows, model)
    all_succeeded = all(row.outcome in (worker.PASSED, worker.NOT_VERIFIED) for row in rows)
    return 0 if all_succeeded else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the models and engines")
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; all but tiny by default")
    parser.add_argument("--patience", type=float, default=3600, help="seconds after which a route is given up")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.environ.update(MGYM_CACHE=str(arguments.work / "kernels"), OMP_NUM_THREADS="2")
    sys.exit(main(arguments.work, arguments.models or DEFAULT_MODELS, arguments.patience))
