"""Turns samples into what a quantized graph needs: ranges, smoothing, and the tensors to leave in float."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.formats.rewrite_report import Measurements
from modelgym_cli.formats.tables.table import INT8_MAX, TENSORRT_CACHE, Table
from modelgym_cli.graph.analysis.magnitudes import Magnitudes
from modelgym_cli.graph.analysis.masked_scores import MaskedScores
from modelgym_cli.graph.analysis.weight_layers import WeightLayer, activations_to_quantize
from modelgym_cli.graph.editing import all_values
from modelgym_cli.graph.precision.qdq import INT8, LARGEST, smoothing_factors
from modelgym_cli.rewriting.calibration.observe import Observations, observe, tensor_shapes
from modelgym_cli.rewriting.calibration.sensitivity import NodeFinder, RoundingTrials, sensitive_tensors
from modelgym_cli.rewriting.calibration.smoothing import choose_smoothing
from modelgym_cli.settings.precision import CalibrationMethod
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature

# Beyond this a tensor holds a mask constant, wherever it leads.
_LARGEST_SIGNAL = 1e30
# Beyond this a tensor that carries no signal is taken for a mask.
_MILDEST_MASK = 5e3


@dataclass(frozen=True, kw_only=True)
class MeasuredTable:
    """A TensorRT calibration cache, and how it came about."""

    table: Table
    sensitive: dict[str, float]
    """The tensors that it leaves in float, each with the output error that rounding it causes."""
    samples: int


def measure_ranges(
    model: ir.Model,
    signature: Signature,
    samples: Iterable[Feed],
    layers: Sequence[WeightLayer],
    method: CalibrationMethod,
    storage: ir.DataType,
    *,
    smooth: bool,
    skip_sensitive: bool = True,
    negligible_nodes: NodeFinder,
) -> tuple[Measurements, Observations]:
    """Run the samples through the model, and return what quantizing needs along with the raw statistics.

    Args:
        model: A normalized fp32 model. It is left as it was.
        signature: The model's signature, which shows where the padding is.
        samples: The calibration data. It is read once.
        layers: The layers whose activations are to be quantized.
        method: How to pick a range from a tensor's histogram.
        storage: INT8 or FP8.
        smooth: Whether outliers may be moved into the weights.
        skip_sensitive: Whether to find the tensors that rounding hurts, to be left in float.
        negligible_nodes: Names the nodes that will cost almost nothing in the final graph. It is called only when
            tensors have to be left in float.
    """
    # FP8's steps follow each value's size, so it gains nothing from smoothing.
    smoothable = _smoothable_tensors(layers) if smooth and storage == INT8 else {}
    seen = observe(model, signature, samples, activations_to_quantize(layers), smoothable)

    amax = {name: histogram.amax(method) for name, histogram in seen.histograms.items()}
    smoothing = {}
    for name, statistics in seen.channels.items():
        if chosen := choose_smoothing(smoothable[name], statistics, amax[name]):
            smoothing[name] = chosen.exponents
            amax[name] = chosen.amax

    sensitive = {}
    with_range = [layer for layer in layers if amax.get(layer.calibration_name)]
    if with_range and skip_sensitive:
        macs = count_macs(model, layers, seen.trial_samples[0])
        trial_scales = _rounding_scales(amax, smoothing, storage)
        trials = RoundingTrials(model, signature, with_range, trial_scales, storage, seen.trial_samples)
        sensitive = sensitive_tensors(trials, with_range, macs, lambda: negligible_nodes(model))
    scales = {name: value / INT8_MAX for name, value in amax.items()}
    return Measurements(seen.extreme_amax(), scales, smoothing, sensitive), seen


def _smoothable_tensors(layers: Sequence[WeightLayer]) -> dict[str, list[WeightLayer]]:
    """Return the tensors that only linear layers read, by name, each with those layers."""
    readers: dict[str, list[WeightLayer]] = {}
    for layer in layers:
        readers.setdefault(layer.calibration_name, []).append(layer)
    return {name: group for name, group in readers.items() if all(layer.is_linear for layer in group)}


def _rounding_scales(
    amax: Mapping[str, float], smoothing: Mapping[str, Sequence[int]], storage: ir.DataType
) -> dict[str, Array]:
    """Return the scale that each tensor will be rounded with. Smoothing amounts to one for each channel."""
    scales = {}
    for name, value in amax.items():
        factors = smoothing_factors(smoothing[name]) if name in smoothing else 1
        scales[name] = np.asarray(value / LARGEST[storage] * factors)
    return scales


def measure_table(
    model: ir.Model,
    signature: Signature,
    samples: Iterable[Feed],
    layers: Sequence[WeightLayer],
    method: CalibrationMethod,
    *,
    skip_sensitive: bool,
    negligible_nodes: NodeFinder,
) -> MeasuredTable:
    """Measure INT8 ranges as `measure_ranges` does, without smoothing, and put them in a TensorRT cache."""
    measured, seen = measure_ranges(
        model,
        signature,
        samples,
        layers,
        method,
        INT8,
        smooth=False,
        skip_sensitive=skip_sensitive,
        negligible_nodes=negligible_nodes,
    )
    if not any(measured.scales.values()):
        raise InputError("Every tensor to quantize is zero on these samples.", "Calibrate on real data.")
    # TensorRT's own calibrator wants a range for every tensor, not only for the layers' inputs.
    masks = _tensors_holding_masks(model, seen.amax)
    scales = {name: amax / INT8_MAX for name, amax in seen.amax.items() if name not in masks}
    scales |= measured.scales
    # A scale of 0 keeps a tensor in float. With no entry at all, a neighbour's would be carried to it.
    scales |= dict.fromkeys(measured.harmful, 0.0)
    calibrator = "EntropyCalibration2" if method == CalibrationMethod.ENTROPY else "MinMaxCalibration"
    table = Table(TENSORRT_CACHE, scales, header=f"TRT-100300-{calibrator}")
    return MeasuredTable(table=table, sensitive=dict(measured.harmful), samples=seen.samples)


def _tensors_holding_masks(model: ir.Model, amax: Mapping[str, float]) -> set[str]:
    """Return the names of the tensors whose amax is that of a mask constant, and so is no range."""
    magnitudes = Magnitudes(model)
    names = {name for name, value in amax.items() if value > _LARGEST_SIGNAL}
    names.update(value.name or "" for value in MaskedScores(model, magnitudes).before_softmax())
    for value in all_values(model):
        name = value.name or ""
        if value not in magnitudes.activations and amax.get(name, 0) > _MILDEST_MASK:
            names.add(name)
    return names


def count_macs(model: ir.Model, layers: Sequence[WeightLayer], feed: Feed | None) -> dict[str, int]:
    """Return each layer's multiply-accumulates for this input, by name. With no input, give its weight's size."""
    shapes: Mapping[str, tuple[int, ...]] = {}
    if feed is not None:
        values = []
        for layer in layers:
            values += [layer.activation, layer.node.outputs[0]]
        shapes = tensor_shapes(model, feed, values)
    return {layer.name: layer.macs(shapes) for layer in layers}
