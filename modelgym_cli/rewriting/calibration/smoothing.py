"""Moves an activation's outliers into the weights that read it (SmoothQuant, Xiao et al., 2023).

A few channels of a transformer's activations are far larger than the rest, and one scale for the
tensor leaves the rest almost no levels. Dividing each channel by a factor and multiplying the
weight's row by it keeps the product and evens the channels out.
"""

from collections.abc import Sequence

import numpy as np

from modelgym_cli.graph.analysis.weight_layers import WeightLayer
from modelgym_cli.graph.precision.qdq import SMOOTHING_STEP, smoothing_factors
from modelgym_cli.rewriting.calibration.observe import ChannelStatistics
from modelgym_cli.tensors.feeds import Array

# How much of the difficulty moves to the weights. Nearer 1, unseen data clips in every channel.
_STRENGTHS = (0.4, 0.55, 0.7)
# Smoothing adds a node, so it must take away at least this much of the noise.
_WORTHWHILE = 0.7
# 2 ** 8 either way, which keeps the factors and the weights well inside fp16.
_MOST_STEPS = 32
# Evening out puts many channels near the peak, where before one was.
_HEADROOM = 1.1


def choose_smoothing(
    products: Sequence[WeightLayer], statistics: ChannelStatistics, plain_amax: float
) -> tuple[list[int], float] | None:
    """Each channel's factor as a power of SMOOTHING_STEP, and the smoothed range. None if it would not pay."""
    if not statistics.peaks.any():
        return None
    weights = np.abs(np.concatenate([product.matrix() for product in products], axis=1))
    row_energy = np.einsum("ij,ij->i", weights, weights).astype(np.float64)
    row_peaks = _floored(weights.max(axis=1))
    peaks = _floored(statistics.peaks)

    def noise(factors: Array, amax: float) -> float:
        """The expected squared error of the products' outputs."""
        rounding = np.minimum((amax / 127 * factors) ** 2 / 12, statistics.mean_squares) @ row_energy
        weight_steps = (weights * factors[:, None]).max(axis=0).astype(np.float64) / 127
        return float(rounding + (weight_steps**2).sum() / 12 * (statistics.mean_squares / factors**2).sum())

    best, least = None, _WORTHWHILE * noise(np.ones_like(peaks), plain_amax)
    for strength in _STRENGTHS:
        steps = np.log(peaks**strength / row_peaks ** (1 - strength)) / np.log(SMOOTHING_STEP)
        exponents = np.rint(steps - np.median(steps)).clip(-_MOST_STEPS, _MOST_STEPS).astype(int)
        factors = smoothing_factors(exponents)
        amax = float((statistics.peaks / factors).max()) * _HEADROOM
        if (found := noise(factors, amax)) < least:
            best, least = (exponents.tolist(), amax), found
    return best


def _floored(peaks: Array) -> Array:
    """A channel that the samples left quiet may not stay so."""
    floored: Array = np.maximum(peaks, max(float(np.median(peaks)) / 4, float(peaks.max()) * 1e-4, 1e-12))
    return floored
