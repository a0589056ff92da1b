"""Fits generated inputs to the ranges that an 8-bit graph was calibrated for.

A model that takes pixels from 0 to 255 has scales to match, and these round unit noise to nothing. A table gives only
magnitudes, so a few likely ranges are tried, and the one under which the graph's tensors come nearest to it is used.
"""

import math
import statistics
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from modelgym_cli.errors import MgymError
from modelgym_cli.formats.rewrite_report import Measurements
from modelgym_cli.formats.tables.table import INT8_MAX
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.calibration.observe import observe
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.signature import Signature, ValueRange

# Generated floats have about unit variance, and so reach about this far.
_USUAL_AMAX = 3
_PIXELS = ValueRange(0, 255)
# Another range must bring the tensors this much nearer to the table, as a mean log ratio, to replace the usual one.
_WORTHWHILE = 0.25


def fit_to_ranges(feed: Feed, ranges: Mapping[str, ValueRange]) -> Feed:
    """Stretch generated inputs to fill these ranges."""
    fitted = dict(feed)
    for name, allowed in ranges.items():
        middle, half_width = (allowed.low + allowed.high) / 2, (allowed.high - allowed.low) / 2
        unit = np.clip(feed[name].astype(np.float32) / _USUAL_AMAX, -1, 1)
        fitted[name] = (middle + half_width * unit).astype(feed[name].dtype)
    return fitted


def calibrated_ranges(source: Source, measurements: Measurements, feed: Feed) -> dict[str, ValueRange]:
    """Return the range to give each float input, or nothing if the generated `feed` suits the calibration as it is."""
    table = _calibrated_amax(measurements)
    signature = source.signature
    inputs = [spec.name for spec in signature.inputs if spec.is_float and spec.name not in signature.value_ranges]
    if not table or not inputs:
        return {}
    model = source.clone().model
    normalize(model)

    as_generated = _log_ratios(model, signature, feed, table)
    if not _WORTHWHILE < _distance(as_generated) < math.inf:
        return {}
    # An input that is not quantized itself is taken to be as far off as the first tensor that is.
    candidates = _likely_ranges(inputs, table, estimate=_USUAL_AMAX / math.exp(as_generated[0]))
    distances = [_distance(_log_ratios(model, signature, fit_to_ranges(feed, each), table)) for each in candidates]
    if min(distances, default=math.inf) >= _distance(as_generated) - _WORTHWHILE:
        return {}
    return candidates[int(np.argmin(distances))]


def _calibrated_amax(measurements: Measurements) -> dict[str, float]:
    scales = measurements.scales
    return {name: scale * INT8_MAX for name, scale in scales.items() if scale and name not in measurements.smoothing}


def _likely_ranges(inputs: list[str], table: Mapping[str, float], estimate: float) -> list[dict[str, ValueRange]]:
    amax = {name: table.get(name, estimate) for name in inputs if name in table or len(inputs) == 1}
    candidates = [
        {name: ValueRange(-size, size) for name, size in amax.items()},
        {name: ValueRange(0, size) for name, size in amax.items()},
        {name: _PIXELS for name in amax if name not in table},
    ]
    return [ranges for ranges in candidates if ranges]


def _log_ratios(model: ir.Model, signature: Signature, feed: Feed, table: Mapping[str, float]) -> list[float]:
    """Return how far each calibrated tensor's amax is from the table's, in the graph's order."""
    try:
        seen = observe(model, signature, [feed]).amax
    except MgymError:
        return [math.inf]
    return [math.log(amax / table[name]) for name, amax in seen.items() if amax and name in table] or [math.inf]


def _distance(ratios: list[float]) -> float:
    return statistics.fmean(map(abs, ratios))
