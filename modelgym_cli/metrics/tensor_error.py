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
_FAINT_SAMPLE = 0.05
# The worst single value may be this many limits off, measured against the sample's largest value.
_PEAK_ALLOWANCE = 4
# Beyond this a value is a mask's filler, which would drown every real error.
_FILLER = 1e30
# A language model's logits run to gigabytes, and blocks this small stay in the processor's cache.
_BLOCK = 8192
_CLASS_SCORES = re.compile("logit|prob|score|class|pred(?!.*(box|mask|depth))", re.IGNORECASE)


@dataclass(frozen=True)
class Tolerance:
    """NumPy's `allclose`: |actual - expected| <= atol + rtol * |expected|."""

    atol: float
    rtol: float


@dataclass(frozen=True)
class OutputResult:
    name: str
    passed: bool
    max_abs_error: float | None
    relative_l2: float | None
    """Of the worst sample."""
    cosine: float | None
    """Of the worst sample."""
    top1_agreement: float | None
    limit: float | None
    """On `relative_l2`. None where the comparison is exact, or by --atol and --rtol."""
    worst_case: str | None
    problem: str | None
    sample_errors: tuple[float, ...] = field(default=(), repr=False)
    """Each sample's relative L2 error."""

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "sample_errors"}


@dataclass(frozen=True, slots=True)
class _Sample:
    case: str
    row: int | None
    count: int
    error_rms: float
    expected_rms: float
    error_peak: float
    expected_peak: float
    cosine: float | None

    @property
    def place(self) -> str:
        return self.case if self.row is None else f"{self.case}, row {self.row}"


def _blocks(expected: Array, actual: Array) -> Iterator[tuple[Array, Array]]:
    want, got = expected.reshape(-1), actual.reshape(-1)
    for start in range(0, want.size, _BLOCK):
        yield want[start : start + _BLOCK].astype(np.float64), got[start : start + _BLOCK].astype(np.float64)


class ErrorTally:
    """One output's errors over many runs. It keeps a few numbers for each sample and no arrays."""

    def __init__(self, name: str, tolerance: Tolerance | None = None) -> None:
        self.name = name
        self._tolerance = tolerance
        self._samples: list[_Sample] = []
        self._max_error: float | None = None
        self._top1 = [0, 0]
        self._problem: tuple[str, str] | None = None

    def fail(self, case: str, problem: str) -> None:
        self._problem = self._problem or (case, problem)

    def add(self, case: str, expected: Array, actual: Array, batch: int | None) -> float:
        """`batch` is the number of samples in this run, where the inputs have a batch axis.

        Returns a rough measure of how bad this run is, for picking the one to keep.
        """
        start, had_problem = len(self._samples), self._problem is not None
        if expected.shape != actual.shape:
            self.fail(case, f"the shape is {list(actual.shape)}, not {list(expected.shape)}")
        elif expected.dtype.kind in "biu":
            self._add_exact(case, expected, actual)
        elif expected.size and expected.shape[:1] == (batch,):
            for row in range(len(expected)):
                self._add_floats(case, row, expected[row], actual[row])
        elif expected.size:
            self._add_floats(case, None, expected, actual)
        if expected.shape == actual.shape and self._holds_class_scores(expected):
            self._top1[0] += int((expected.argmax(-1) == actual.argmax(-1)).sum())
            self._top1[1] += math.prod(expected.shape[:-1])
        if self._problem and not had_problem:
            return math.inf
        added = self._samples[start:]
        size = math.sqrt(sum(sample.expected_rms**2 for sample in added) / max(len(added), 1))
        return max((sample.error_rms for sample in added), default=0) / (size or 1)

    def _holds_class_scores(self, expected: Array) -> bool:
        is_table = expected.dtype.kind not in "biu" and expected.ndim in (2, 3) and expected.shape[-1] > 1
        return is_table and bool(_CLASS_SCORES.search(self.name))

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
            self.fail(case, f"{int(wrong.sum())} of {wrong.size} values differ ({first})")

    def _add_floats(self, case: str, row: int | None, expected: Array, actual: Array) -> None:
        place = case if row is None else f"{case}, row {row}"
        sums, peaks, outside = np.zeros(4), np.zeros(2), 0
        for want, got in _blocks(expected, actual):
            if math.isnan(peak := float(np.abs(want).max())):
                return self.fail(place, "the reference itself gives NaN, so nothing can be proven")
            if peak >= _FILLER:
                filler = np.abs(want) >= _FILLER
                if not (got[filler] * np.sign(want[filler]) >= _FILLER).all():
                    return self.fail(place, "values that should be infinite or masked are not")
                want, got = np.where(filler, 0, want), np.where(filler, 0, got)
                peak = float(np.abs(want).max())
            error = np.abs(got - want)
            if not math.isfinite(error_peak := float(error.max())):
                return self.fail(
                    place, f"{int((~np.isfinite(actual)).sum())} of {actual.size} values are NaN or infinite"
                )
            if self._tolerance:
                outside += int((error > self._tolerance.atol + self._tolerance.rtol * np.abs(want)).sum())
            sums += [want @ want, got @ got, error @ error, want @ got]
            peaks = np.maximum(peaks, [peak, error_peak])
        if outside:
            self.fail(place, f"{outside} of {expected.size} values are outside --atol and --rtol")
        (want_norm, got_norm, error_norm), (peak, error_peak) = np.sqrt(sums[:3]).tolist(), peaks.tolist()
        count, root = expected.size, math.sqrt(expected.size)
        has_direction = count > 1 and want_norm > 0
        cosine = (float(sums[3]) / (want_norm * got_norm) if got_norm else 0.0) if has_direction else None
        self._samples.append(_Sample(case, row, count, error_norm / root, want_norm / root, error_peak, peak, cosine))
        self._max_error = max(self._max_error or 0.0, error_peak)
        return None

    def worst_errors(self) -> tuple[tuple[float, str], tuple[float, str]] | None:
        """The worst relative L2 error and the worst single value, each with where it was."""
        if not self._samples:
            return None
        overall, single = self._errors()
        return max(overall), max(single)

    def _errors(self) -> tuple[list[tuple[float, str]], list[tuple[float, str]]]:
        usual = math.sqrt(statistics.median(sample.expected_rms**2 for sample in self._samples))
        overall, single = [], []
        for sample in self._samples:
            floor = usual * (1 if sample.count < _FEW_VALUES else _FAINT_SAMPLE)
            # An output that is zero throughout has no scale, so its error counts as it is.
            overall.append((sample.error_rms / (max(sample.expected_rms, floor) or 1), sample.place))
            single.append((sample.error_peak / (max(sample.expected_peak, floor) or 1), sample.place))
        return overall, single

    def judge(self, limit: float) -> OutputResult:
        case, problem = self._problem or (None, None)
        worst = self.worst_errors()
        if worst and not problem:
            (relative, case), (single, single_case) = worst
            if not self._tolerance and relative > limit:
                problem = f"the relative L2 error is {relative:.2g}, over the limit of {limit:.2g}"
            elif not self._tolerance and single > limit * _PEAK_ALLOWANCE:
                case, problem = single_case, f"one value is off by {single:.2g} of the sample's largest"
        return OutputResult(
            name=self.name,
            passed=problem is None,
            max_abs_error=self._max_error,
            relative_l2=worst[0][0] if worst else None,
            cosine=min((sample.cosine for sample in self._samples if sample.cosine is not None), default=None),
            top1_agreement=self._top1[0] / self._top1[1] if self._top1[1] else None,
            limit=limit if worst and not self._tolerance else None,
            worst_case=case,
            problem=problem,
            sample_errors=tuple(error for error, _ in self._errors()[0]) if worst else (),
        )
