"""Measures the error of a Sigmoid's probabilities, whose scale is known and for which a value near zero means "no"."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from modelgym_cli.tensors.feeds import Array

# A probability under this means "no". Its error counts against an even chance, and not against its own size.
NEAR_ZERO = 0.05
_EVEN_CHANCE = 0.5
# Values far out of range would overflow in a norm, and are as wrong at this size.
_FAR_OUT = 1e6
_SMALLEST_MASK_SIDE = 32


@dataclass(frozen=True, kw_only=True)
class ProbabilityError:
    """How far one sample's probabilities are off."""

    relative: float
    largest: float
    """The largest difference in a value that had no reason to move."""


def probability_error(expected: Array, actual: Array) -> ProbabilityError:
    """Compare the probabilities that matter relative to their size, and those near zero absolutely."""
    want = expected.astype(np.float32).clip(-_FAR_OUT, _FAR_OUT)
    got = actual.astype(np.float32).clip(-_FAR_OUT, _FAR_OUT)
    error = np.abs(got - want)
    matters = np.maximum(want, np.abs(got)) >= NEAR_ZERO
    near_zero = error[~matters]
    haze = float(np.sqrt(np.mean(near_zero**2))) / _EVEN_CHANCE if near_zero.size else 0.0
    if _is_mask(want):
        # A pixel on a region's edge flips at the least error. The L1 norm gives the share of the mask that changed,
        # where the L2 norm would give that share's square root.
        relative = float(error[matters].sum() / want[matters].sum())
        largest = float(error[~_edges(want)].max(initial=0))
    else:
        relative = float(np.linalg.norm(error[matters])) / max(float(np.linalg.norm(want[matters])), _EVEN_CHANCE)
        largest = float(error.max())
    return ProbabilityError(relative=max(relative, haze), largest=largest)


def _is_mask(probabilities: Array) -> bool:
    """Return whether a sample is [channels, height, width] with solid regions, and not a few peaks or a texture."""
    if probabilities.ndim < 3 or min(probabilities.shape[-2:]) < _SMALLEST_MASK_SIDE:
        return False
    marked = probabilities[probabilities >= NEAR_ZERO]
    is_mostly_sure = marked.size > 0 and np.median(marked) > _EVEN_CHANCE
    return bool(is_mostly_sure and _edges(probabilities).mean() < 0.25)


def _edges(probabilities: Array) -> Array:
    """Mark each pixel unless it and its eight neighbours are all near 0, or all near 1."""
    margins = [(0, 0)] * (probabilities.ndim - 2) + [(1, 1), (1, 1)]
    columns = sliding_window_view(np.pad(probabilities, margins, "edge"), 3, axis=-2)
    neighbours = sliding_window_view(columns, 3, axis=-2)
    is_edge: Array = (neighbours.max(axis=(-2, -1)) >= NEAR_ZERO) & (neighbours.min(axis=(-2, -1)) <= 1 - NEAR_ZERO)
    return is_edge
