"""Judges one output as its user would: by its values, part by part, and by the answers that are read from it."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from modelgym_cli.metrics.answers import Agreement, answers_for
from modelgym_cli.metrics.columns import Columns, SmallColumns, quantity_axes
from modelgym_cli.metrics.expected import Expected, OutputKind, Role
from modelgym_cli.metrics.results import OutputResult
from modelgym_cli.metrics.tensor_error import ErrorTally, Tolerance
from modelgym_cli.metrics.tolerances import Tolerances
from modelgym_cli.settings.budget import Budget
from modelgym_cli.tensors.feeds import Array, Feed

# Under this correlation, less of what tells two embeddings apart is the source's than is error.
_LEAST_CORRELATION = 0.5


@dataclass(frozen=True, kw_only=True)
class Criteria:
    """What outputs are held to, apart from the default limit on their error."""

    tolerances: Tolerances
    budget: Budget = field(default_factory=Budget)
    allclose: Tolerance | None = None
    """NumPy's test, which takes the place of every default limit."""


@dataclass(frozen=True, kw_only=True)
class _Problem:
    place: str | None
    text: str


class Scorecard:
    """One output's errors and changed answers over many runs. The first run shows what kind of output it is."""

    def __init__(self, name: str, first: Expected, criteria: Criteria) -> None:
        self.name = name
        self._criteria = criteria
        role = first.roles.get(name, Role())
        self._kind = role.kind
        self._is_hidden_state = role.is_hidden_state
        self._answers = answers_for(name, first, criteria.tolerances)
        is_probability = all(part.is_probability for part in first.layout(name).parts)
        # Where the user gives a share of answers, it takes the place of equality.
        goes_by_share = self._kind == OutputKind.DISCRETE and criteria.budget.min_agreement is not None
        self._whole = ErrorTally(name, criteria.allclose, is_probability=is_probability, is_exact=not goes_by_share)
        self._parts: dict[str, ErrorTally] = {}
        self._columns: dict[tuple[int, int], Columns] = {}

    def add(self, case: str, expected: Expected, actual: Feed) -> float:
        """Tally one run. Return a rough measure of its error, by which to pick the worst run."""
        want, got = expected.outputs[self.name], actual[self.name]
        is_comparable = want.shape == got.shape and want.size > 0
        if self._answers and is_comparable:
            # An output with NaN in it is about to fail anyway.
            with np.errstate(all="ignore"):
                self._answers.add(case, expected, actual)
                if not self._criteria.allclose:
                    got = self._answers.values_to_judge(expected, actual)
        layout = expected.layout(self.name)
        if is_comparable:
            self._add_columns(expected, want, got)
        has_parts = len(layout.parts) > 1
        severity = self._whole.add(case, want, got, expected.batch, offset=None if has_parts else layout.offset)
        if has_parts and is_comparable:
            for part in layout.parts:
                tally = self._parts.setdefault(part.name, ErrorTally(part.name, is_probability=part.is_probability))
                error = tally.add(case, want, got, expected.batch, where=part.where, offset=layout.offset)
                severity = max(severity, error)
        return severity

    def _add_columns(self, expected: Expected, want: Array, got: Array) -> None:
        has_probabilities = any(part.is_probability for part in expected.layout(self.name).parts)
        if self._kind == OutputKind.EMBEDDING:
            axes = [want.ndim - 1]
        elif self._kind in (OutputKind.VALUES, OutputKind.DETECTIONS) and want.dtype.kind == "f":
            axes = [] if has_probabilities else quantity_axes(want.shape, expected.batch)
            if self._is_hidden_state:
                # Hidden units are features. One that its gates hold near zero is no quantity of its own.
                axes = [axis for axis in axes if axis != want.ndim - 1]
        else:
            axes = []
        for axis in axes:
            width = want.shape[axis]
            self._columns.setdefault((axis, width), Columns(axis, width)).add(want, got)

    def _worst_columns(self) -> SmallColumns | None:
        if self._kind == OutputKind.EMBEDDING:
            return None
        bands = [band for columns in self._columns.values() for band in columns.small_columns()]
        return max(bands, key=lambda band: band.error, default=None)

    def worst_error(self) -> float | None:
        """Return the relative L2 error of the worst part of the worst sample, or None if no sample has one."""
        errors = [tally.worst_error() for tally in self._parts.values() or [self._whole]]
        if columns := self._worst_columns():
            errors.append(columns.error)
        return max((error for error in errors if error is not None), default=None)

    def judge_values(self, limit: float) -> OutputResult:
        """Hold each part of the output to `limit`. The errors reported are those of the worst part."""
        result = replace(self._judge_samples(limit), relative_l2=self.worst_error())
        columns = self._worst_columns()
        if result.passed and columns and columns.error > limit:
            text = f"in {columns.name}, the relative L2 error is {columns.error:.2g}, over the limit of {limit:.2g}"
            return _failing(result, _Problem(place=None, text=text))
        return result

    def _judge_samples(self, limit: float) -> OutputResult:
        if not self._parts:
            return self._whole.judge(limit)
        # The whole still shows a wrong shape or a NaN, and gives the cosine.
        whole = self._whole.judge(math.inf)
        parts = [tally.judge(limit) for tally in self._parts.values()]
        worst = max(parts, key=lambda part: (not part.passed, part.relative_l2 or 0))
        result = replace(whole, limit=worst.limit, sample_errors=worst.sample_errors)
        if not whole.passed:
            return result
        problem = f"in {worst.name}, {worst.problem}" if worst.problem else None
        return replace(result, passed=worst.passed, worst_case=worst.worst_case, problem=problem)

    def judge(self, default_limit: float, budget: Budget | None = None) -> OutputResult:
        """Hold the output to the criteria's budget or to another, and to the defaults that it does not replace."""
        budget = budget or self._criteria.budget
        if self._criteria.allclose:
            default_limit = math.inf
        goes_by_cosine = self._kind == OutputKind.EMBEDDING and budget.min_cosine is not None
        result = self.judge_values(budget.max_error or (math.inf if goes_by_cosine else default_limit))
        agreement = self._answers.agreement() if self._answers else None
        share = agreement.share if agreement else None
        top1 = share if self._kind == OutputKind.CLASSES else None
        result = replace(result, kind=self._kind, agreement=share, top1_agreement=top1)
        problem = self._vector_problem(budget, default_limit) or self._answer_problem(budget, agreement)
        return _failing(result, problem) if problem and result.passed else result

    def _vector_problem(self, budget: Budget, default_limit: float) -> _Problem | None:
        """Judge each sample's direction if the user asked for that, and an embedding's direction and length."""
        is_embedding = self._kind == OutputKind.EMBEDDING
        limit = budget.max_error or default_limit
        least_cosine = budget.min_cosine
        if least_cosine is None and is_embedding:
            # Between vectors of one length, this is the cosine at an error of `limit`.
            least_cosine = 1 - limit**2 / 2
        if least_cosine is not None and (worst := self._whole.worst_cosine()):
            cosine, place = worst
            if round(cosine, 12) < least_cosine:
                return _Problem(place=place, text=f"the cosine is {cosine:.8g}, under {least_cosine:.8g}")
        return self._embedding_problem(budget, limit) if is_embedding else None

    def _embedding_problem(self, budget: Budget, limit: float) -> _Problem | None:
        if worst := self._whole.worst_length_error():
            error, place = worst
            if error > limit:
                return _Problem(place=place, text=f"the length is off by {error:.2g}, over the limit of {limit:.2g}")
        if budget.min_cosine or budget.max_error or self._criteria.allclose:
            return None
        # A direction that all the samples share keeps every cosine high, whatever becomes of the rest.
        for columns in self._columns.values():
            correlation = columns.correlation()
            if correlation is not None and correlation < _LEAST_CORRELATION:
                text = f"what tells the samples apart has a correlation of {correlation:.2f} with the source's"
                return _Problem(place=None, text=text)
        return None

    def _answer_problem(self, budget: Budget, agreement: Agreement | None) -> _Problem | None:
        if agreement is None or agreement.share is None:
            return None
        answers = f"{agreement.total:,} {agreement.noun}"
        least = budget.min_agreement
        if least is not None:
            fails = round(agreement.share, 12) < least
            text = f"{agreement.share:.2%} of {answers} are the source's, under {least:.2%}"
        else:
            fails = agreement.is_over_allowance and not self._criteria.allclose
            text = f"{agreement.clearly_changed:,} of {answers} changed that were no close call"
        return _Problem(place=agreement.place, text=text) if fails else None


def _failing(result: OutputResult, problem: _Problem) -> OutputResult:
    return replace(result, passed=False, worst_case=problem.place or result.worst_case, problem=problem.text)
