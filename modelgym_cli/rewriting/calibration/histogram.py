"""Keeps a histogram of magnitudes that grows as samples arrive, and picks a range from it in one of four ways."""

import numpy as np

from modelgym_cli.settings.precision import CalibrationMethod
from modelgym_cli.tensors.feeds import Array

_BINS = 4096
_LEVELS = 127
_PERCENTILE = 99.99
# More values than this from one tensor add time and no information.
_MOST_VALUES_PER_RUN = 2**17
# The bulk of a larger tensor is sampled. Each stride is prime, so that it cannot keep landing on the same channels.
_STRIDES = (1, 7, 13, 29, 61, 127)
# How many ranges the MSE and entropy methods try.
_CANDIDATES = 200


class Histogram:
    """Counts one tensor's magnitudes, in equal bins from 0 to a limit that doubles whenever a value exceeds it."""

    def __init__(self) -> None:
        self._largest = 0.0
        self._counts = np.zeros(_BINS)
        self._limit = 0.0

    def add(self, magnitudes: Array) -> None:
        """Count the absolute values from one run."""
        self._largest = max(self._largest, float(magnitudes.max(initial=0)))
        if not self._largest:
            return
        self._grow_to_fit()
        values: Array = magnitudes.ravel()
        stride = _stride(values.size)
        if stride > 1:
            # Every large value is counted, since the tail decides the range. The bulk is sampled.
            tail_start = self._limit / 8
            self._count(values[values >= tail_start], weight=1)
            values = values[::stride]
            values = values[values < tail_start]
        # Exact zeros, as after a ReLU, are the same at every scale.
        self._count(values[values > 0], weight=stride)

    def _grow_to_fit(self) -> None:
        self._limit = self._limit or self._largest
        while self._limit < self._largest:
            merged_pairs = self._counts.reshape(-1, 2).sum(axis=1)
            self._counts = np.concatenate([merged_pairs, np.zeros(_BINS // 2)])
            self._limit *= 2

    def _count(self, values: Array, weight: int) -> None:
        bins = np.minimum((values / self._limit * _BINS).astype(np.int32), _BINS - 1)
        self._counts += weight * np.bincount(bins, minlength=_BINS)

    def amax(self, method: CalibrationMethod) -> float:
        """Return the magnitude at which this method would clip."""
        if method == CalibrationMethod.MINMAX or not self._counts.any():
            return self._largest
        last_used = np.flatnonzero(self._counts)[-1]
        kept = _bins_to_keep(self._counts[: last_used + 1], method)
        return min(self._largest, float(kept * self._limit / _BINS))


def _stride(size: int) -> int:
    for stride in _STRIDES:
        if size <= stride * _MOST_VALUES_PER_RUN:
            return stride
    return _STRIDES[-1]


def _bins_to_keep(counts: Array, method: CalibrationMethod) -> int:
    if method == CalibrationMethod.PERCENTILE:
        return int(np.searchsorted(np.cumsum(counts), counts.sum() * _PERCENTILE / 100)) + 1
    loss = _squared_error if method == CalibrationMethod.MSE else _divergence
    fewest = min(_LEVELS + 1, len(counts))
    candidates = np.unique(np.linspace(fewest, len(counts), _CANDIDATES).astype(int))
    # Widest first, so that a tie clips least.
    return int(min(candidates[::-1], key=lambda kept: loss(counts, kept)))


def _squared_error(counts: Array, kept: int) -> float:
    """Return the rounding error inside the first `kept` bins, plus what clipping takes from the values beyond."""
    rounding = counts[:kept].sum() * (kept / _LEVELS) ** 2 / 12
    distances = np.arange(len(counts) - kept) + 0.5
    return float(rounding + counts[kept:] @ distances**2)


def _divergence(counts: Array, kept: int) -> float:
    """Return the Kullback-Leibler divergence of the clipped distribution from its 128-level version."""
    clipped = counts[:kept].copy()
    clipped[-1] += counts[kept:].sum()
    level_of_bin = np.arange(kept) * (_LEVELS + 1) // kept
    is_used = clipped > 0
    # Each level's count is spread evenly over those of its bins that are not empty.
    count_per_bin = np.bincount(level_of_bin, counts[:kept]) / np.maximum(np.bincount(level_of_bin, is_used), 1)
    quantized = np.maximum(count_per_bin[level_of_bin][is_used], 1e-4)
    p = clipped[is_used] / clipped.sum()
    q = quantized / quantized.sum()
    return float(p @ np.log(p / q))
