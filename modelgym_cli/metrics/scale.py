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
# Negative values are fillers if they are at least 2^9 in size, and 2^6 times the largest real value.
_LEAST_FILLER_EXPONENT, _FILLER_GAP = 10, 6
# So is a plateau of either sign: values of about one size, at least this large and this many times any other.
_LEAST_PLATEAU, _PLATEAU_GAP = 64, 16
# No result is this large while all the others are smaller by `_PLATEAU_GAP` squared, even if it stands alone.
_LEAST_LONE_FILLER = 9000
# Scores that are ranked are in about the units of logits. However large their offset, a margin of this size is real.
LOGIT_UNIT = 1.0


def filler_threshold(values: Array) -> float:
    """Return the magnitude from which values are a mask's filler, such as -1e4 or -1e9, and not results."""
    return min(_negative_fillers_from(values), _plateau_from(values))


def _plateau_from(values: Array) -> float:
    if not max(-float(values.min(initial=0)), float(values.max(initial=0))) >= _LEAST_PLATEAU:
        return HUGE
    sizes = np.abs(values.astype(np.promote_types(values.dtype, np.float32), copy=False))
    peak = float(sizes.max(where=sizes < HUGE, initial=0))
    rest = float(sizes.max(where=sizes <= peak / 2, initial=0))
    if peak < max(_LEAST_PLATEAU, _PLATEAU_GAP * rest) or not rest:
        return HUGE
    plateau = values[(sizes > peak / 2) & (sizes < HUGE)].astype(np.float64)
    # A filler that was added keeps the real values' variation. A saturated mask has only tiny values beside it.
    is_repeated = plateau.size > 1 and np.ptp(plateau) <= 4 * rest and rest >= 0.5
    is_far_out = peak >= max(_LEAST_LONE_FILLER, _PLATEAU_GAP**2 * rest) and np.ptp(plateau) <= peak / 100
    return peak / 2 if is_repeated or is_far_out else HUGE


def _negative_fillers_from(values: Array) -> float:
    if not values.min(initial=0) <= -(2.0 ** (_LEAST_FILLER_EXPONENT - 1)):
        return HUGE
    ordinary = values[(values != 0) & (np.abs(values) < HUGE)].astype(np.float64)
    exponents = np.unique(np.frexp(ordinary)[1]).tolist()
    for below, above in itertools.pairwise(exponents):
        threshold = math.ldexp(1, above - 1)
        if above >= _LEAST_FILLER_EXPONENT and above - below >= _FILLER_GAP and ordinary.max() < threshold:
            return threshold
    return HUGE


def spread(scores: Array, most_from_offset: float = math.inf) -> float:
    """Return how far scores lie from their mean at most, which is the scale of the margins between them.

    Scores that are nearly constant get a share of their size, up to `most_from_offset`.
    """
    is_filler = np.abs(scores) >= filler_threshold(scores)
    real = scores[~is_filler & ~np.isnan(scores)]
    if not real.size:
        return 0.0
    low, mean, high = float(real.min()), float(real.mean(dtype=np.float64)), float(real.max())
    return max(high - mean, mean - low, min(max(high, -low) / MOST_OFFSET, most_from_offset))


def logit(probabilities: Array) -> Array:
    """Invert a Sigmoid, as far as fp32 lets one."""
    clipped = probabilities.astype(np.float64).clip(1e-7, 1 - 1e-7)
    logits: Array = np.log(clipped / (1 - clipped))
    return logits
