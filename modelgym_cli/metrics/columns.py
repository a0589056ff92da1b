"""Follows each column of an output over all the runs, which shows what no single sample can.

One sample cannot tell a small quantity from a large one that happens to be near zero. Many samples can.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from modelgym_cli.metrics.probabilities import NEAR_ZERO
from modelgym_cli.tensors.feeds import Array

# A wider axis holds features or a vocabulary, and not separate quantities.
_MOST_QUANTITIES = 128
_LEAST_ROWS = 4
# A column is a quantity of its own if its values are this many times smaller than another column's deviation.
_BAND = 32
# Vectors that vary by less than this share of their size are constant, as far as any precision can tell.
_LEAST_VARIATION = 0.01
_ROWS_AT_A_TIME = 4096


@dataclass(frozen=True, kw_only=True)
class SmallColumns:
    """Columns of one scale, which is far below the output's."""

    name: str
    error: float
    """Their relative L2 error over all the runs."""


class Columns:
    """The sums over each position along one axis."""

    def __init__(self, axis: int, width: int) -> None:
        self._axis = axis
        self._rows = 0
        self._expected, self._actual, self._products = np.zeros((3, width))
        self._expected_squares, self._actual_squares, self._error_squares = np.zeros((3, width))
        self._nonzero, self._lowest = np.zeros((2, width))

    def add(self, expected: Array, actual: Array) -> None:
        """Add one run."""
        tables = [np.moveaxis(array, self._axis, -1).reshape(-1, len(self._expected)) for array in (expected, actual)]
        self._rows += len(tables[0])
        for start in range(0, len(tables[0]), _ROWS_AT_A_TIME):
            want, got = (table[start : start + _ROWS_AT_A_TIME].astype(np.float64) for table in tables)
            # NaN and infinity are judged sample by sample.
            is_finite = np.isfinite(want) & np.isfinite(got)
            if not is_finite.all():
                want, got = np.where(is_finite, want, 0), np.where(is_finite, got, 0)
            self._expected += want.sum(axis=0)
            self._actual += got.sum(axis=0)
            self._products += _dot(want, got)
            self._expected_squares += _dot(want, want)
            self._actual_squares += _dot(got, got)
            self._error_squares += _dot(got - want, got - want)
            self._nonzero += (want != 0).sum(axis=0)
            self._lowest = np.minimum(self._lowest, want.min(axis=0))

    def small_columns(self) -> Iterator[SmallColumns]:
        """Yield each band of columns that the others would hide."""
        if self._rows < _LEAST_ROWS:
            return
        size = np.sqrt(self._expected_squares / self._rows)
        deviation = np.sqrt(self._centred(self._expected_squares, self._expected).max() / self._rows)
        # A channel that is seldom active is small for that reason alone.
        is_small = (size * _BAND < deviation) & (size > 0) & (2 * self._nonzero > self._nonzero.max())
        columns = np.flatnonzero(is_small)
        bands = (np.log(deviation / size[columns]) / np.log(_BAND)).astype(int)
        for band in np.unique(bands):
            chosen = columns[bands == band]
            # Values that are never negative may be probabilities, whose exact size near zero does not matter.
            signal = np.maximum(size[chosen], np.where(self._lowest[chosen] < 0, 0, NEAR_ZERO))
            error = np.sqrt(self._error_squares[chosen].sum() / self._rows) / np.linalg.norm(signal)
            yield SmallColumns(
                name=f"the small values from position {chosen[0]} of axis {self._axis}", error=float(error)
            )

    def correlation(self) -> float | None:
        """Return how well the differences between rows follow the source's, or None if its rows hardly differ."""
        if self._rows < _LEAST_ROWS:
            return None
        expected = self._centred(self._expected_squares, self._expected).sum()
        if expected <= _LEAST_VARIATION**2 * self._expected_squares.sum():
            return None
        actual = self._centred(self._actual_squares, self._actual).sum()
        shared = (self._products - self._expected * self._actual / self._rows).sum()
        return float(shared / np.sqrt(expected * actual)) if actual else 0.0

    def _centred(self, squares: Array, sums: Array) -> Array:
        centred: Array = np.maximum(squares - sums**2 / self._rows, 0)
        return centred


def _dot(one: Array, other: Array) -> Array:
    products: Array = np.einsum("ij,ij->j", one, other)
    return products


def quantity_axes(shape: tuple[int, ...], batch: int | None) -> list[int]:
    """Return the axes that may run over separate quantities: the first and the last of a sample's."""
    axes = list(range(shape[:1] == (batch,), len(shape)))
    return [axis for axis in dict.fromkeys(axes[:1] + axes[-1:]) if 1 < shape[axis] <= _MOST_QUANTITIES]
