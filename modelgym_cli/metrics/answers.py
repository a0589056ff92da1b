"""Counts the answers that changed: top classes, the order of samples, boxes and discrete values.

An answer that the source itself gave by a margin within the precision's noise is a close call, and may go either way.
It lowers the agreement that is reported, and does not fail the default limit.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from modelgym_cli.metrics.detections import Detections, count_unmatched, read_detections, without_strays
from modelgym_cli.metrics.expected import Expected, OutputKind
from modelgym_cli.metrics.probabilities import NEAR_ZERO
from modelgym_cli.metrics.scale import LOGIT_UNIT, spread
from modelgym_cli.metrics.tolerances import Tolerances
from modelgym_cli.tensors.feeds import Array, Feed

# Each sample's order is checked against this many before it, which keeps the work linear.
_NEIGHBOURS = 256
# The scale of class margins is taken from about this many answers of each sample.
_ANSWERS_FOR_A_SCALE = 16


@dataclass(kw_only=True)
class Agreement:
    """How many of one output's answers changed."""

    noun: str
    """What the answers are, in the plural."""
    total: int = 0
    changed: int = 0
    clearly_changed: int = 0
    """Those of the changed answers that were no close call."""
    allowance: float = 0
    """The share of answers that may change clearly, by default."""
    place: str | None = None
    """The first case with a clear change, or else with any."""

    @property
    def share(self) -> float | None:
        """The share of answers that are the source's."""
        return 1 - self.changed / self.total if self.total else None

    @property
    def is_over_allowance(self) -> bool:
        return self.clearly_changed > round(self.allowance * self.total)

    def count(self, case: str, total: int, changed: int, clearly_changed: int) -> None:
        """Add the answers of one case."""
        if (changed and not self.changed) or (clearly_changed and not self.clearly_changed):
            self.place = case
        self.total += total
        self.changed += changed
        self.clearly_changed += clearly_changed


class Answers(ABC):
    """Reads one kind of answer from an output, over many runs."""

    noun: str

    def __init__(self, output: str, tolerances: Tolerances) -> None:
        self._output = output
        self._tolerances = tolerances
        self._allowance = 1 - tolerances.agreement
        self._counts = Agreement(noun=self.noun, allowance=self._allowance)

    @abstractmethod
    def add(self, case: str, expected: Expected, actual: Feed) -> None:
        """Read the answers of one run, whose output has the expected shape."""

    def values_to_judge(self, expected: Expected, actual: Feed) -> Array:
        """Return the actual output, without any differences that no user of these answers would see."""
        return actual[self._output]

    def agreement(self) -> Agreement:
        """Return the counts over all the runs."""
        return self._counts


def answers_for(output: str, expected: Expected, tolerances: Tolerances) -> Answers | None:
    """Return the reader for this output's kind of answer, or None if it holds none."""
    kind = expected.roles[output].kind if output in expected.roles else OutputKind.VALUES
    if kind == OutputKind.SCORE and expected.layout(output).parts[0].is_probability:
        return _YesOrNo(output, tolerances)
    readers: dict[OutputKind, type[Answers]] = {
        OutputKind.CLASSES: _TopClasses,
        OutputKind.SCORE: _Order,
        OutputKind.DETECTIONS: _Boxes,
        OutputKind.DISCRETE: _DiscreteValues,
    }
    return readers[kind](output, tolerances) if kind in readers else None


class _DiscreteValues(Answers):
    noun = "values"

    def add(self, case: str, expected: Expected, actual: Feed) -> None:
        got = actual[self._output]
        clearly_changed = self._count_changed(expected.outputs[self._output], got)
        own = (expected.unsettled or expected.outputs)[self._output]
        changed = self._count_changed(own, got) if own.shape == got.shape else 0
        self._counts.count(case, got.size, max(changed, clearly_changed), clearly_changed)

    def _count_changed(self, want: Array, got: Array) -> int:
        # A mask that is held in floats may have been scaled, and so rounded.
        is_same = np.isclose(got, want, rtol=self._tolerances.noise, atol=0) if want.dtype.kind == "f" else got == want
        return int((~is_same).sum())

    def agreement(self) -> Agreement:
        return replace(self._counts, allowance=0)


class _Boxes(Answers):
    noun = "detections"

    def add(self, case: str, expected: Expected, actual: Feed) -> None:
        total, unmatched = count_unmatched(*self._read(expected, actual), self._tolerances)
        self._counts.count(case, total, unmatched, unmatched)

    def values_to_judge(self, expected: Expected, actual: Feed) -> Array:
        boxes = actual[self._output]
        if expected.roles[self._output].scores_output is None:
            return boxes
        return without_strays(*self._read(expected, actual)).reshape(boxes.shape)

    def _read(self, expected: Expected, actual: Feed) -> tuple[Detections, Detections]:
        role = expected.roles[self._output]
        want = read_detections(self._output, role, expected.outputs, expected.outputs)
        return want, read_detections(self._output, role, actual, expected.outputs)


class _TopClasses(Answers):
    """The top class of each sample, token or pixel. Margins are in logits, and are judged once their scale is known."""

    noun = "top classes"

    def __init__(self, output: str, tolerances: Tolerances) -> None:
        super().__init__(output, tolerances)
        self._total = 0
        self._sum_of_spreads = 0.0
        self._spreads = 0
        # For each case with changed answers, the source's margins over the classes that took their places.
        self._margins: list[tuple[str, Array]] = []

    def add(self, case: str, expected: Expected, actual: Feed) -> None:
        layout = expected.layout(self._output)
        is_sigmoid = layout.parts[0].is_probability
        needs_log = is_sigmoid or expected.roles[self._output].is_softmax
        scores = expected.outputs[self._output]
        offset = np.broadcast_to(0.0, scores.shape) if layout.offset is None else layout.offset
        by_sample = (_rows_of_classes(array, expected.mask) for array in (scores, actual[self._output], offset))
        for want, got, constant in zip(*by_sample, strict=True):
            rows: Array = np.arange(len(want))
            if is_sigmoid:
                # Where every class is near zero, the answer is "none of them".
                rows = np.flatnonzero(np.maximum(want.max(axis=1), got.max(axis=1)) >= NEAR_ZERO)
            self._total += len(rows)
            for row in rows[:: max(1, len(rows) // _ANSWERS_FOR_A_SCALE)]:
                logits = _as_logits(want[row], needs_log)
                self._sum_of_spreads += min(spread(logits, LOGIT_UNIT), spread(logits - constant[row], LOGIT_UNIT))
                self._spreads += 1
            best, picked = want.argmax(axis=1), got.argmax(axis=1)
            rows = rows[best[rows] != picked[rows]]
            if rows.size:
                margins = _as_logits(want[rows, best[rows]], needs_log) - _as_logits(
                    want[rows, picked[rows]], needs_log
                )
                self._margins.append((case, margins))

    def agreement(self) -> Agreement:
        clear_from = self._tolerances.noise * self._sum_of_spreads / max(self._spreads, 1)
        counts = Agreement(noun=self.noun, allowance=self._allowance, total=self._total)
        for case, margins in self._margins:
            counts.count(case, 0, margins.size, int((margins > clear_from).sum()))
        return counts


def _rows_of_classes(output: Array, mask: Array | None) -> Iterator[Array]:
    """Yield [answers, classes] a sample at a time, since a language model's logits are too large to copy whole."""
    if output.ndim <= 2:
        yield np.atleast_2d(output)
        return
    is_per_token = mask is not None and output.ndim == 3 and output.shape[:2] == mask.shape
    for index, sample in enumerate(output):
        if mask is not None and is_per_token:
            yield sample[mask[index] != 0]
        elif sample.ndim == 2:
            yield sample
        else:
            # A segmentation map has its classes before its pixels.
            yield sample.reshape(len(sample), -1).T


def _as_logits(scores: Array, needs_log: bool) -> Array:
    scores = scores.astype(np.float64)
    return np.log(scores.clip(1e-30)) if needs_log else scores


class _Order(Answers):
    """Which of two samples scores higher, as a reranker's user asks."""

    noun = "orders of two samples"

    def __init__(self, output: str, tolerances: Tolerances) -> None:
        super().__init__(output, tolerances)
        self._expected: list[float] = []
        self._actual: list[float] = []
        self._cases: list[str] = []

    def add(self, case: str, expected: Expected, actual: Feed) -> None:
        offset = expected.layout(self._output).offset
        for scores, outputs in ((self._expected, expected.outputs), (self._actual, actual)):
            values = outputs[self._output].astype(np.float64)
            scores += (values if offset is None else values - offset).ravel().tolist()
        self._cases += [case] * actual[self._output].size

    def agreement(self) -> Agreement:
        expected, actual = np.array(self._expected), np.array(self._actual)
        scale = self._scale(expected)
        # Most pairs are so far apart that no error could swap them, so a smaller share of them may change.
        counts = Agreement(noun=self.noun, allowance=self._allowance / 10)
        for later in range(1, len(expected)):
            earlier = slice(max(0, later - _NEIGHBOURS), later)
            gaps = expected[later] - expected[earlier]
            is_swapped = (gaps != 0) & (gaps * (actual[later] - actual[earlier]) <= 0)
            is_clear = np.abs(gaps) > self._tolerances.noise * scale
            counts.count(self._cases[later], gaps.size, int(is_swapped.sum()), int((is_swapped & is_clear).sum()))
        return counts

    def _scale(self, scores: Array) -> float:
        # All the samples may happen to score alike, and rounding then goes by the scores' size.
        size = float(np.abs(scores).max(initial=0))
        return max(spread(scores, LOGIT_UNIT), min(size / 4, 4 * LOGIT_UNIT))


class _YesOrNo(_Order):
    """A probability's side of 0.5. Samples may be ranked by it too, so their order counts where it is clearly lost."""

    def __init__(self, output: str, tolerances: Tolerances) -> None:
        super().__init__(output, tolerances)
        self._sides = Agreement(noun="answers at a threshold of 0.5", allowance=self._allowance)

    def add(self, case: str, expected: Expected, actual: Feed) -> None:
        super().add(case, expected, actual)
        want = expected.outputs[self._output]
        is_changed = (want >= 0.5) != (actual[self._output] >= 0.5)
        is_clear = np.abs(want - 0.5) > self._tolerances.noise
        self._sides.count(case, want.size, int(is_changed.sum()), int((is_changed & is_clear).sum()))

    def agreement(self) -> Agreement:
        order = super().agreement()
        return order if order.is_over_allowance and not self._sides.is_over_allowance else self._sides

    def _scale(self, scores: Array) -> float:
        return 1
