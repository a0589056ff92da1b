"""A histogram of magnitudes that grows as samples arrive, and the four ways to pick a range from it."""

import numpy as np

from modelgym_cli.settings.precision import CalibrationMethod
from modelgym_cli.tensors.feeds import Array

_BINS = 4096
_LEVELS = 127
_PERCENTILE = 99.99
# More values than this from one tensor add time and no information.
_MOST_VALUES_PER_RUN = 2**17
_CANDIDATES = 200


class Histogram:
    def __init__(self) -> None:
        self.peak = 0.0
        self._counts = np.zeros(_BINS)
        self._limit = 0.0

    def add(self, magnitudes: Array) -> None:
        self.peak = max(self.peak, float(magnitudes.max(initial=0)))
        if not self.peak:
            return
        self._limit = self._limit or self.peak
        while self._limit < self.peak:
            self._counts = np.concatenate([self._counts.reshape(-1, 2).sum(axis=1), np.zeros(_BINS // 2)])
            self._limit *= 2
        values = magnitudes.ravel()
        stride = _stride(values.size)
        if stride > 1:
            # Every large value is counted, since the tail decides the range. The bulk is sampled.
            tail = self._limit / 8
            self._count(values[values >= tail], 1)
            values = values[::stride]
            values = values[values < tail]
        # Exact zeros, as after a ReLU, are the same at every scale.
        self._count(values[values > 0], stride)

    def _count(self, values: Array, weight: int) -> None:
        bins = np.minimum((values / self._limit * _BINS).astype(np.int32), _BINS - 1)
        self._counts += weight * np.bincount(bins, minlength=_BINS)

    def amax(self, method: CalibrationMethod) -> float:
        if method == CalibrationMethod.MINMAX or not self._counts.any():
            return self.peak
        counts = self._counts[: np.flatnonzero(self._counts)[-1] + 1]
        if method == CalibrationMethod.PERCENTILE:
            kept = int(np.searchsorted(np.cumsum(counts), counts.sum() * _PERCENTILE / 100)) + 1
        else:
            loss = _squared_error if method == CalibrationMethod.MSE else _divergence
            candidates = np.unique(np.linspace(min(_LEVELS + 1, len(counts)), len(counts), _CANDIDATES).astype(int))
            kept = min(candidates[::-1], key=lambda size: loss(counts, size))
        return min(self.peak, float(kept * self._limit / _BINS))


def _stride(size: int) -> int:
    """A prime, so that it cannot keep landing on the same channels."""
    return next((prime for prime in (1, 7, 13, 29, 61) if size <= prime * _MOST_VALUES_PER_RUN), 127)


def _squared_error(counts: Array, kept: int) -> float:
    """Rounding noise inside the range, plus what clipping takes from the values beyond it."""
    beyond = np.arange(len(counts) - kept) + 0.5
    return float(counts[:kept].sum() * (kept / _LEVELS) ** 2 / 12 + counts[kept:] @ beyond**2)


def _divergence(counts: Array, kept: int) -> float:
    """The Kullback-Leibler divergence of the clipped distribution from its 128-level version."""
    clipped = counts[:kept].copy()
    clipped[-1] += counts[kept:].sum()
    level = np.arange(kept) * (_LEVELS + 1) // kept
    used = clipped > 0
    spread = np.bincount(level, counts[:kept]) / np.maximum(np.bincount(level, used), 1)
    coarse = np.maximum(spread[level][used], 1e-4)
    p, q = clipped[used] / clipped.sum(), coarse / coarse.sum()
    return float(p @ np.log(p / q))
