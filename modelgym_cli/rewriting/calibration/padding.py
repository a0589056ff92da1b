"""Keeps padding out of measurements."""

from collections.abc import Iterable, Iterator

import numpy as np

from modelgym_cli.data.batching import batch_range
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import AxisLimit, Signature


def single_samples(feeds: Iterable[Feed], signature: Signature) -> Iterator[Feed]:
    """One sample a run, cut to its real tokens, as far as the model's shapes allow.

    This also keeps memory the same whatever batch size the data comes in.
    """
    batch = batch_range(signature.inputs, AxisRange(1, 1, 1))
    for feed in feeds:
        if batch is None or batch.max > 1:
            yield feed
            continue
        for row in range(len(next(iter(feed.values())))):
            sample = {name: array[row : row + 1] for name, array in feed.items()}
            mask = signature.padding_mask
            if mask is None:
                yield sample
            elif sample[mask.name].any():
                yield _trimmed(sample, signature, mask.name, mask.dynamic_axes().get(1))


def _trimmed(sample: Feed, signature: Signature, mask: str, axis: str | None) -> Feed:
    sharing = {
        spec.name: index for spec in signature.inputs for index, each in spec.dynamic_axes().items() if each == axis
    }
    # Where another input's axis has no name, it may have to match the mask's all the same.
    if not sharing or any(None in spec.axes[1:] for spec in signature.inputs) or len(sharing) < 2:
        return sample
    end = max(int(np.flatnonzero(sample[mask][0])[-1]) + 1, signature.axis_limits.get(axis or "", AxisLimit()).min)
    return {
        name: array[(slice(None),) * sharing[name] + (slice(end),)] if name in sharing else array
        for name, array in sample.items()
    }


def real_positions(tensor: Array, feed: Feed, signature: Signature) -> Array:
    """The tensor without its padded positions, where its shape shows which those are."""
    if signature.padding_mask is None or (mask := feed[signature.padding_mask.name] != 0).all():
        return tensor
    rows, length = mask.shape
    kept: Array = tensor
    if tensor.ndim > 2 and tensor.shape[:2] == mask.shape:
        kept = tensor[mask]
    elif tensor.ndim == 2 and len(tensor) == mask.size:
        kept = tensor[mask.ravel()]
    elif tensor.ndim > 2 and tensor.shape[:2] == (length, rows):
        kept = tensor[mask.T]
    elif tensor.ndim > 2 and (len(tensor), tensor.shape[2]) == mask.shape:
        kept = np.moveaxis(tensor, 2, 1)[mask]
    return kept
