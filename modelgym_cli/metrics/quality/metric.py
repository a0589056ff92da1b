"""What a metric is, and the statistics that work for any of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelgym_cli.progress import task
from modelgym_cli.tensors.feeds import Array

RESAMPLES = 1000
_SHUFFLES = 20
_MOST_SHUFFLED_SAMPLES = 500
# How many of the shuffled scores' standard deviations a real score must be ahead by.
_CLEAR_OF_CHANCE = 3

# A metric's value when each sample counts as many times as its weight says. The slow work, such as matching boxes,
# is done before this is made, so a thousand resamples cost little.
WeightedScore = Callable[[Array], float]


@dataclass(frozen=True, kw_only=True)
class Metric:
    """One way to score a model."""

    name: str
    description: str
    """Which of the metrics that go by that name it is, such as 'macro F1'."""
    prepare: Callable[[Sequence[Any], Sequence[Any]], WeightedScore]
    """Takes each sample's label, and each sample's answer."""
    lower_is_better: bool = False

    def score(self, labels: Sequence[Any], answers: Sequence[Any]) -> float:
        """Return the metric's value, with each sample counted once."""
        return self.prepare(labels, answers)(np.ones(len(labels), np.int64))

    def drop(self, source: float, candidate: float) -> float:
        """Return by how much the second score is worse than the first. It is negative if it is better."""
        return candidate - source if self.lower_is_better else source - candidate


def mean_of(values: Sequence[float]) -> WeightedScore:
    """Return the score of a metric that is the mean of each sample's own value."""
    return ratio_of(values, np.ones(len(values)))


def ratio_of(numerators: Sequence[float] | Array, denominators: Sequence[float] | Array) -> WeightedScore:
    """Return the score of a metric that divides one sum over the samples by another."""
    above, below = np.asarray(numerators, np.float64), np.asarray(denominators, np.float64)

    def score(weights: Array) -> float:
        total = weights @ below
        return float(weights @ above / total) if total else math.nan

    return score


def paired_interval(
    metric: Metric, source: WeightedScore, candidate: WeightedScore, samples: int, seed: int
) -> tuple[float, float]:
    """Return the 95% percentile bootstrap interval of the drop. Both models are scored on each resample."""
    rng = np.random.default_rng(seed)
    drops = []
    with task("Resampling for the interval", RESAMPLES) as advance:
        for _ in range(RESAMPLES):
            weights = np.bincount(rng.integers(samples, size=samples), minlength=samples)
            drops.append(metric.drop(source(weights), candidate(weights)))
            advance(1)
    # A resample of a small set may have no score, as when it draws no entity.
    defined = [drop for drop in drops if math.isfinite(drop)]
    if not defined:
        return math.nan, math.nan
    low, high = np.percentile(defined, [2.5, 97.5])
    return float(low), float(high)


def chance_level(metric: Metric, labels: Sequence[Any], answers: Sequence[Any], seed: int) -> float | None:
    """Return what the answers score against shuffled labels, if they do not clearly beat that with the true ones.

    Shuffling needs no formula for each metric, and it also catches a model that always gives the commonest class.
    """
    rng = np.random.default_rng(seed)
    chosen = rng.permutation(len(labels))[:_MOST_SHUFFLED_SAMPLES]
    their_answers = [answers[index] for index in chosen]

    def score_with(order: Array) -> float:
        return metric.score([labels[index] for index in order], their_answers)

    shuffled = np.array([score_with(rng.permutation(chosen)) for _ in range(_SHUFFLES)])
    chance = float(shuffled.mean())
    lead = metric.drop(score_with(chosen), chance)
    # The small term covers rounding, where every shuffle scores the same.
    return chance if lead <= _CLEAR_OF_CHANCE * shuffled.std() + 1e-12 else None
