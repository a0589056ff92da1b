"""Spearman's rank correlation, for models that give a score. It equals SciPy's."""

import math
from collections.abc import Sequence

import numpy as np

from modelgym_cli.metrics.quality.metric import WeightedScore
from modelgym_cli.tensors.feeds import Array


def spearman(labels: Sequence[float], answers: Sequence[float]) -> WeightedScore:
    """Score the correlation of the labels' ranks with the answers'. It is NaN if either has only one value."""
    label_levels = np.unique(labels, return_inverse=True)[1]
    answer_levels = np.unique(answers, return_inverse=True)[1]

    def score(weights: Array) -> float:
        first, second = _centred_ranks(label_levels, weights), _centred_ranks(answer_levels, weights)
        spread = math.sqrt((weights @ first**2) * (weights @ second**2))
        return float(weights @ (first * second) / spread) if spread else math.nan

    return score


def _centred_ranks(levels: Array, weights: Array) -> Array:
    """Return each sample's rank less the mean rank. `levels` numbers the distinct values, and ties share a rank."""
    counts = np.bincount(levels, weights)
    ranks: Array = np.cumsum(counts) - counts / 2 - weights.sum() / 2
    return ranks[levels]
