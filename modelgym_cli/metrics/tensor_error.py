"""Measures how far one output is from its reference, sample by sample."""

import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modelgym_cli.tensors.feeds import Array

# A sample with fewer values than this can be near zero by chance, as a pair of logits often is.
# Its error is judged against the output's usual size instead of its own.
_FEW_VALUES = 64
# Larger samples may be this much smaller than usual before the same applies.
_SMALL_SAMPLE = 0.05
# The worst single value may be this many limits off, measured against the sample's largest value.
_SINGLE_VALUE_ALLOWANCE = 4
# Beyond this a value is a mask's filler, which would drown every real error.
_FILLER = 1e30
# A language model's logits run to gigabytes, and blocks this small stay in the processor's cache.
_BLOCK = 8192
_CLASS_SCORES = re.compile("logit|prob|score|class|pred(?!.*(box|mask|depth))", re.IGNORECASE)


@dataclass(frozen=True)
class Tolerance:
    """The tolerances of NumPy's `allclose`: |actual - expected| <= atol + rtol * |expected|."""

    atol: float
    rtol: float


@dataclass(frozen=True)
class OutputResult:
    """How one output compared with its reference in one stage."""

    name: str
    """The output's name."""
    passed: bool
    """Whether it kept to its limits."""
    max_abs_error: float | None
    """The largest difference in any one value."""
    relative_l2: float | None
    """The worst sample's relative L2 error."""
    cosine: float | None
    """The worst sample's cosine similarity."""
    top1_agreement: float | None
    """The share of top classes that are the reference's, for an output that holds class scores."""
    limit: float | None
    """The limit on `relative_l2`. It is None where the comparison is exact, or goes by --atol and --rtol."""
    worst_case: str | None
    """The case and row that failed, or else that were furthest off."""
    problem: str | None
    """Why it failed."""
    sample_errors: tuple[float, ...] = field(default=(), repr=False)
    """Each sample's relative L2 error."""

    def to_json(self) -> dict[str, Any]:
        """Return the output as `mgym verify --json` prints it."""
        return {key: value for key, value in vars(self).items() if key != "sample_errors"}


@dataclass(frozen=True, kw_only=True, slots=True)
class _Sample:
    """The few numbers that are kept of one sample."""

    place: str
    count: int
    error_rms: float
    expected_rms: float
    error_amax: float
    expected_amax: float
    cosine: float | None


class _UnmeasurableError(Exception):
    """A sample fails in a way that no error figure describes."""


class ErrorTally:
    """One output's errors over many runs. It keeps a few numbers for each sample, and no arrays."""

    def __init__(self, name: str, tolerance: Tolerance | None = None) -> None:
        self.name = name
        self._tolerance = tolerance
        self._samples: list[_Sample] = []
        self._max_error: float | None = None
        self._answers = 0
        self._agreeing_answers = 0
        # The first failure that no limit could excuse: where it was, and what it was.
        self._problem: tuple[str, str] | None = None

    def add(self, case: str, expected: Array, actual: Array, batch: int | None) -> float:
        """Tally one run of `batch` samples. Return a rough measure of its error, by which to pick the worst run."""
        earlier_samples = len(self._samples)
        had_problem = self._problem is not None
        if expected.shape != actual.shape:
            self._fail(case, f"the shape is {list(actual.shape)}, not {list(expected.shape)}")
        elif expected.dtype.kind in "biu":
            self._add_exact(case, expected, actual)
        elif expected.size:
            self._add_floats(case, expected, actual, batch)
        if self._problem and not had_problem:
            return math.inf
        added = self._samples[earlier_samples:]
        if not added:
            return 0
        size = math.sqrt(statistics.fmean(sample.expected_rms**2 for sample in added))
        return max(sample.error_rms for sample in added) / (size or 1)

    def _fail(self, place: str, problem: str) -> None:
        self._problem = self._problem or (place, problem)

    def _add_exact(self, case: str, expected: Array, actual: Array) -> None:
        if expected.dtype == actual.dtype == bool:
            # An unwritten byte is neither 0 nor 1, yet NumPy would call it True.
            expected, actual = expected.view(np.uint8), actual.view(np.uint8)
        wrong = expected != actual
        gaps = np.abs(expected[wrong].astype(np.float64) - actual[wrong].astype(np.float64))
        self._max_error = max(self._max_error or 0.0, float(gaps.max(initial=0)))
        if wrong.any():
            at = np.argwhere(wrong)[0].tolist()
            first = f"first at {at}: {actual[*at]}, not {expected[*at]}"
            self._fail(case, f"{int(wrong.sum())} of {wrong.size} values differ ({first})")

    def _add_floats(self, case: str, expected: Array, actual: Array, batch: int | None) -> None:
        if expected.shape[:1] == (batch,):
            for row in range(len(expected)):
                self._add_sample(f"{case}, row {row}", expected[row], actual[row])
        else:
            self._add_sample(case, expected, actual)
        if expected.ndim in (2, 3) and expected.shape[-1] > 1 and _CLASS_SCORES.search(self.name):
            self._agreeing_answers += int((expected.argmax(-1) == actual.argmax(-1)).sum())
            self._answers += math.prod(expected.shape[:-1])

    def _add_sample(self, place: str, expected: Array, actual: Array) -> None:
        try:
            sample = _measure(place, expected, actual)
        except _UnmeasurableError as problem:
            self._fail(place, str(problem))
            return
        self._samples.append(sample)
        self._max_error = max(self._max_error or 0.0, sample.error_amax)
        if self._tolerance and (outside := _count_outside(self._tolerance, expected, actual)):
            self._fail(place, f"{outside} of {expected.size} values are outside --atol and --rtol")

    def _relative_errors(self) -> tuple[list[float], list[float]]:
        """Return each sample's relative L2 error, and the relative error of its worst single value."""
        if not self._samples:
            return [], []
        usual_size = math.sqrt(statistics.median(sample.expected_rms**2 for sample in self._samples))
        overall, single = [], []
        for sample in self._samples:
            floor = usual_size if sample.count < _FEW_VALUES else usual_size * _SMALL_SAMPLE
            # An output that is zero throughout has no scale, so its error counts as it is.
            overall.append(sample.error_rms / (max(sample.expected_rms, floor) or 1))
            single.append(sample.error_amax / (max(sample.expected_amax, floor) or 1))
        return overall, single

    def worst_error(self) -> float | None:
        """Return the worst sample's relative L2 error, or None if no sample has one."""
        return max(self._relative_errors()[0], default=None)

    def judge(self, limit: float) -> OutputResult:
        """Hold the worst sample's relative L2 error to `limit`, unless the tally has tolerances of its own."""
        overall, single = self._relative_errors()
        place, problem = self._problem or self._worst_sample(overall, single, limit)
        cosines = [sample.cosine for sample in self._samples if sample.cosine is not None]
        return OutputResult(
            name=self.name,
            passed=problem is None,
            max_abs_error=self._max_error,
            relative_l2=max(overall, default=None),
            cosine=min(cosines, default=None),
            top1_agreement=self._agreeing_answers / self._answers if self._answers else None,
            limit=limit if overall and not self._tolerance else None,
            worst_case=place,
            problem=problem,
            sample_errors=tuple(overall),
        )

    def _worst_sample(self, overall: list[float], single: list[float], limit: float) -> tuple[str | None, str | None]:
        """Return where the worst sample is, and what is wrong with it, if anything."""
        if not self._samples:
            return None, None
        place = self._samples[int(np.argmax(overall))].place
        if self._tolerance:
            return place, None
        if max(overall) > limit:
            return place, f"the relative L2 error is {max(overall):.2g}, over the limit of {limit:.2g}"
        if max(single) > limit * _SINGLE_VALUE_ALLOWANCE:
            place = self._samples[int(np.argmax(single))].place
            return place, f"one value is off by {max(single):.2g} of the sample's largest"
        return place, None


def _blocks(expected: Array, actual: Array) -> Iterator[tuple[Array, Array]]:
    """Yield a sample's values a block at a time, in float64, with the fillers set to zero on both sides."""
    expected, actual = expected.reshape(-1), actual.reshape(-1)
    for start in range(0, expected.size, _BLOCK):
        want = expected[start : start + _BLOCK].astype(np.float64)
        got = actual[start : start + _BLOCK].astype(np.float64)
        amax = float(np.abs(want).max())
        if math.isnan(amax):
            raise _UnmeasurableError("the reference itself gives NaN, so nothing can be proven")
        if amax >= _FILLER:
            is_filler = np.abs(want) >= _FILLER
            if not (got[is_filler] * np.sign(want[is_filler]) >= _FILLER).all():
                raise _UnmeasurableError("values that should be infinite or masked are not")
            want[is_filler] = got[is_filler] = 0
        yield want, got


def _measure(place: str, expected: Array, actual: Array) -> _Sample:
    expected_squares = actual_squares = error_squares = dot_product = expected_amax = error_amax = 0.0
    for want, got in _blocks(expected, actual):
        error = np.abs(got - want)
        largest_error = float(error.max())
        if not math.isfinite(largest_error):
            raise _UnmeasurableError(f"{int((~np.isfinite(actual)).sum())} of {actual.size} values are NaN or infinite")
        expected_squares += float(want @ want)
        actual_squares += float(got @ got)
        error_squares += float(error @ error)
        dot_product += float(want @ got)
        expected_amax = max(expected_amax, float(np.abs(want).max()))
        error_amax = max(error_amax, largest_error)
    cosine = None
    if expected.size > 1 and expected_squares:
        cosine = dot_product / math.sqrt(expected_squares * actual_squares) if actual_squares else 0.0
    return _Sample(
        place=place,
        count=expected.size,
        error_rms=math.sqrt(error_squares / expected.size),
        expected_rms=math.sqrt(expected_squares / expected.size),
        error_amax=error_amax,
        expected_amax=expected_amax,
        cosine=cosine,
    )


def _count_outside(tolerance: Tolerance, expected: Array, actual: Array) -> int:
    outside = 0
    for want, got in _blocks(expected, actual):
        outside += int((np.abs(got - want) > tolerance.atol + tolerance.rtol * np.abs(want)).sum())
    return outside
