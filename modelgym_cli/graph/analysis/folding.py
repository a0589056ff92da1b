"""Tells whether a constant can be folded into a layer's own without being lost in 16 bits."""

import numpy as np

from modelgym_cli.tensors.feeds import Array

FP16_LARGEST = 65504.0
FP16_SMALLEST_NORMAL = 2.0**-14
# The reasons that passes give for declining.
LEAVES_FP16_RANGE = "the folded constants would be too large or too small for fp16"
SWAMPS_RESULT = "the offset would drown the model's result in 16 bits"

# Trained networks have some dead channels, whose weights may vanish. A larger share is a real factor.
_DEAD_SHARE = 0.25
# An offset of this many times the signal costs three of bf16's eight bits.
_LARGEST_OFFSET = 8
# A vocabulary has a few unused rows, in which any bias looks large.
_UNUSED_SHARE = 0.02


def leaves_fp16_range(before: Array, after: Array) -> bool:
    """Return whether a fold takes constants that fp16 could hold to values that it cannot.

    Each array has one number for each channel, such as the amax of its weights.
    """
    before, after = np.abs(before), np.abs(after)
    return overflows_fp16(after[after > before]) or vanishes(np.where(after < before, after, 0), FP16_SMALLEST_NORMAL)


def overflows_fp16(values: Array) -> bool:
    """Return whether any value is too large for fp16. That is all that matters of a bias, which may well be tiny."""
    return bool(np.any(np.abs(values) > np.float32(FP16_LARGEST)))


def vanishes(factors: Array, smallest: float) -> bool:
    """Return whether more of these numbers lie between 0 and `smallest` than dead channels would explain."""
    sizes = np.abs(factors)
    return bool(sizes.size and np.mean((sizes > 0) & (sizes < smallest)) >= _DEAD_SHARE)


def channel_amax(weight: Array, axis: int) -> Array:
    """Return the largest magnitude in each channel along `axis`."""
    others = tuple(each for each in range(weight.ndim) if each != axis)
    amax: Array = np.maximum(weight.max(others, initial=0), -weight.min(others, initial=0))
    return amax.astype(np.float64)


def channel_norms(weight: Array, axis: int) -> Array:
    """Return the size of each output channel along `axis`, where the layer's inputs are of size 1."""
    axes = list(range(weight.ndim))
    weight = weight.astype(np.float32, copy=False)
    norms: Array = np.sqrt(np.einsum(weight, axes, weight, axes, [axis]))
    return norms


def swamps(offset: Array, signal: Array) -> bool:
    """Return whether rounding `signal + offset` would lose much of the signal. Each is by channel, or one number."""
    offset, signal = np.abs(offset).ravel(), signal.ravel()
    if not offset.size or not signal.size:
        return False
    if offset.size != signal.size and offset.size != 1:
        signal = np.median(signal, keepdims=True)
    return bool(np.mean(offset > _LARGEST_OFFSET * signal) > _UNUSED_SHARE)
