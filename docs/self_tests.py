"""Adds self-test reports to those in self-tests.jsonl, and makes the table in self-test.md from them all.

python docs/self_tests.py [REPORT.json ...]
"""

import json
import sys
from collections import Counter
from pathlib import Path

from modelgym_cli import MgymError, read_self_test
from modelgym_cli.files.escapes import printable

HEADER = "| SDK | GPU | Platform | mgym | Date | Engines | Notes |\n|---|---|---|---|---|---|---|\n"
OUTCOMES = {"passed": "passed", "failed": "**failed**", "built": "built and not run", "skipped": "skipped"}


def summary(report):
    """Return what is kept of a report: where it ran, how many rows had each outcome, and those with a remark."""
    notes = {}
    for row in report.rows:
        if row.detail:
            outcome = row.status if row.status in ("failed", "skipped") else "partly in float"
            notes.setdefault(outcome, []).append(row.name)
    return {
        "sdk": f"{'TensorRT-RTX' if report.sdk['name'] == 'rtx' else 'TensorRT'} {report.sdk['version']}",
        "gpu": f"{report.gpu['name']}, CUDA {report.gpu['cuda_driver']} driver" if report.gpu else "None",
        "platform": report.platform,
        "python": report.versions["python"],
        "mgym": report.versions["mgym"],
        "date": report.date,
        "engines": Counter(row.status.value for row in report.rows),
        "notes": notes,
    }


def shortened(names):
    """Give one name to two rows that differ only in the rewrites."""
    pairs = Counter(name.rpartition("-")[0] for name in names)
    return dict.fromkeys(stem if pairs[stem := name.rpartition("-")[0]] > 1 else name for name in names)


def table_row(run):
    engines = ", ".join(f"{run['engines'][key]} {words}" for key, words in OUTCOMES.items() if key in run["engines"])
    notes = " ".join(f"{what.capitalize()}: {', '.join(shortened(names))}." for what, names in run["notes"].items())
    cells = [run["sdk"], run["gpu"], f"{run['platform']}, Python {run['python']}", run["mgym"], run["date"]]
    # A report may come from anyone, so its text must not become markup.
    escapes = str.maketrans({character: f"\\{character}" for character in "\\|<[`*"})
    *cells, notes = (printable(cell).translate(escapes) for cell in (*cells, notes))
    return f"| {' | '.join([*cells, engines, notes])} |\n"


def update(folder, reports):
    """Add the reports. Each replaces an earlier one of the same SDK, GPU and platform."""
    kept, page = folder / "self-tests.jsonl", folder / "self-test.md"
    runs = [*map(json.loads, kept.read_text().splitlines()), *(summary(read_self_test(path)) for path in reports)]
    newest = {(run["sdk"], run["gpu"], run["platform"]): run for run in runs}
    runs = [newest[key] for key in sorted(newest)]
    before, _, rest = page.read_text().partition(HEADER)
    after = rest[rest.index("\n\n") + 1 :] if rest.startswith("|") else rest
    page.write_text(before + HEADER + "".join(map(table_row, runs)) + after)
    kept.write_text("".join(json.dumps(run) + "\n" for run in runs))


if __name__ == "__main__":
    try:
        update(Path(__file__).parent, sys.argv[1:])
    except MgymError as error:
        sys.exit(f"{error.message} {error.hint}")
