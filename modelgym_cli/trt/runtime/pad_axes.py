"""The axes along which an engine's inputs can be padded, and the padding itself."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec

BATCH = 0
SEQUENCE = 1


@dataclass(frozen=True, kw_only=True)
class PadAxis:
    """The batch or the sequence, in every input that has it."""

    index: int
    """Its place in those inputs' shapes: `BATCH` or `SEQUENCE`."""
    inputs: tuple[str, ...]
    smallest: int
    """The least size that the general profile takes."""

    def size_in(self, feed: Feed) -> int:
        """Return its size in this feed."""
        return int(feed[self.inputs[0]].shape[self.index])

    def resized(self, name: str, shape: Shape, size: int) -> Shape:
        """Return an input's shape with this axis at `size`, if the input has it."""
        return (*shape[: self.index], size, *shape[self.index + 1 :]) if name in self.inputs else shape

    def padded(self, feed: Feed, size: int) -> Feed:
        """Return a copy of the feed that is padded to `size`."""
        padded = {name: np.empty(self.resized(name, array.shape, size), array.dtype) for name, array in feed.items()}
        pad_into(padded, feed)
        return padded

    def cut(self, feed: Feed, size: int) -> Feed:
        """Return the feed's first `size` rows or tokens."""
        return {name: corner(array, self.resized(name, array.shape, size)) for name, array in feed.items()}


def find_pad_axes(inputs: Sequence[TensorSpec], general: Profile, mask: str | None) -> list[PadAxis]:
    """Return the batch if it is dynamic, and the sequence if it is and there is a mask to hide the padding."""
    axes = []
    if batched := tuple(spec.name for spec in inputs if BATCH in spec.dynamic_axes()):
        axes.append(PadAxis(index=BATCH, inputs=batched, smallest=max(general[name].min[BATCH] for name in batched)))
    if mask is not None:
        ranges = {name: (bounds.min[1:2], bounds.max[1:2]) for name, bounds in general.items()}
        per_token = tuple(name for name in ranges if ranges[name] == ranges[mask])
        # A mask that is alone in its range also covers a decoder's cache.
        if len(per_token) > 1 and ranges[mask][0] != ranges[mask][1]:
            axes.append(PadAxis(index=SEQUENCE, inputs=per_token, smallest=general[mask].min[SEQUENCE]))
    return axes


def corner(array: Array, shape: Shape) -> Array:
    """Return a view of the start of every axis, of this shape."""
    # Indexing a scalar would give a copy.
    return array[tuple(slice(size) for size in shape)] if shape else array


def pad_into(padded: Feed, feed: Feed) -> None:
    """Write each array into a larger one. Added tokens are 0, and added rows repeat the last, which is a valid one."""
    for name, array in feed.items():
        target = padded[name]
        corner(target, array.shape)[...] = array
        if target.shape[1:] != array.shape[1:]:
            target[: len(array), array.shape[SEQUENCE] :] = 0
        if target.shape[:1] != array.shape[:1]:
            target[len(array) :] = target[len(array) - 1]
