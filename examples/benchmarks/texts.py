"""Times a packed engine against `run_ragged` and PyTorch's fastest route, on 512 texts of mixed length.

    python examples/benchmarks/texts.py WORK_FOLDER [MODEL...]

Weights are seeded. Each route is built in a process of its own, and its results are compared with the source graph's.
Each engine must pass `verify` too. Once all are ready they are timed one at a time, taking turns.
"""

import argparse
import statistics
import sys
from pathlib import Path

import text_worker
from costs import cell, print_costs
from processes import SPAWN, RouteProcess, start_exports, use_work_folder, wait_until_prepared
from text_worker import CALL_SIZES, MASK, PACKED, PEER, PINNED, RAGGED, TEXTS

from modelgym_cli import diagnose

DEFAULT_MODELS = ["bert", "minilm"]
ROUNDS = 3
# By heading: the worker's method that times it, and the texts in a call.
COLUMNS = {
    f"{where}, {size} a call": (method, size)
    for where, method in (("GPU", "gpu_round"), ("NumPy", "host_round"))
    for size in CALL_SIZES
}


class Row(RouteProcess):
    """One row of the table: a model and a route, with the times taken so far."""

    def __init__(self, work: Path, model: str, route: str, exported) -> None:
        super().__init__(model, route, text_worker.prepare, work, model, route, exported)
        self.times = {column: [] for column in COLUMNS}

    def rate(self, column: str) -> float | None:
        """Return the texts a second, or None if they were not timed."""
        times = self.times[column]
        return 1000 * TEXTS / statistics.median(times) if times else None


def take_times(rows: list[Row]) -> None:
    """Time the routes that are ready. They take turns, so that a drifting clock treats them alike."""
    for _ in range(ROUNDS):
        for column, (method, size) in COLUMNS.items():
            for row in rows:
                if not row.error:
                    row.times[column] += row.call(method, size) or []


def print_table(rows: list[Row]) -> None:
    """Print the machine, and a line for each row."""
    machine = diagnose()
    mean_length = text_worker.make_texts(rows[0].model)[MASK].sum(1).mean()
    print(machine.gpu, *(machine.sdk or {}).values())
    print(f"Texts a second, on the GPU alone and from NumPy to NumPy. The mean length is {mean_length:.0f} tokens.\n")
    print(f"| Model | Route | {' | '.join(COLUMNS)} | Relative L2 | verify |")
    for row in rows:
        rates = " | ".join(cell(row.rate(column), ",.0f") for column in COLUMNS)
        error = cell(row.call("relative_error") if row.verdict else None, ".1e")
        print(f"| {row.model} | {row.route} | {rates} | {error} | {row.outcome} |", flush=True)


def print_ratios(rows: list[Row]) -> None:
    """Print each packed engine's speed relative to the other routes of its model."""
    packed = {row.model: row for row in rows if row.route == PACKED}
    print(f"\n| Packed, relative to | {' | '.join(COLUMNS)} |")
    for row in rows:
        if row.route != PACKED:
            rates = [(packed[row.model].rate(column), row.rate(column)) for column in COLUMNS]
            ratios = [f"{ours / theirs:.2f}x" if ours and theirs else "-" for ours, theirs in rates]
            print(f"| {row.model}, {row.route} | {' | '.join(ratios)} |", flush=True)


def main(work: Path, models: list[str], patience: float) -> int:
    """Prepare and time every route of the models, and return 1 if any of them failed."""
    manager = SPAWN.Manager()
    rows = []
    for model in models:
        exported = start_exports(work, model, ["mgym"], manager)["mgym"]
        # A second ladder on the large model would double the time that this takes.
        pinned = [PINNED] if model == "minilm" else []
        rows += [Row(work, model, route, exported) for route in (PEER, RAGGED, *pinned, PACKED)]
    wait_until_prepared(rows, patience)
    take_times(rows)
    print_table(rows)
    print_ratios(rows)
    print_costs([row for row in rows if row.route != PEER])
    return 0 if all(row.succeeded for row in rows) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the models and engines")
    parser.add_argument("models", nargs="*", help="of bert and minilm, which are the default, tiny or tiny-pooled")
    parser.add_argument("--patience", type=float, default=3600, help="seconds after which a route is given up")
    arguments = parser.parse_args()
    use_work_folder(arguments.work)
    sys.exit(main(arguments.work, arguments.models or DEFAULT_MODELS, arguments.patience))
