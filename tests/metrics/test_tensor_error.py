import numpy as np
import pytest

from modelgym_cli.metrics.tensor_error import ErrorTally
from tests.support import graphs
from tests.support.graphs import f32, i64, normal


def judged(expected, actual, limit=1e-2):
    tally = ErrorTally("logits")
    tally.add("case", expected, actual, len(expected))
    return tally.judge(limit)


def test_one_bad_row_cannot_hide_in_the_average():
    expected = normal(1000, 100)
    actual = expected.copy()
    actual[7] *= 1.05
    assert graphs.relative_l2(actual, expected) < 1e-2
    result = judged(expected, actual)
    assert not result.passed
    assert result.worst_case == "case, row 7"
    assert result.relative_l2 == pytest.approx(0.05, rel=1e-3)


def test_one_bad_value_cannot_hide_in_a_large_row():
    expected = normal(1, 100_000)
    actual = expected.copy()
    actual[0, 5] += 1
    assert "one value is off" in judged(expected, actual).problem


def test_logits_near_zero_are_judged_by_the_outputs_usual_size():
    expected = f32([[3, -3], [1e-4, 2e-4], [-2, 2]])
    assert judged(expected, expected + f32(1e-3)).passed


def test_nan_infinity_fillers_integers_and_shapes():
    nan, masked = f32([[np.nan, 1]]), f32([[-np.inf, -3e38, 1]])
    assert not judged(nan, nan).passed
    assert not judged(f32([[1, 1]]), nan).passed
    assert judged(masked, masked).passed
    assert not judged(masked, f32([[-np.inf, -3e38, 2]])).passed
    assert not judged(masked, f32([[0, -3e38, 1]])).passed
    assert "1 of 2 values differ" in judged(i64([10**17, 5]), i64([10**17 + 1, 5])).problem
    assert "the shape is [0, 2]" in judged(normal(1, 2), normal(0, 2)).problem
