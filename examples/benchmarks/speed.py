"""Times mgym's engines against stock ones and torch.compile on this GPU, in one run.

    python examples/benchmarks/speed.py WORK_FOLDER [MODEL...] [--short]

Weights are seeded. Each route is built and checked by `verify` in a process of its own. Once all
are ready they are timed one at a time, taking turns. All the models together keep 16 cores busy for
five minutes; name fewer on a smaller machine. texts.py times texts of mixed length.
"""

import argparse
import statistics
import sys
from pathlib import Path

import routes
import worker
from costs import print_costs
from processes import SPAWN, RouteProcess, start_exports, use_work_folder, wait_until_prepared
from routes import BATCHES, DEFAULT_MODELS, MGYM_FP16, MODELS, PINNED_ROUTES, STOCK_FP16, Route

from modelgym_cli import diagnose

ROUNDS = 3


class Row(RouteProcess):
    """One row of the table: a model and a route, with the times taken so far."""

    def __init__(self, work: Path, model: str, route: Route, exported: dict) -> None:
        super().__init__(model, route, worker.prepare, work, model, route, exported)
        self.engine_path = routes.engine_path(work, model, route)
        self.times = {batch: [] for batch in BATCHES}

    def median(self, batch: int) -> float:
        """Return the median GPU milliseconds, or 0 if this batch size was not timed."""
        return statistics.median(self.times[batch] or [0])


def take_times(rows: list[Row]) -> None:
    """Time the routes that are ready. They take turns, so that a drifting clock treats them alike."""
    for _ in range(ROUNDS):
        for batch in BATCHES:
            for row in rows:
                if not row.error:
                    row.times[batch] += row.call("gpu_times", batch) or []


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
    """Format a time with its speed relative to the baseline, if that was timed."""
    if not milliseconds:
        return "-"
    return f"{milliseconds:.3f} ({baseline / milliseconds:.2f}x)" if baseline else f"{milliseconds:.3f}"


def print_ratios_to_torch(rows: list[Row]) -> None:
    """Print each pinned route's speed relative to torch.compile, at the batch sizes at which both were timed."""
    compiled = {(row.model, row.route.batch): row for row in rows if row.route.tool == "torch.compile"}
    print()
    for row in rows:
        ratios = [
            f"{peer.median(batch) / row.median(batch):.2f}x at batch {batch}"
            for batch in BATCHES
            if (peer := compiled.get((row.model, batch))) and peer.median(batch) and row.median(batch)
        ]
        if row.route in PINNED_ROUTES and ratios:
            print(f"{row.model}, {row.route} against torch.compile: {', '.join(ratios)}", flush=True)


def print_runtime_figures(rows: list[Row]) -> None:
    """Print the figures that include the host's time, for the models that ask for them."""
    rows = [row for row in rows if MODELS[row.model].times_runtime and row.succeeded]
    if not rows:
        return
    print_costs([row for row in rows if row.route in (MGYM_FP16, *PINNED_ROUTES)])
    for row in rows:
        if row.route == MGYM_FP16 and (line := row.call("run_overhead")):
            print(f"\n{line}", flush=True)


def main(work: Path, models: list[str], patience: float, short: bool) -> int:
    """Prepare and time the routes of the models, and return 1 if any of them failed."""
    manager = SPAWN.Manager()
    rows = []
    for model in models:
        chosen = [route for route in MODELS[model].routes if not (short and route.is_extra)]
        exported = start_exports(work, model, [route.export_kind for route in chosen], manager)
        rows += [Row(work, model, route, exported) for route in chosen]
    wait_until_prepared(rows, patience)
    take_times(rows)
    print_table(rows)
    print_ratios_to_torch(rows)
    print_runtime_figures(rows)
    return 0 if all(row.succeeded for row in rows) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the models and engines")
    parser.add_argument("models", nargs="*", help=f"of {', '.join(DEFAULT_MODELS)}, which are the default, or tiny")
    parser.add_argument("--short", action="store_true", help="leave out fp32, int8, fp8 and stock fixed shapes")
    parser.add_argument("--patience", type=float, default=3600, help="seconds after which a route is given up")
    arguments = parser.parse_args()
    use_work_folder(arguments.work)
    sys.exit(main(arguments.work, arguments.models or DEFAULT_MODELS, arguments.patience, arguments.short))
