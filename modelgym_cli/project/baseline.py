"""Holds a target to what an earlier run measured."""

import json
from pathlib import Path

from modelgym_cli.errors import InputError, first_line
from modelgym_cli.files.inputs import read_head
from modelgym_cli.files.json_records import from_record
from modelgym_cli.project.results import FORMAT_VERSION, MakeResult, Status, TargetResult
from modelgym_cli.project.target import Allowance

# Errors under this are fp32's rounding, whose ratios mean nothing.
_ERROR_FLOOR = 1e-5
_ROUNDING = 1e-12


def read_baseline(path: Path) -> dict[str, TargetResult]:
    """Return the targets that passed in an earlier run's JSON, by label."""
    read_head(path, "baseline")
    try:
        record = json.loads(path.read_bytes(), parse_constant=_refuse_constant)
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
        if (version := record.get("format_version", 1)) <= FORMAT_VERSION:
            targets = from_record(record, MakeResult).targets
            return {each.label: each for each in targets if each.status in (Status.BUILT, Status.UNCHANGED)}
    except (ValueError, TypeError, RecursionError) as error:
        hint = "Save one with: mgym make --json > baseline.json"
        raise InputError(f"{path} is not the result of a make: {first_line(error).rstrip('.')}.", hint) from None
    raise InputError(f"{path} has format {version}; this mgym reads up to {FORMAT_VERSION}.", "Upgrade mgym.")


def _refuse_constant(word: str) -> None:
    """Refuse NaN and Infinity, which Python's parser takes, and than which nothing is ever worse."""
    raise ValueError(f"it holds {word}")


def regressions(now: TargetResult, before: TargetResult, allowance: Allowance) -> dict[str, str | None]:
    """Return, for each check that both runs can be compared on, how it got too much worse, or None if it did not."""
    found: dict[str, str | None] = {}
    # An engine's figures say little about those of a graph on the CPU.
    if now.engine_ran != before.engine_ran:
        return found
    if now.error is not None and before.error is not None:
        is_worse = now.error > max(before.error * (1 + allowance.error), _ERROR_FLOOR)
        found["verify"] = f"its error rose from {before.error:.3g} to {now.error:.3g}" if is_worse else None
    if now.score is not None and before.score is not None and now.metric == before.metric:
        drop = now.score - before.score if now.lower_is_better else before.score - now.score
        is_worse = drop > allowance.metric + _ROUNDING
        found["eval"] = f"its {now.metric} went from {before.score:.4f} to {now.score:.4f}" if is_worse else None
    batches = [batch for batch in now.latency_ms if batch in before.latency_ms]
    if batches and now.gpu_name == before.gpu_name:
        found["bench"] = None
        for batch in batches:
            old, new = before.latency_ms[batch], now.latency_ms[batch]
            if new > old * (1 + allowance.latency):
                found["bench"] = f"its latency at batch {batch} rose from {old:.3f} to {new:.3f} ms"
    return found
