"""Adds padding to batches of texts, removes it, and keeps it out of measurements.

A mask here has the shape [rows, tokens], and is nonzero at real tokens. Padding is on the right.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.batching import batch_range
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature, TensorSpec

# Each new shape costs a kernel compilation and a CUDA graph, so lengths are rounded up to multiples of this.
LENGTH_STEP = 16


def real_lengths(mask: Array) -> Array:
    """Return each row's length, up to its last real token."""
    trailing_padding = (mask[:, ::-1] != 0).argmax(axis=1)
    lengths: Array = mask.shape[1] - trailing_padding
    return lengths


def pad_or_cut(array: Array, axes: Sequence[int], length: int) -> Array:
    """Bring each of `axes` to `length`, by cutting its end off or by appending zeros."""
    shape = tuple(length if axis in axes else size for axis, size in enumerate(array.shape))
    cut = array[tuple(slice(size) for size in shape)]
    return _pad_to(cut, shape)


def concatenate_padded(arrays: Sequence[Array], at_least: Shape = ()) -> Array:
    """Join batches along their rows, padding every other axis with zeros to the largest size among them.

    `at_least` gives the smallest size of each axis after the first.
    """
    row_shapes = [array.shape[1:] for array in arrays]
    if at_least:
        row_shapes.append(at_least)
    widest = [max(sizes) for sizes in zip(*row_shapes, strict=True)]
    return np.concatenate([_pad_to(array, (len(array), *widest)) for array in arrays])


def _pad_to(array: Array, shape: Shape) -> Array:
    if array.shape == shape:
        return array
    return np.pad(array, [(0, wanted - size) for wanted, size in zip(shape, array.shape, strict=True)])


def fill_padding(array: Array, mask: Array, filler: Array) -> Array:
    """Take the values at padded positions from `filler`. The array's first two axes must be the mask's."""
    is_real = (mask != 0).reshape(mask.shape + (1,) * (array.ndim - 2))
    return np.where(is_real, array, filler)


def without_padding(output: Array, mask: Array) -> Array:
    """Set the padded positions of a per-token output to zero. Any other output is returned as it is."""
    if output.shape[:2] != mask.shape:
        return output
    return fill_padding(output, mask, np.zeros((), output.dtype))


def real_positions(tensor: Array, feed: Feed, signature: Signature) -> Array:
    """Return only the real tokens' values of an inner tensor, if its shape shows which those are."""
    if signature.padding_mask is None:
        return tensor
    mask = feed[signature.padding_mask.name] != 0
    if mask.all():
        return tensor
    rows, length = mask.shape
    real: Array = tensor
    if tensor.ndim > 2 and tensor.shape[:2] == (rows, length):
        real = tensor[mask]
    elif tensor.ndim == 2 and len(tensor) == rows * length:
        real = tensor[mask.ravel()]
    elif tensor.ndim > 2 and tensor.shape[:2] == (length, rows):
        real = tensor[mask.T]
    elif tensor.ndim > 2 and (tensor.shape[0], tensor.shape[2]) == (rows, length):
        real = np.moveaxis(tensor, 2, 1)[mask]
    return real


def single_samples(feeds: Iterable[Feed], signature: Signature) -> Iterator[Feed]:
    """Yield one sample at a time, cut to its real tokens, as far as the model's shapes allow.

    This also keeps memory the same whatever batch size the data comes in. A row that is all padding is dropped.
    """
    batch = batch_range(signature.inputs)
    if batch is None or batch.max > 1:
        yield from feeds
        return
    mask = signature.padding_mask
    for feed in feeds:
        rows = len(next(iter(feed.values())))
        for row in range(rows):
            sample = {name: array[row : row + 1] for name, array in feed.items()}
            if mask is None:
                yield sample
            elif sample[mask.name].any():
                yield _cut_to_real_tokens(sample, signature, mask)


def _cut_to_real_tokens(sample: Feed, signature: Signature, mask: TensorSpec) -> Feed:
    sequence_axis = mask.dynamic_axes().get(1, "")
    token_axes = {}
    for spec in signature.inputs:
        for index, axis in spec.dynamic_axes().items():
            if axis == sequence_axis:
                token_axes[spec.name] = index
    # An axis with no name may have to match the mask's all the same.
    has_unnamed_axis = any(None in spec.axes[1:] for spec in signature.inputs)
    if has_unnamed_axis or len(token_axes) < 2:
        return sample
    real_length = int(real_lengths(sample[mask.name])[0])
    length = max(real_length, signature.limit_of(sequence_axis).at_least(real_length))
    cut = dict(sample)
    for name, index in token_axes.items():
        cut[name] = pad_or_cut(sample[name], [index], min(length, sample[name].shape[index]))
    return cut
