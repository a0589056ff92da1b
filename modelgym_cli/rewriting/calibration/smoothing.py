"""Moves an activation's outliers into the weights that read it (SmoothQuant, Xiao et al., 2023).

A few channels of a transformer's activations are far larger than the rest, and one scale for the
tensor leaves the rest almost no levels. Dividing each channel by a factor and multiplying the
weight's row by it keeps the result and evens the channels out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modelgym_cli.formats.tables.table import INT8_MAX
from modelgym_cli.graph.analysis.weight_layers import WeightLayer
from modelgym_cli.graph.precision.qdq import SMOOTHING_STEP, smoothing_factors
from modelgym_cli.rewriting.calibration.observe import ChannelStatistics
from modelgym_cli.tensors.feeds import Array

# How much of the difficulty moves to the weights. Nearer 1, unseen data clips in every channel.
_STRENGTHS = (0.4, 0.55, 0.7)
# Smoothing adds a node, so it must bring the error under this share of what it was.
_WORTHWHILE = 0.7
# 2 ** 8 either way, which keeps the factors and the weights well inside fp16.
_LARGEST_EXPONENT = 32
# Evening out puts many channels near the amax, where before one was.
_HEADROOM = 1.1


@dataclass(frozen=True, kw_only=True)
class Smoothing:
    """How one activation is smoothed."""

    exponents: list[int]
    """Each channel's factor, as a power of `SMOOTHING_STEP`."""
    amax: float
    """The activation's range once it is divided by the factors."""


def choose_smoothing(
    layers: Sequence[WeightLayer], statistics: ChannelStatistics, plain_amax: float
) -> Smoothing | None:
    """Return the best smoothing for an activation that these layers read, or None if none would pay."""
    if not statistics.amax.any():
        return None
    weights = np.abs(np.concatenate([layer.matrix() for layer in layers], axis=1))
    row_energy = np.einsum("ij,ij->i", weights, weights).astype(np.float64)
    row_amax = _floored(weights.max(axis=1))
    channel_amax = _floored(statistics.amax)

    def expected_error(factors: Array, amax: float) -> float:
        """Estimate the squared error of the layers' outputs. Rounding to steps of `s` has a variance of `s**2 / 12`."""
        activation_steps = amax / INT8_MAX * factors
        # A channel that rounds to zero loses no more than itself.
        from_activations = np.minimum(activation_steps**2 / 12, statistics.mean_squares) @ row_energy
        weight_steps = (weights * factors[:, None]).max(axis=0).astype(np.float64) / INT8_MAX
        from_weights = (weight_steps**2).sum() / 12 * (statistics.mean_squares / factors**2).sum()
        return float(from_activations + from_weights)

    best = None
    error_to_beat = _WORTHWHILE * expected_error(np.ones_like(channel_amax), plain_amax)
    for strength in _STRENGTHS:
        exponents = _nearest_exponents(channel_amax**strength / row_amax ** (1 - strength))
        factors = smoothing_factors(exponents)
        amax = float((statistics.amax / factors).max()) * _HEADROOM
        error = expected_error(factors, amax)
        if error < error_to_beat:
            best = Smoothing(exponents=exponents.tolist(), amax=amax)
            error_to_beat = error
    return best


def _nearest_exponents(factors: Array) -> Array:
    """Express factors as whole powers of `SMOOTHING_STEP`, scaled so that the median factor is 1."""
    exact = np.log(factors).astype(np.float64) / np.log(SMOOTHING_STEP)
    exponents: Array = np.rint(exact - np.median(exact)).clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).astype(int)
    return exponents


def _floored(amax: Array) -> Array:
    """Raise the smallest values, since a channel that the samples left quiet may not stay so."""
    floor = max(float(np.median(amax)) / 4, float(amax.max()) * 1e-4, 1e-12)
    floored: Array = np.maximum(amax, floor)
    return floored
