"""Metrics for classifiers and taggers. They equal scikit-learn's."""

from collections.abc import Hashable, Sequence, Set

import numpy as np

from modelgym_cli.metrics.quality.metric import WeightedScore, mean_of, ratio_of
from modelgym_cli.tensors.feeds import Array


def accuracy(labels: Sequence[object], answers: Sequence[object]) -> WeightedScore:
    """Score the share of answers that equal their label."""
    return mean_of([label == answer for label, answer in zip(labels, answers, strict=True)])


def macro_f1(labels: Sequence[Hashable], answers: Sequence[Hashable]) -> WeightedScore:
    """Score the mean of each class's F1, over the classes that occur among the labels or the answers."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*labels, *answers]))}
    wanted = np.array([numbers[label] for label in labels])
    given = np.array([numbers[answer] for answer in answers])
    is_right = wanted == given

    def score(weights: Array) -> float:
        right = np.bincount(wanted, weights * is_right, len(numbers))
        total = np.bincount(wanted, weights, len(numbers)) + np.bincount(given, weights, len(numbers))
        return float(np.mean(2 * right[total > 0] / total[total > 0]))

    return score


def micro_f1(labels: Sequence[Set[Hashable]], answers: Sequence[Set[Hashable]]) -> WeightedScore:
    """Score the F1 over all members of each sample's set: its entities, or the classes of a multi-label model."""
    pairs = list(zip(labels, answers, strict=True))
    return ratio_of(
        [2 * len(wanted & given) for wanted, given in pairs], [len(wanted) + len(given) for wanted, given in pairs]
    )
