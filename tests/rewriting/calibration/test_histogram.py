import numpy as np
import pytest

from modelgym_cli.rewriting.calibration.histogram import Histogram
from tests.support.graphs import f32


def test_each_method_clips_as_it_should_whatever_the_order():
    values = np.abs(f32(np.random.default_rng(0).laplace(size=2_000_000)))
    values[-1] = 30
    for runs in (np.split(values, 40), np.split(values, 4)[::-1]):
        histogram = Histogram()
        for run in runs:
            histogram.add(run)
        assert histogram.amax("minmax") == 30
        assert histogram.amax("percentile") == pytest.approx(np.percentile(values, 99.99), rel=0.02)
        assert 5 < histogram.amax("entropy") < 20

    def squared_error(amax):
        return np.mean((np.rint(values.clip(0, amax) / amax * 127) * amax / 127 - values) ** 2)

    assert squared_error(histogram.amax("mse")) < 1.03 * min(map(squared_error, np.arange(5, 30)))
