"""Shows by experiment whether padding one axis changes a model's results."""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto

import numpy as np

from modelgym_cli.errors import InputError
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.trt.runtime.pad_axes import BATCH, PadAxis, corner
from modelgym_cli.trt.runtime.ragged import OTHER_SHAPE_TOLERANCE, SAME_SHAPE_TOLERANCE

# Runs a feed as it is. It raises `InputError` if the model refuses the shapes, or an output's shape depends on data.
Run = Callable[[Feed], Feed]
# The axes of each output that grow with the padded axis, by the output's name.
OutputAxes = Mapping[str, tuple[int, ...]]

# The rows or tokens of the second experiment. One alone would be a special case for a softmax or a deviation.
_FEW = 2
# Padding may move a result by this share of what other inputs move it by.
_SHARE_OF_RESPONSE = 0.1
# Far outside what models are given, and still a number in fp16.
_EXTREME = 1e4


class NoProof(Enum):
    """Why an input did not show that padding is safe."""

    UNSAFE = auto()
    DEGENERATE = auto()
    """The input could not have shown a change. Another may."""


def prove_padding(run: Run, feed: Feed, axis: PadAxis, size: int, mask: str | None) -> OutputAxes | NoProof:
    """Return where to cut the outputs, if padding the feed's axis to `size` leaves them as they were."""
    if axis.index == BATCH and _has_equal_rows(feed, axis):
        return NoProof.DEGENERATE
    experiment = _Experiment(run, axis, size, mask)
    try:
        outcome = experiment.on(feed)
        if isinstance(outcome, NoProof):
            return outcome
        on_worst = experiment.on(_worst_case(feed, axis, mask))
    except InputError:
        return NoProof.UNSAFE
    return on_worst if isinstance(on_worst, NoProof) or on_worst == outcome else NoProof.UNSAFE


def _worst_case(feed: Feed, axis: PadAxis, mask: str | None) -> Feed:
    """Return the start of the feed, with no padding of its own.

    A little padding changes a mean by no more than rounding does, a long text's maximum beats any filler, and a model
    that looks for the padding finds the caller's first.
    """
    short = axis.cut(feed, min(max(axis.smallest, _FEW), axis.size_in(feed)))
    if mask and axis.index != BATCH:
        short[mask] = np.ones_like(short[mask])
    return short


class _Experiment:
    """Runs an input as it is, padded, with other filler, and with other values throughout."""

    def __init__(self, run: Run, axis: PadAxis, size: int, mask: str | None) -> None:
        self._run = run
        self._axis = axis
        self._size = size
        self._varied_inputs = [name for name in axis.inputs if name != mask]

    def on(self, feed: Feed) -> OutputAxes | NoProof:
        plain = self._run(feed)
        padded_feed = self._axis.padded(feed, self._size)
        padded = self._run(padded_feed)
        output_axes = self._grown_axes(plain, padded, self._axis.size_in(feed))
        if output_axes is None:
            return NoProof.UNSAFE
        if not all(np.isfinite(array).all() for array in plain.values()):
            return NoProof.DEGENERATE

        result = {name: corner(padded[name], array.shape) for name, array in plain.items()}
        if _changed(padded, plain, OTHER_SHAPE_TOLERANCE):
            return NoProof.UNSAFE
        all_other, other_filler = self._variants(feed, padded_feed)
        fillers = [other_filler, *self._extreme_fillers(feed, padded_feed)]
        if any(_changed(self._run(each), result, SAME_SHAPE_TOLERANCE) for each in fillers):
            return NoProof.UNSAFE

        # The same change to the real values must show in every output, or else the filler's could not have.
        has_same_filler = all(np.array_equal(other_filler[name], padded_feed[name]) for name in feed)
        if has_same_filler or not _responds(self._run(all_other), result, plain):
            return NoProof.DEGENERATE
        return output_axes

    def _grown_axes(self, plain: Feed, padded: Feed, real_size: int) -> OutputAxes | None:
        """Return the outputs' axes that grew, or None unless each output is one result for each row or token."""
        grown = {}
        for name, array in plain.items():
            sizes = list(zip(array.shape, padded[name].shape, strict=True))
            grown[name] = tuple(index for index, (before, after) in enumerate(sizes) if before != after)
            if any(sizes[index] != (real_size, self._size) for index in grown[name]):
                return None
            if self._axis.index == BATCH and len(grown[name]) != 1:
                return None
        return grown

    def _variants(self, feed: Feed, padded: Feed) -> tuple[Feed, Feed]:
        """Return the padded feed with other values everywhere, and with those only in the filler."""
        all_other, other_filler = dict(padded), dict(padded)
        repeating = np.arange(self._size) % self._axis.size_in(feed)
        for name in self._varied_inputs:
            all_other[name] = _other_values(feed[name].take(repeating, self._axis.index))
            other_filler[name] = all_other[name].copy()
            corner(other_filler[name], feed[name].shape)[...] = feed[name]
        return all_other, other_filler

    def _extreme_fillers(self, feed: Feed, padded: Feed) -> Iterator[Feed]:
        """Yield the padded feed with huge floats in its added rows, since rows may interact only past some limit."""
        floats = [name for name in self._varied_inputs if feed[name].dtype.kind == "f"]
        if self._axis.index != BATCH or not floats:
            return
        for value in (_EXTREME, -_EXTREME):
            extreme = {name: padded[name].copy() for name in floats}
            for array in extreme.values():
                array[self._axis.size_in(feed) :] = value
            yield padded | extreme


def _has_equal_rows(feed: Feed, axis: PadAxis) -> bool:
    return axis.size_in(feed) > 1 and all((feed[name] == feed[name][:1]).all() for name in axis.inputs)


def _other_values(array: Array) -> Array:
    """Return other values of the same type. Integers may index a table, so they only get smaller."""
    if array.dtype.kind == "b":
        return ~array
    other: Array = array // 2 if array.dtype.kind in "iu" else 0.5 - array
    return other.astype(array.dtype)


def _responds(on_other_values: Feed, result: Feed, plain: Feed) -> bool:
    """Return whether other values move every output, and by far more than the padding did.

    An output's own size is no measure of that, since an offset may make up most of it.
    """
    return len(_changed(on_other_values, result, SAME_SHAPE_TOLERANCE)) == len(result) and all(
        _distance(plain[name], array) <= _SHARE_OF_RESPONSE * _distance(on_other_values[name], array)
        for name, array in result.items()
    )


def _distance(actual: Array, expected: Array) -> float:
    """Return the L2 distance of an output's real part from the expected one."""
    return float(np.linalg.norm(corner(actual, expected.shape).astype(np.float64) - expected))


def _changed(actual: Feed, expected: Feed, tolerance: float) -> list[str]:
    """Return the outputs whose real part is further from the expected one than this relative L2 error."""
    changed = []
    for name, array in expected.items():
        # Written so that NaN counts as a change.
        if not _distance(actual[name], array) <= tolerance * np.linalg.norm(array.astype(np.float64)):
            changed.append(name)
    return changed
