"""Runs a batch of texts of mixed length in parts, each padded only as far as it must be."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from modelgym_cli.errors import InputError, listing
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.padding import pad_or_cut, real_lengths
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.runtime.ragged_shapes import PartShape, PartShapes

# With the same shape the same kernels run, and masked tokens must add exactly nothing.
SAME_SHAPE_TOLERANCE = 1e-3
# At another shape, rounding differs.
OTHER_SHAPE_TOLERANCE = 5e-2
_USE_RUN = "Use run(), with the padding that the model was trained on."


def find_mask(inputs: Sequence[TensorSpec], name: str | None) -> TensorSpec:
    """Return the padding mask: the two-axis input of this name, or else the only one with 'mask' in its name."""
    candidates = [spec for spec in inputs if len(spec.axes) == 2]
    if name:
        found = [spec for spec in candidates if spec.name == name]
    else:
        found = [spec for spec in candidates if "mask" in spec.name.lower()]
    if len(found) != 1:
        raise InputError(
            "A ragged run needs the one input that marks real tokens with 1 and padding with 0.",
            f"Name it with mask=. Inputs with two axes: {listing(spec.name for spec in candidates)}.",
        )
    return found[0]


class RaggedRunner:
    """Sorts a batch by length, passes it to `run` in parts that fit `profiles`, and joins the results."""

    def __init__(self, run: Callable[[Feed], Feed], profiles: Sequence[Profile], mask: str, multiple: int = 1) -> None:
        self._run = run
        self._mask = mask
        self._shapes = PartShapes((profile[mask] for profile in profiles), multiple)
        if len(self._shapes.lengths) < 2:
            raise InputError("The engine takes texts of one length, so a ragged run has nothing to save.", "Use run().")
        self._per_token_inputs = _per_token_inputs(profiles[0], mask)
        self._token_axes: dict[str, list[int]] | None = None

    def run(self, feed: Feed) -> Feed:
        """Return the outputs for the whole batch in its own order, with zeros under the padding."""
        self._check_shapes(feed)
        if self._token_axes is None:
            self._token_axes = self._probe(feed)
        mask = feed[self._mask]
        results: Feed = {}
        for rows, part in self.parts(feed):
            for name, array in self._run(part).items():
                full_length = pad_or_cut(array[: len(rows)], self._token_axes[name], mask.shape[1])
                if name not in results:
                    results[name] = np.empty((len(mask), *full_length.shape[1:]), full_length.dtype)
                results[name][rows] = full_length
        for name, axes in self._token_axes.items():
            if axes == [1]:
                results[name][mask == 0] = 0
        return results

    def parts(self, feed: Feed) -> Iterator[tuple[Array, Feed]]:
        """Yield each part's row numbers in the batch and its inputs, the longest texts first."""
        lengths = real_lengths(feed[self._mask])
        remaining = np.argsort(-lengths, kind="stable")
        while len(remaining):
            shape = self._shapes.cheapest(len(remaining), int(lengths[remaining[0]]))
            rows, remaining = remaining[: shape.rows], remaining[shape.rows :]
            # A part with too few rows is filled up by repeating them.
            yield rows, self._select(feed, np.resize(rows, shape.rows), shape.length)

    def _select(self, feed: Feed, rows: Array, length: int) -> Feed:
        """Return these rows of the feed, padded or cut to `length` tokens."""
        part = {name: array[rows] for name, array in feed.items()}
        for name in self._per_token_inputs & part.keys():
            part[name] = pad_or_cut(part[name], [1], length)
        return part

    def _check_shapes(self, feed: Feed) -> None:
        mask = feed[self._mask]
        for name, array in feed.items():
            shared_axes = 2 if name in self._per_token_inputs else 1
            if not mask.size or array.shape[:shared_axes] != mask.shape[:shared_axes]:
                raise InputError(
                    "A ragged run needs rows, and as many rows and tokens in every input.", "Check their shapes."
                )

    def _probe(self, feed: Feed) -> dict[str, list[int]]:
        """Check that padding does not change the outputs, and return each output's axes that count tokens.

        One text is run three times: with a little padding, with other values under that padding, and with more padding.
        """
        short, long = self._shapes.shortest_and_longest()
        lengths = real_lengths(feed[self._mask])
        # Leave room for at least one token of padding.
        tokens = max(1, min(int(lengths.max()), short.length - 1))
        text = self._select(feed, np.full(short.rows, lengths.argmax()), tokens)
        all_rows = np.arange(short.rows)
        padded = self._select(text, all_rows, short.length)

        baseline = self._run(padded)
        other_values = self._run(self._repeat_text_under_padding(padded, tokens))
        more_padding = self._run(self._select(text, all_rows, long.length))

        token_axes = {name: _find_token_axes(name, baseline[name], more_padding[name], short) for name in baseline}
        for name, axes in token_axes.items():
            expected = pad_or_cut(baseline[name], axes, tokens)
            _check_unchanged(name, pad_or_cut(other_values[name], axes, tokens), expected, SAME_SHAPE_TOLERANCE)
            _check_unchanged(name, pad_or_cut(more_padding[name], axes, tokens), expected, OTHER_SHAPE_TOLERANCE)
        return token_axes

    def _repeat_text_under_padding(self, feed: Feed, tokens: int) -> Feed:
        """Fill the padded positions with the first `tokens` over again, in every input but the mask."""
        positions = np.arange(feed[self._mask].shape[1]) % tokens
        refilled = dict(feed)
        for name in self._per_token_inputs - {self._mask}:
            refilled[name] = feed[name][:, positions]
        return refilled


def _per_token_inputs(profile: Profile, mask: str) -> set[str]:
    """Return the inputs that hold a value for each token: those whose second axis has the mask's range."""
    ranges = {name: (bounds.min[1:2], bounds.max[1:2]) for name, bounds in profile.items()}
    return {name for name in ranges if ranges[name] == ranges[mask]}


def _find_token_axes(name: str, short: Array, long: Array, short_shape: PartShape) -> list[int]:
    """Return the axes on which an output grew when its input was padded further."""
    axes = [axis for axis in range(short.ndim) if short.shape[axis] != long.shape[axis]]
    starts_with_rows = short.shape[:1] == (short_shape.rows,)
    axes_count_tokens = all(axis != 0 and short.shape[axis] == short_shape.length for axis in axes)
    if not (starts_with_rows and axes_count_tokens):
        raise InputError(f"The output '{name}' is not one result for each row or token.", _USE_RUN)
    return axes


def _check_unchanged(name: str, actual: Array, expected: Array, tolerance: float) -> None:
    expected = expected.astype(np.float64)
    error = np.linalg.norm(actual.astype(np.float64) - expected)
    # Written so that NaN fails.
    if not error <= tolerance * np.linalg.norm(expected):
        raise InputError(f"Padding changes this model's '{name}'.", _USE_RUN)
