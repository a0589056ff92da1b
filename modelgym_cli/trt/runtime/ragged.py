"""Runs a batch of texts of mixed length in parts, each padded only as far as it must be."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from modelgym_cli.errors import InputError, listing
from modelgym_cli.settings.shapes import ShapeProfile
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec

# What a run costs before its first token, in tokens: about this for BERT-base on an H100.
_OVERHEAD = 1000
_EXACT_SHAPE_COST = 0.75
# Each new shape costs a compilation and a CUDA graph, so lengths are rounded up to few.
_LENGTH_STEP = 16
# With the same shape the same kernels run, and masked tokens must add exactly nothing. At another, rounding differs.
_SAME_SHAPE_LIMIT, _OTHER_SHAPE_LIMIT = 1e-3, 5e-2


def find_mask(inputs: Sequence[TensorSpec], name: str | None) -> TensorSpec:
    flat = [spec for spec in inputs if len(spec.axes) == 2]
    found = [spec for spec in flat if (spec.name == name if name else "mask" in spec.name.lower())]
    if len(found) != 1:
        raise InputError(
            "A ragged run needs the one input that marks real tokens with 1 and padding with 0.",
            f"Name it with mask=. Inputs with two axes: {listing(spec.name for spec in flat)}.",
        )
    return found[0]


def real_lengths(mask: Array) -> Array:
    """Up to each row's last real token."""
    lengths: Array = mask.shape[1] - (mask[:, ::-1] != 0).argmax(1)
    return lengths


def _ladder(low: int, high: int, step: Callable[[int], int]) -> Iterator[int]:
    size = step(0)
    while size < high:
        if size >= low:
            yield size
        size = step(size)
    yield high


class RaggedRunner:
    def __init__(self, run: Callable[[Feed], Feed], profiles: Sequence[Profile], mask: str) -> None:
        self._run, self._mask = run, mask
        self._costs: dict[tuple[int, int], float] = {}
        for bounds in (profile[mask] for profile in profiles):
            for shape in self._shapes(bounds):
                cost = (_OVERHEAD + shape[0] * shape[1]) * (_EXACT_SHAPE_COST if bounds.min == bounds.max else 1)
                self._costs[shape] = min(cost, self._costs.get(shape, cost))
        if len({length for _, length in self._costs}) < 2:
            raise InputError("The engine takes texts of one length, so a ragged run has nothing to save.", "Use run().")
        # The inputs whose second axis has the mask's range hold a value for each token.
        spans = {name: (bounds.min[1:2], bounds.max[1:2]) for name, bounds in profiles[0].items()}
        self._per_token = {name for name, span in spans.items() if span == spans[mask]}
        self.nearest = functools.lru_cache(4096)(self._nearest)
        self._token_axes: dict[str, list[int]] | None = None

    @staticmethod
    def _shapes(bounds: ShapeProfile) -> list[tuple[int, int]]:
        rows = _ladder(bounds.min[0], bounds.max[0], lambda size: max(1, 2 * size))
        lengths = list(_ladder(bounds.min[1], bounds.max[1], lambda size: size + _LENGTH_STEP * (1 + size // 128)))
        lengths = sorted({max(bounds.min[1], bounds.max[1] // 2), *lengths}) if len(lengths) == 1 else lengths
        return [(count, length) for count in rows for length in lengths]

    def _nearest(self, rows: int, length: int) -> tuple[int, int]:
        """The shape that costs least for each of these rows that it can take."""
        fitting = [(cost / min(shape[0], rows), shape) for shape, cost in self._costs.items() if shape[1] >= length]
        if not fitting:
            raise InputError(
                f"A row has {length} tokens, and the engine takes {max(shape[1] for shape in self._costs)}.",
                "Cut the text, or build with a larger --seq-len.",
            )
        return min(fitting)[1]

    def parts(self, feed: Feed) -> Iterator[tuple[Array, Feed]]:
        """Longest first: each part's rows in the batch, and its inputs."""
        lengths = real_lengths(feed[self._mask])
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            count, length = self.nearest(len(order), int(lengths[order[0]]))
            rows, order = order[:count], order[count:]
            yield rows, self._fitted(feed, np.resize(rows, count), length)

    def _fitted(self, feed: Feed, rows: Array, length: int) -> Feed:
        return {
            name: _resized(array[rows], [1], length) if name in self._per_token else array[rows]
            for name, array in feed.items()
        }

    def run(self, feed: Feed) -> Feed:
        mask = feed[self._mask]
        if not mask.size or any(
            array.shape[: 1 + (name in self._per_token)] != mask.shape[: 1 + (name in self._per_token)]
            for name, array in feed.items()
        ):
            raise InputError(
                "A ragged run needs rows, and as many rows and tokens in every input.", "Check their shapes."
            )
        token_axes = self.prove(feed)
        results: Feed = {}
        for rows, part in self.parts(feed):
            for name, array in self._run(part).items():
                whole = _resized(array[: len(rows)], token_axes[name], mask.shape[1])
                if name not in results:
                    results[name] = np.empty((len(mask), *whole.shape[1:]), whole.dtype)
                results[name][rows] = whole
        for name in (name for name, axes in token_axes.items() if axes == [1]):
            results[name][mask == 0] = 0
        return results

    def prove(self, feed: Feed) -> dict[str, list[int]]:
        """Once, show that padding changes nothing. Returns each output's axes that count tokens."""
        if self._token_axes is None:
            lengths = real_lengths(feed[self._mask])
            (count, short), long = (
                min(self._costs),
                max(length for rows, length in self._costs if rows == min(self._costs)[0]),
            )
            real = max(1, min(int(lengths.max()), short - 1))
            text = self._fitted(feed, np.full(count, lengths.argmax()), real)
            tight, loose = (self._fitted(text, np.arange(count), length) for length in (short, long))
            refilled = {
                name: array[:, np.arange(short) % real] if name in self._per_token - {self._mask} else array
                for name, array in tight.items()
            }
            first, second, third = map(self._run, (tight, refilled, loose))
            axes = {name: _token_axes(name, first[name], third[name], count, short) for name in first}
            for name, along in axes.items():
                expected, *others = (
                    _resized(each[name], along, real).astype(np.float64) for each in (first, second, third)
                )
                for actual, limit in zip(others, (_SAME_SHAPE_LIMIT, _OTHER_SHAPE_LIMIT), strict=True):
                    if not np.linalg.norm(actual - expected) <= limit * np.linalg.norm(expected):
                        raise InputError(f"Padding changes this model's '{name}'.", _USE_RUN)
            self._token_axes = axes
        return self._token_axes


_USE_RUN = "Use run(), with the padding that the model was trained on."


def _token_axes(name: str, short: Array, long: Array, rows: int, length: int) -> list[int]:
    axes = [axis for axis in range(short.ndim) if short.shape[axis] != long.shape[axis]]
    if short.shape[:1] != (rows,) or any(axis == 0 or short.shape[axis] != length for axis in axes):
        raise InputError(f"The output '{name}' is not one result for each row or token.", _USE_RUN)
    return axes


def _resized(array: Array, axes: Sequence[int], length: int) -> Array:
    """Cut, or padded with zeros."""
    array = array[tuple(slice(length if axis in axes else None) for axis in range(array.ndim))]
    margins = [(0, length - size if axis in axes else 0) for axis, size in enumerate(array.shape)]
    return np.pad(array, margins) if any(after for _, after in margins) else array
