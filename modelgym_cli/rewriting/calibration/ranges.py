"""From samples to what a quantized graph needs: ranges, smoothing, and the tensors to leave in float."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.formats.rewrite_report import Measurements
from modelgym_cli.formats.tables.table import INT8_MAX, TENSORRT_CACHE, Table
from modelgym_cli.graph.analysis.magnitudes import Magnitudes
from modelgym_cli.graph.analysis.weight_layers import WeightLayer, residual_inputs
from modelgym_cli.graph.editing import all_values, inputs_of
from modelgym_cli.graph.precision.masks import find_masks
from modelgym_cli.graph.precision.qdq import INT8, LARGEST, smoothing_factors
from modelgym_cli.rewriting.calibration.observe import Observations, observe, tensor_shapes
from modelgym_cli.rewriting.calibration.sensitivity import sensitive_tensors
from modelgym_cli.rewriting.calibration.smoothing import choose_smoothing
from modelgym_cli.settings.precision import CalibrationMethod
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.signature import Signature

# Beyond this a tensor holds a mask constant, wherever it leads.
_LARGEST_SIGNAL = 1e30
_MILDEST_MASK = 5e3


def measure_ranges(
    model: ir.Model,
    signature: Signature,
    samples: Iterable[Feed],
    products: Sequence[WeightLayer],
    method: CalibrationMethod,
    storage: ir.DataType,
    *,
    smooth: bool,
    skip_sensitive: bool = True,
) -> tuple[Measurements, Observations]:
    """`products` are those whose activations are to be quantized."""
    readers: dict[str, list[WeightLayer]] = {}
    for product in products:
        readers.setdefault(product.tensor, []).append(product)
    skips = [inputs_of(node)[slot] for node, slot in residual_inputs(products)]
    # FP8's steps follow each value's size, so it gains nothing from smoothing.
    smoothable = [
        name for name, group in readers.items() if smooth and storage == INT8 and all(p.is_linear for p in group)
    ]
    seen = observe(model, signature, samples, [*(product.activation for product in products), *skips], smoothable)
    ranges = {name: histogram.amax(method) for name, histogram in seen.histograms.items()}
    smoothing = {}
    for name, statistics in seen.channels.items():
        if chosen := choose_smoothing(readers[name], statistics, ranges[name]):
            smoothing[name], ranges[name] = chosen
    harmful = {}
    rounded = [product for product in products if ranges.get(product.tensor)]
    if rounded and skip_sensitive:
        steps = {
            name: np.asarray(amax / LARGEST[storage] * (smoothing_factors(smoothing[name]) if name in smoothing else 1))
            for name, amax in ranges.items()
        }
        work = count_macs(model, products, seen.trial_samples[0])
        harmful = sensitive_tensors(model, signature, rounded, steps, storage, seen.trial_samples, work)
    scales = {name: amax / INT8_MAX for name, amax in ranges.items()}
    return Measurements(seen.extreme_amax(), scales, smoothing, harmful), seen


def measure_table(
    model: ir.Model,
    signature: Signature,
    samples: Iterable[Feed],
    products: Sequence[WeightLayer],
    method: CalibrationMethod,
    skip_sensitive: bool = True,
) -> tuple[Table, dict[str, float], int]:
    """A TensorRT cache, the tensors that it leaves in float with their errors, and the number of samples."""
    measured, seen = measure_ranges(
        model, signature, samples, products, method, INT8, smooth=False, skip_sensitive=skip_sensitive
    )
    # TensorRT's own calibrator wants a range for every tensor, not only for the products' inputs.
    scales = {name: peak / INT8_MAX for name, peak in seen.peaks.items() if peak <= _LARGEST_SIGNAL}
    sizes = Magnitudes(model)
    masked = find_masks(model, sizes, _MILDEST_MASK, {}).masked_scores
    for value in all_values(model):
        if value in masked or (value not in sizes.activations and seen.peaks.get(value.name or "", 0) > _MILDEST_MASK):
            scales.pop(value.name or "", None)
    scales |= measured.scales
    if not any(measured.scales.values()):
        raise InputError("Every tensor to quantize is zero on these samples.", "Calibrate on real data.")
    # A scale of 0 keeps a tensor in float. With no entry at all, a neighbour's would be carried to it.
    scales |= dict.fromkeys(measured.harmful, 0.0)
    calibrator = "EntropyCalibration2" if method == CalibrationMethod.ENTROPY else "MinMaxCalibration"
    table = Table(TENSORRT_CACHE, scales, header=f"TRT-100300-{calibrator}")
    return table, dict(measured.harmful), seen.samples


def count_macs(model: ir.Model, products: Sequence[WeightLayer], feed: Feed | None) -> dict[str, int]:
    """Each product's multiply-adds for this input. With none, its weight's size."""
    values = [value for product in products for value in (product.activation, product.node.outputs[0])]
    shapes = {} if feed is None else tensor_shapes(model, feed, values)
    return {product.name: product.work(shapes) for product in products}
