"""Finds the size of the signal in an array, which neither a mask's filler nor a shared offset is part of."""

import itertools
import math

import numpy as np

from modelgym_cli.tensors.feeds import Array

# Beyond this a value is a filler whatever stands beside it.
HUGE = 1e30
# A shared offset is taken out only so far. Rounding is relative to the whole value, so a signal that is yet smaller
# than its offset cannot be told from a constant.
MOST_OFFSET = 16
# Any other filler is negative, is at least 2^9 in size, and is 2^6 times the largest real value.
_LEAST_FILLER_EXPONENT, _FILLER_GAP = 10, 6


def filler_threshold(values: Array) -> float:
    """Return the magnitude from which values are a mask's filler, such as -1e4 or -1e9, and not results."""
    if not values.min(initial=0) <= -(2.0 ** (_LEAST_FILLER_EXPONENT - 1)):
        return HUGE
    ordinary = values[(values != 0) & (np.abs(values) < HUGE)].astype(np.float64)
    exponents = np.unique(np.frexp(ordinary)[1]).tolist()
    for below, above in itertools.pairwise(exponents):
        threshold = math.ldexp(1, above - 1)
        if above >= _LEAST_FILLER_EXPONENT and above - below >= _FILLER_GAP and ordinary.max() < threshold:
            return threshold
    return HUGE


def spread(scores: Array) -> float:
    """Return how far scores lie from their mean at most, which is the scale of the margins between them."""
    is_filler = np.abs(scores) >= filler_threshold(scores)
    real = scores[~is_filler & ~np.isnan(scores)]
    if not real.size:
        return 0.0
    low, mean, high = float(real.min()), float(real.mean(dtype=np.float64)), float(real.max())
    return max(high - mean, mean - low, max(high, -low) / MOST_OFFSET)


def logit(probabilities: Array) -> Array:
    """Invert a Sigmoid, as far as fp32 lets one."""
    clipped = probabilities.astype(np.float64).clip(1e-7, 1 - 1e-7)
    logits: Array = np.log(clipped / (1 - clipped))
    return logits
