"""How much of its score on labelled data a model may lose."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from modelgym_cli.errors import InputError, choices_hint

# A drop of exactly the limit passes, though 0.91 - 0.90 is a little over 0.01 in floats.
_ROUNDING = 1e-12

RANKING_METRICS = ("ndcg", "recall", "map")
_METRICS = ("accuracy", "f1", "spearman", *RANKING_METRICS, "wer")
_WITH_DEPTH = re.compile(rf"({'|'.join(RANKING_METRICS)})@([1-9][0-9]{{0,5}})")


@dataclass(frozen=True, kw_only=True)
class MetricChoice:
    """What `--metric` names: one of mgym's metrics, a user's function, or with neither the task's own."""

    name: str | None = None
    depth: int | None = None
    """How many documents count, as in ndcg@5."""
    file: Path | None = None
    function: str = ""


def metric_named(text: str | None) -> MetricChoice:
    """Read the value of `--metric`. A user's file is not opened."""
    if not text:
        return MetricChoice()
    if match := re.fullmatch(r"(.+\.py)(?::(.*))?", text):
        return MetricChoice(file=Path(match[1]), function=match[2] or "")
    name = text.lower()
    if match := _WITH_DEPTH.fullmatch(name):
        return MetricChoice(name=match[1], depth=int(match[2]))
    if name not in _METRICS:
        raise InputError(f"'{text}' is not a metric.", choices_hint(name, [*_METRICS, "file.py:function"], "Metrics"))
    return MetricChoice(name=name)


@dataclass(frozen=True, kw_only=True)
class Gate:
    """What to score, and the limit that the score is held to."""

    max_drop: float | None = None
    """By how much the candidate may be worse than the source, in the metric's own units. None sets no limit."""
    metric: str | None = None
    """A metric's name, or `file.py:function`. None means the task's own."""
    label_column: str | None = None
    """The column, key or array that holds the labels. None means `label`, or else another usual name."""

    def __post_init__(self) -> None:
        if self.max_drop is not None and not 0 <= self.max_drop < math.inf:
            raise InputError(f"--max-drop is {self.max_drop}.", "Give 0 or more. 0.01 is one point of accuracy.")

    def miss(self, metric: str, drop: float) -> str | None:
        """Return how a candidate with this drop fails, or None if it passes. One with no score always fails."""
        if not math.isfinite(drop):
            return f"its {metric} is not a number"
        if self.max_drop is not None and drop > self.max_drop + _ROUNDING:
            return f"its {metric} is worse by {drop:.4g}, over the limit of {self.max_drop:g}"
        return None
