"""Measures how far a tensor's values are from their reference, sample by sample."""

import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modelgym_cli.metrics.probabilities import ProbabilityError, probability_error
from modelgym_cli.metrics.results import OutputResult
from modelgym_cli.metrics.scale import HUGE, MOST_OFFSET, filler_threshold
from modelgym_cli.tensors.feeds import Array

# A sample with fewer values than this can be near zero by chance, as a pair of logits often is.
# Its error is judged against the output's usual size instead of its own.
_FEW_VALUES = 64
# Larger samples may be this much smaller than usual before the same applies.
_SMALL_SAMPLE = 0.05
# With fewer values than this, a sample's mean says little about an offset.
_VALUES_FOR_A_MEAN = 8
# The worst single value may be this many limits off, measured against the sample's largest value.
_SINGLE_VALUE_ALLOWANCE = 4
# A language model's logits run to gigabytes, and blocks this small stay in the processor's cache.
_BLOCK = 8192


@dataclass(frozen=True)
class Tolerance:
    """The tolerances of NumPy's `allclose`: |actual - expected| <= atol + rtol * |expected|."""

    atol: float
    rtol: float


@dataclass(frozen=True, kw_only=True, slots=True)
class _Sample:
    """The few numbers that are kept of one sample."""

    place: str
    count: int
    error_rms: float
    signal_rms: float
    error_amax: float
    signal_amax: float
    least_error: float
    """A relative error that needs no scale: that of a filler, of probabilities, or of what varies around an offset."""
    cosine: float | None
    length_error: float
    """The relative error of the sample's L2 norm."""


class _UnmeasurableError(Exception):
    """A sample fails in a way that no error figure describes."""


class ErrorTally:
    """One tensor's errors over many runs. It keeps a few numbers for each sample, and no arrays."""

    def __init__(
        self, name: str, tolerance: Tolerance | None = None, *, is_probability: bool = False, is_exact: bool = True
    ) -> None:
        """Start a tally. Unless `is_exact`, integers and booleans that differ are measured and do not fail."""
        self._is_exact = is_exact
        self.name = name
        self._tolerance = tolerance
        self._is_probability = is_probability
        self._samples: list[_Sample] = []
        self._max_error: float | None = None
        # The first failure that no limit could excuse: where it was, and what it was.
        self._problem: tuple[str, str] | None = None

    def add(
        self,
        case: str,
        expected: Array,
        actual: Array,
        batch: int | None,
        *,
        where: Array | None = None,
        offset: Array | None = None,
    ) -> float:
        """Tally one run of `batch` samples. Return a rough measure of its error, by which to pick the worst run.

        `where` marks the values to tally. `offset` is a constant in them, which does not count as signal.
        """
        earlier_samples = len(self._samples)
        had_problem = self._problem is not None
        if expected.shape != actual.shape:
            self._fail(case, f"the shape is {list(actual.shape)}, not {list(expected.shape)}")
        elif expected.dtype.kind in "biu":
            self._add_exact(case, expected, actual)
        else:
            for place, index in _samples_of(case, expected, batch):
                chosen = ... if where is None else where[index]
                sample_offset = None if offset is None else offset[index][chosen]
                self._add_sample(place, expected[index][chosen], actual[index][chosen], sample_offset)
        if self._problem and not had_problem:
            return math.inf
        added = self._samples[earlier_samples:]
        if not added:
            return 0
        size = math.sqrt(statistics.fmean(sample.signal_rms**2 for sample in added))
        return max(max(sample.error_rms / (size or 1), sample.least_error) for sample in added)

    def _fail(self, place: str, problem: str) -> None:
        self._problem = self._problem or (place, problem)

    def _add_exact(self, case: str, expected: Array, actual: Array) -> None:
        if expected.dtype == actual.dtype == bool:
            # An unwritten byte is neither 0 nor 1, yet NumPy would call it True.
            expected, actual = expected.view(np.uint8), actual.view(np.uint8)
        wrong = expected != actual
        gaps = np.abs(expected[wrong].astype(np.float64) - actual[wrong].astype(np.float64))
        self._max_error = max(self._max_error or 0.0, float(gaps.max(initial=0)))
        if wrong.any() and self._is_exact:
            at = np.argwhere(wrong)[0].tolist()
            first = f"first at {at}: {actual[tuple(at)]}, not {expected[tuple(at)]}"
            self._fail(case, f"{int(wrong.sum())} of {wrong.size} values differ ({first})")

    def _add_sample(self, place: str, expected: Array, actual: Array, offset: Array | None) -> None:
        if not expected.size:
            return
        try:
            sums = _Sums(expected, actual, offset)
        except _UnmeasurableError as problem:
            self._fail(place, str(problem))
            return
        if self._is_probability:
            self._samples.append(sums.as_probabilities(place, probability_error(expected, actual)))
        else:
            self._samples.append(sums.as_sample(place))
        self._max_error = max(self._max_error or 0.0, sums.error_amax)
        if self._tolerance and (outside := _count_outside(self._tolerance, expected, actual)):
            self._fail(place, f"{outside} of {expected.size} values are outside --atol and --rtol")

    def _relative_errors(self) -> tuple[list[float], list[float]]:
        """Return each sample's relative L2 error, and the relative error of its worst single value."""
        if not self._samples:
            return [], []
        usual_size = math.sqrt(statistics.median(sample.signal_rms**2 for sample in self._samples))
        overall, single = [], []
        for sample in self._samples:
            floor = usual_size if sample.count < _FEW_VALUES else usual_size * _SMALL_SAMPLE
            # An output that is zero throughout has no scale, so its error counts as it is.
            overall.append(max(sample.error_rms / (max(sample.signal_rms, floor) or 1), sample.least_error))
            single.append(sample.error_amax / (max(sample.signal_amax, floor) or 1))
        return overall, single

    def worst_error(self) -> float | None:
        """Return the worst sample's relative L2 error, or None if no sample has one."""
        return max(self._relative_errors()[0], default=None)

    def worst_cosine(self) -> tuple[float, str] | None:
        """Return the lowest cosine similarity of any sample, and where it is."""
        return min(((each.cosine, each.place) for each in self._samples if each.cosine is not None), default=None)

    def worst_length_error(self) -> tuple[float, str] | None:
        """Return the largest relative error in any sample's L2 norm, and where it is."""
        return max(((each.length_error, each.place) for each in self._samples), default=None)

    def judge(self, limit: float) -> OutputResult:
        """Hold the worst sample's relative L2 error to `limit`, and every value to the tally's tolerance, if any."""
        overall, single = self._relative_errors()
        place, problem = self._problem or self._worst_sample(overall, single, limit)
        worst_cosine = self.worst_cosine()
        return OutputResult(
            name=self.name,
            passed=problem is None,
            max_abs_error=self._max_error,
            relative_l2=max(overall, default=None),
            cosine=worst_cosine[0] if worst_cosine else None,
            top1_agreement=None,
            limit=limit if overall and limit < math.inf else None,
            worst_case=place,
            problem=problem,
            sample_errors=tuple(overall),
        )

    def _worst_sample(self, overall: list[float], single: list[float], limit: float) -> tuple[str | None, str | None]:
        """Return where the worst sample is, and what is wrong with it, if anything."""
        if not self._samples:
            return None, None
        place = self._samples[int(np.argmax(overall))].place
        if max(overall) > limit:
            return place, f"the relative L2 error is {max(overall):.2g}, over the limit of {limit:.2g}"
        if max(single) > limit * _SINGLE_VALUE_ALLOWANCE:
            place = self._samples[int(np.argmax(single))].place
            return place, f"one value is off by {max(single):.2g} of the sample's largest"
        return place, None


def _samples_of(case: str, output: Array, batch: int | None) -> Iterator[tuple[str, Any]]:
    """Yield each sample's place, for messages, and its index into the output."""
    if output.shape[:1] == (batch,):
        for row in range(len(output)):
            yield f"{case}, row {row}", (row, ...)
    else:
        yield case, ...


class _Sums:
    """The sums over one sample from which its errors follow. Fillers are compared apart, and left out of them."""

    def __init__(self, expected: Array, actual: Array, offset: Array | None) -> None:
        self.count = 0
        self.error_amax = 0.0
        self._expected_amax = self._varying_amax = self._filler_error = 0.0
        self._expected = self._error = 0.0
        self._expected_squares = self._actual_squares = self._error_squares = self._products = 0.0
        self._varying_squares = 0.0
        fillers_from = filler_threshold(expected)
        for want, got, constant in zip(_blocks(expected), _blocks(actual), _blocks(offset), strict=False):
            amax = float(np.abs(want).max())
            if math.isnan(amax):
                raise _UnmeasurableError("the reference itself gives NaN, so nothing can be proven")
            is_real = slice(None) if amax < fillers_from else self._compare_fillers(want, got, fillers_from)
            if not np.isfinite(got[is_real]).all():
                count = int((~np.isfinite(actual)).sum())
                raise _UnmeasurableError(f"{count} of {actual.size} values are NaN or infinite")
            self._add(want[is_real], got[is_real], None if constant is None else constant[is_real])

    def _compare_fillers(self, want: Array, got: Array, fillers_from: float) -> Array:
        """Check the fillers in a block, and return a mask of its other values."""
        is_huge = np.abs(want) >= HUGE
        is_filler = (np.abs(want) >= fillers_from) & ~is_huge
        errors = np.abs(got[is_filler] / want[is_filler] - 1)
        if not (got[is_huge] * np.sign(want[is_huge]) >= HUGE).all():
            raise _UnmeasurableError("values that should be infinite or masked are not")
        if not np.isfinite(errors).all():
            raise _UnmeasurableError(f"values such as {want[is_filler][0]:.3g} are NaN or infinite")
        self._filler_error = max(self._filler_error, float(errors.max(initial=0)))
        is_real: Array = np.abs(want) < fillers_from
        return is_real

    def _add(self, want: Array, got: Array, offset: Array | None) -> None:
        error = got - want
        self.count += want.size
        self.error_amax = max(self.error_amax, float(np.abs(error).max(initial=0)))
        self._expected_amax = max(self._expected_amax, float(np.abs(want).max(initial=0)))
        self._expected += float(want.sum())
        self._error += float(error.sum())
        self._expected_squares += float(want @ want)
        self._actual_squares += float(got @ got)
        self._error_squares += float(error @ error)
        self._products += float(want @ got)
        if offset is not None:
            varying = want - offset
            self._varying_squares += float(varying @ varying)
            self._varying_amax = max(self._varying_amax, float(np.abs(varying).max(initial=0)))

    def as_sample(self, place: str) -> _Sample:
        """Return the sample's figures. Its signal is what is left without the offset, if the offset is most of it."""
        signal_squares, signal_amax = self._expected_squares, self._expected_amax
        if 0 < 2 * self._varying_squares < self._expected_squares:
            signal_squares, signal_amax = self._varying_squares, self._varying_amax
        count = max(self.count, 1)
        length = math.sqrt(self._expected_squares)
        return _Sample(
            place=place,
            count=count,
            error_rms=math.sqrt(self._error_squares / count),
            signal_rms=math.sqrt(signal_squares / count),
            error_amax=self.error_amax,
            signal_amax=signal_amax,
            least_error=max(self._filler_error, self._centred_error()),
            cosine=self._cosine(),
            length_error=abs(math.sqrt(self._actual_squares) - length) / (length or 1),
        )

    def as_probabilities(self, place: str, error: ProbabilityError) -> _Sample:
        """Return the figures of probabilities with this error. Their scale is known, and is 1."""
        return replace(
            self.as_sample(place),
            error_rms=0,
            signal_rms=1,
            error_amax=error.largest,
            signal_amax=1,
            least_error=error.relative,
        )

    def _centred_error(self) -> float:
        """Return the relative error of the values' differences from their mean, if the mean is most of their size."""
        if self.count < _VALUES_FOR_A_MEAN:
            return 0.0
        mean_squares = self._expected**2 / self.count
        centred_squares = self._expected_squares - mean_squares
        if mean_squares <= centred_squares or not mean_squares:
            return 0.0
        error_squares = max(0.0, self._error_squares - self._error**2 / self.count)
        return math.sqrt(error_squares / max(centred_squares, self._expected_squares / MOST_OFFSET**2))

    def _cosine(self) -> float | None:
        if self.count < 2 or not self._expected_squares:
            return None
        if not self._actual_squares:
            return 0.0
        return self._products / math.sqrt(self._expected_squares * self._actual_squares)


def _blocks(array: Array | None) -> Iterator[Any]:
    """Yield an array's values a block at a time, in float64. For no array, yield None without end."""
    if array is None:
        yield from itertools.repeat(None)
        return
    values = array.reshape(-1)
    for start in range(0, values.size, _BLOCK):
        yield values[start : start + _BLOCK].astype(np.float64)


def _count_outside(tolerance: Tolerance, expected: Array, actual: Array) -> int:
    outside = 0
    for want, got in zip(_blocks(expected), _blocks(actual), strict=True):
        ordinary = np.abs(want) < HUGE
        error = np.abs(got[ordinary] - want[ordinary])
        outside += int((error > tolerance.atol + tolerance.rtol * np.abs(want[ordinary])).sum())
    return outside
