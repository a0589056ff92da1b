import numpy as np
import pytest

from modelgym_cli.metrics.quality import classes, words
from modelgym_cli.metrics.quality.metric import Metric, chance_level, paired_interval

ACCURACY = Metric(name="accuracy", description="accuracy", prepare=classes.accuracy)
WER = Metric(name="wer", description="word error rate", prepare=words.word_error_rate, lower_is_better=True)


def interval(metric, labels, source, candidate, seed=0):
    return paired_interval(metric, metric.prepare(labels, source), metric.prepare(labels, candidate), len(labels), seed)


def test_the_interval_is_that_of_the_paired_differences():
    labels = [1] * 2000
    source, candidate = [1] * 1200 + [0] * 800, [0] * 100 + [1] * 1120 + [0] * 780
    differences = np.subtract(source, candidate)
    margin = 1.96 * differences.std() / np.sqrt(2000)
    # Unpaired, the margin would be 0.030 and not 0.011.
    assert interval(ACCURACY, labels, source, candidate) == pytest.approx((0.04 - margin, 0.04 + margin), abs=0.0015)
    assert interval(ACCURACY, labels, source, source) == (0, 0)


def test_the_seed_fixes_the_interval():
    labels = ["a " * count for count in range(1, 30)]
    worse = [label + "b" * (index % 2) for index, label in enumerate(labels)]
    first = interval(WER, labels, labels, worse)
    assert first[0] > 0, "more errors are a drop"
    assert first == interval(WER, labels, labels, worse) != interval(WER, labels, labels, worse, seed=1)


def test_chance_is_told_from_skill():
    rng = np.random.default_rng(0)
    labels = (rng.random(300) < 0.9).tolist()
    assert chance_level(ACCURACY, labels, labels, 0) is None
    assert chance_level(ACCURACY, labels, [True] * 300, 0) == pytest.approx(np.mean(labels))
    assert chance_level(ACCURACY, labels, (rng.random(300) < 0.5).tolist(), 0) == pytest.approx(0.5, abs=0.06)
    assert chance_level(ACCURACY, labels, [not label for label in labels], 0) is not None
