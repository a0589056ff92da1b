"""Packs padded texts into the rows of a packed model, several to a row, and unpacks its results.

A packed model describes itself by its tensors' names. With L for the static length of a row:

    NAME            [rows, L]       A per-token input of the source. Each text is contiguous. Any token fills the tail.
    MASK.segments   [rows, L]       1, 2, ... for the texts of a row, and 0 for the tail.
    mgym.positions  [rows, L]       0, 1, ... restarting at each text.
    mgym.tokens     [texts, W]      Each text's tokens as indices into the flattened rows, and -1 past its end.
    NAME            [texts, ...]    An output with one result for each text. Without one, there is no mgym.tokens.
    NAME.packed     [rows, L, ...]  An output with one result for each token.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modelgym_cli.errors import InputError
from modelgym_cli.settings.shapes import Shape, ShapeProfile
from modelgym_cli.tensors.feeds import Array, Feed, conform
from modelgym_cli.tensors.placement import Placement, RunSize, place, rounded_up
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.runner import Runner
from modelgym_cli.tensors.signature import TensorSpec

POSITIONS = "mgym.positions"
TOKENS = "mgym.tokens"
SEGMENTS_SUFFIX = ".segments"
PACKED_SUFFIX = ".packed"

_NO_LIMIT = sys.maxsize


def is_packed(inputs: Iterable[TensorSpec]) -> bool:
    """Return whether these are the inputs of a packed graph or plan."""
    return any(spec.name == POSITIONS for spec in inputs)


@dataclass(frozen=True, kw_only=True)
class PackedRun:
    """The inputs of one run of a packed model, and where its results belong."""

    feed: Feed
    size: RunSize
    batch_shape: Shape
    """The texts and padded tokens of the whole batch."""
    texts: Array
    """Each text's number in the batch."""
    sources: Array
    """For each place in the flattened rows, its token's place in the flattened batch."""
    is_real: Array
    """For each place in the flattened rows, whether it holds a token."""


class Packing:
    """Translates between a source model's padded tensors and those of its packed form.

    Attributes:
        inputs: The source's inputs.
        outputs: The source's outputs.
        profiles: The padded shapes that are sure to fit one run. Any number of texts is taken all the same.
        mask: The name of the source's padding mask.
        row_length: The tokens in a row, which is also the most that a text may have.
        ladder: The row counts that have a profile of their own, from the smallest up.
    """

    def __init__(
        self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], profiles: Sequence[Profile] = ()
    ) -> None:
        """Read the layout from the packed model's tensors. With no `profiles`, a run takes any number of rows."""
        self._specs = {spec.name: spec for spec in inputs}
        masks = [name for name in self._specs if name.endswith(SEGMENTS_SUFFIX)]
        if len(masks) != 1:
            raise _malformed(f"it has {len(masks)} inputs whose names end in '{SEGMENTS_SUFFIX}'")
        self.mask = masks[0].removesuffix(SEGMENTS_SUFFIX)
        self.row_length = _static_width(self._specs[POSITIONS])
        self._gathered_width = _static_width(self._specs[TOKENS]) if TOKENS in self._specs else 0
        self._packed_outputs = [spec.name for spec in outputs]

        self.inputs = tuple(
            _padded(spec, SEGMENTS_SUFFIX) for name, spec in self._specs.items() if name not in (POSITIONS, TOKENS)
        )
        self.outputs = tuple(
            _padded(spec, PACKED_SUFFIX) if spec.name.endswith(PACKED_SUFFIX) else _per_text(spec) for spec in outputs
        )
        self.profiles = tuple(self._padded_profile(profile) for profile in profiles[:1])

        self._most = _largest_run(profiles[0]) if profiles else None
        exact = [profile for profile in profiles if profile[POSITIONS].min == profile[POSITIONS].max]
        self._steps = sorted(map(_largest_run, exact), key=lambda step: step.rows)
        self.ladder = tuple(dict.fromkeys(step.rows for step in self._steps))

    def runs(self, feed: Feed) -> Iterator[PackedRun]:
        """Yield the runs that a feed needs, packing each only when it is asked for. The feed conforms to `inputs`."""
        lengths = self._lengths(feed[self.mask])
        flat = {name: array.reshape(-1, *array.shape[2:]) for name, array in feed.items() if name != self.mask}
        most = self._most or RunSize(rows=_NO_LIMIT, texts=_NO_LIMIT)
        for placement in place(lengths, self.row_length, most, self.ladder):
            yield self._pack(flat, feed[self.mask].shape, placement)

    def unpack(self, run: PackedRun, outputs: Feed, results: Feed) -> None:
        """Write a run's outputs into the whole batch's `results`, which start empty. Padding gets 0."""
        for packed_name in self._packed_outputs:
            array = outputs[packed_name]
            name = packed_name.removesuffix(PACKED_SUFFIX)
            if name == packed_name:
                if name not in results:
                    results[name] = np.empty((run.batch_shape[0], *array.shape[1:]), array.dtype)
                results[name][run.texts] = array[: len(run.texts)]
            else:
                if name not in results:
                    results[name] = np.zeros((*run.batch_shape, *array.shape[2:]), array.dtype)
                flat_shape = (-1, *array.shape[2:])
                results[name].reshape(flat_shape)[run.sources[run.is_real]] = array.reshape(flat_shape)[run.is_real]

    def rerun_non_finite(self, feed: Feed, results: Feed, run: Callable[[Feed], Feed]) -> None:
        """Run alone each text whose result is not finite, since a NaN spreads to the other texts of its row."""
        texts = len(feed[self.mask])
        spoiled = [array for array in results.values() if array.dtype.kind == "f" and not np.isfinite(array).all()]
        if texts == 1 or not spoiled:
            return
        is_finite = np.all([np.isfinite(array).reshape(texts, -1).all(axis=1) for array in spoiled], axis=0)
        for text in np.flatnonzero(~is_finite):
            alone = run({name: array[text : text + 1] for name, array in feed.items()})
            for name, array in alone.items():
                results[name][text] = array[0]

    def _lengths(self, mask: Array) -> Array:
        """Return each text's tokens, or refuse the first row that cannot be packed."""
        if not mask.size:
            raise InputError(f"The input '{self.mask}' has shape {list(mask.shape)}.", "Give at least one text.")
        # With a column of padding added, every row's length is the place of its first token that is not 1.
        is_real = np.zeros((len(mask), mask.shape[1] + 1), bool)
        np.equal(mask, 1, out=is_real[:, :-1])
        lengths: Array = is_real.argmin(axis=1)
        if np.count_nonzero(mask) != lengths.sum():
            row = (np.count_nonzero(mask, axis=1) != lengths).argmax()
            raise InputError(
                f"Row {row} of '{self.mask}' is not ones followed by zeros.",
                "A packed engine takes texts that are padded on the right. Pad them so, or build without --pack.",
            )
        if not lengths.all():
            raise InputError(
                f"Row {lengths.argmin()} of '{self.mask}' has no tokens.", "Leave that row out, or give it one token."
            )
        if mask.shape[1] > self.row_length and lengths.max() > self.row_length:
            row = (lengths > self.row_length).argmax()
            raise InputError(
                f"Row {row} has {lengths[row]} tokens, and the packed engine takes at most {self.row_length}.",
                f"Truncate the texts to {self.row_length} tokens, or build with --seq-len {lengths.max()}.",
            )
        return lengths

    def _pack(self, flat: Feed, batch_shape: Shape, placement: Placement) -> PackedRun:
        """Gather one run's tokens from the flattened batch.

        A small run's time goes to the number of NumPy calls, so each packed tensor is made by one `repeat` or `take`.
        """
        size = RunSize(rows=placement.rows, texts=len(placement.segments) - placement.segments.count(0))
        if self._most:
            size = rounded_up(size, self._steps, self._most)
        # The rows that only fill the run are one more tail.
        filler = (size.rows - placement.rows) * self.row_length
        texts, lengths, segments = np.array(
            [[*placement.texts, 0], [*placement.lengths, filler], [*placement.segments, 0]]
        )
        starts = lengths.cumsum() - lengths
        is_text = segments > 0

        is_real = is_text.repeat(lengths)
        positions = np.arange(size.rows * self.row_length)
        positions -= starts.repeat(lengths)
        positions *= is_real
        sources = (texts * batch_shape[1]).repeat(lengths)
        sources += positions
        packed = {self.mask + SEGMENTS_SUFFIX: segments.repeat(lengths), POSITIONS: positions}
        packed |= {name: array.take(sources, axis=0) for name, array in flat.items()}

        feed = {}
        for name, array in packed.items():
            rows = array.reshape(size.rows, self.row_length, *array.shape[1:])
            feed[name] = rows.astype(self._specs[name].dtype, copy=False)
        text_pieces = is_text.nonzero()[0]
        if self._gathered_width:
            # Clipping makes the texts that only fill the run repeat the last real one.
            pieces = text_pieces.take(np.arange(size.texts), mode="clip")
            feed[TOKENS] = self._token_indices(starts[pieces], lengths[pieces])
        return PackedRun(
            feed=feed, size=size, batch_shape=batch_shape, texts=texts[text_pieces], sources=sources, is_real=is_real
        )

    def _token_indices(self, starts: Array, lengths: Array) -> Array:
        """Return `mgym.tokens` for texts with these starts and lengths."""
        dtype = self._specs[TOKENS].dtype
        indices: Array = starts.astype(dtype)[:, None]
        if self._gathered_width != 1:
            columns = np.arange(self._gathered_width, dtype=dtype)
            indices = indices + columns
            np.putmask(indices, columns >= lengths.astype(dtype)[:, None], -1)
        return indices

    def _padded_profile(self, profile: Profile) -> Profile:
        """Return the padded shapes that hold as many full-length texts as the profile has rows."""
        padded = {}
        for spec in self.inputs:
            bounds = profile[spec.name + SEGMENTS_SUFFIX if spec.name == self.mask else spec.name]
            padded[spec.name] = ShapeProfile(spec.name, min=(1, 1, *bounds.min[2:]), opt=bounds.opt, max=bounds.max)
        return padded


class PackedRunner:
    """A `Runner` with the source's padded tensors, around one with the packed tensors."""

    def __init__(self, inner: Runner, profiles: Sequence[Profile] | None = None) -> None:
        """Wrap `inner`. Its runs fit `profiles`, which are of the packed tensors and are by default its own."""
        self._inner = inner
        self.packing = Packing(inner.inputs, inner.outputs, inner.profiles if profiles is None else profiles)
        self.inputs = self.packing.inputs
        self.outputs = self.packing.outputs
        self.profiles = self.packing.profiles

    def run(self, inputs: Mapping[str, Any], *, poison_outputs: bool = False) -> Feed:
        """Run any number of texts, and return their results in the same order."""
        feed = conform(inputs, self.inputs, round_floats=True)
        results = self._run(feed, poison_outputs)
        # A second run would hide the NaN of an output that was left unwritten.
        if not poison_outputs:
            self.packing.rerun_non_finite(feed, results, self._run)
        return results

    def _run(self, feed: Feed, poison: bool = False) -> Feed:
        results: Feed = {}
        for run in self.packing.runs(feed):
            self.packing.unpack(run, self._inner.run(run.feed, poison_outputs=poison), results)
        return results


def packing_of(runner: object) -> Packing | None:
    """Return the layout of a packed engine or a `PackedRunner`, and None for any other runner."""
    packing = getattr(runner, "packing", None)
    return packing if isinstance(packing, Packing) else None


def _padded(spec: TensorSpec, suffix: str) -> TensorSpec:
    shape = None if spec.shape is None else ("batch", "sequence", *spec.shape[2:])
    return replace(spec, name=spec.name.removesuffix(suffix), shape=shape)


def _per_text(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=None if spec.shape is None else ("batch", *spec.shape[1:]))


def _largest_run(profile: Profile) -> RunSize:
    return RunSize(rows=profile[POSITIONS].max[0], texts=profile[TOKENS].max[0] if TOKENS in profile else _NO_LIMIT)


def _static_width(spec: TensorSpec) -> int:
    if len(spec.axes) != 2 or not isinstance(spec.axes[1], int):
        raise _malformed(f"'{spec.name}' is {spec.shape_text()}, with no fixed second axis")
    return spec.axes[1]


def _malformed(reason: str) -> InputError:
    return InputError(
        f"The input '{POSITIONS}' marks the model as packed, but {reason}.",
        "Build it again from the padded ONNX file: mgym build MODEL.onnx --pack",
    )
