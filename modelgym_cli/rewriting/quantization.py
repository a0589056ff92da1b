"""Decides what each weight layer gets in an INT8 or FP8 build, and reports why the others stay in float."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.errors import InputError, listing
from modelgym_cli.formats.rewrite_report import FloatLayer, Measurements, QuantizationReport, SdkCapabilities
from modelgym_cli.formats.tables.table import INT8_MAX
from modelgym_cli.graph.analysis.weight_layers import (
    ResidualInput,
    WeightLayer,
    activations_to_quantize,
    find_weight_layers,
    fold_weight_transposes,
    residual_inputs,
    scale_for,
)
from modelgym_cli.graph.precision.batchnorm import fold_batch_norms
from modelgym_cli.graph.precision.qdq import INT8, LARGEST, Placement, Quantizer
from modelgym_cli.graph.repair.normalize import remove_unused
from modelgym_cli.settings.precision import CalibrationMethod
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.signature import Signature

if TYPE_CHECKING:
    from modelgym_cli.rewriting.calibration.ranges import MeasuredTable

# A table that lacks ranges for more than this share of the MACs is probably from another export of the model.
_MOST_UNCOVERED = 0.4
# Smaller scales have under five bits left in fp16, and a larger range cannot be held in it.
_SMALLEST_SCALE = 2.0**-20
_LARGEST_AMAX = 65504


class SkipReason(StrEnum):
    """Why a weight layer computes in float. Each value is the text that reports show."""

    KEPT_IN_FP32 = "kept in fp32"
    WEIGHTS_ONLY = "--weights-only"
    NO_INT8_CONV = "this SDK has no working INT8 convolution"
    NO_FP8_CONV = "this SDK has no working FP8 convolution"
    FP8_CONV_SHAPE = "FP8 convolutions need one group and channels in multiples of 16"
    GROUPED_CONV_TRANSPOSE = "Q/DQ cannot give each output channel of a grouped ConvTranspose its own scale"
    SENSITIVE = "rounding its input was measured to hurt the outputs"
    NO_RANGE = "the table has no entry for its input"
    UNUSABLE_RANGE = "the table gives its input a scale of 0, or one beyond fp16"


_UNSUPPORTED_BY_SDK = (SkipReason.NO_INT8_CONV, SkipReason.NO_FP8_CONV)


@dataclass(frozen=True)
class QuantizationScheme:
    """The kind of quantization asked for, and what the target SDK can do of it."""

    storage: ir.DataType
    """INT8 or FP8."""
    capabilities: SdkCapabilities
    weights_only: bool = False

    @property
    def label(self) -> str:
        """The type's name as `--precision` spells it."""
        return "int8" if self.storage == INT8 else "fp8"

    def skip_reason(self, layer: WeightLayer) -> SkipReason | None:
        """Return why this layer's activation cannot be in 8 bits whatever its range, or None if it can."""
        if layer.is_grouped_conv_transpose:
            return SkipReason.GROUPED_CONV_TRANSPOSE
        if self.weights_only:
            return SkipReason.WEIGHTS_ONLY
        if not layer.is_convolution:
            return None
        if self.storage == INT8:
            return None if self.capabilities.int8_conv else SkipReason.NO_INT8_CONV
        if not self.capabilities.fp8_conv:
            return SkipReason.NO_FP8_CONV
        return None if _suits_fp8(layer) else SkipReason.FP8_CONV_SHAPE

    def usable_amax(self, scale: float | None) -> float | None:
        """Return a table's scale as an amax, or None if Q/DQ in fp16 cannot hold it."""
        amax = (scale or 0) * INT8_MAX
        fits = amax / LARGEST[self.storage] >= _SMALLEST_SCALE and amax <= _LARGEST_AMAX
        return amax if fits else None


def _suits_fp8(convolution: WeightLayer) -> bool:
    node = convolution.node
    if node.op_type != "Conv" or node.attributes.get_int("group", 1) != 1:
        return False
    return all(channels % 16 == 0 for channels in convolution.weight.shape.numpy()[:2])


def quantizable_layers(model: ir.Model) -> list[WeightLayer]:
    """Return the weight layers, after folding away what would hide a weight or part a Conv from its residual Add."""
    fold_batch_norms(model)
    fold_weight_transposes(model)
    remove_unused(model)
    return find_weight_layers(model)


def calibrate_table(
    model: ir.Model,
    signature: Signature,
    samples: Iterable[Feed],
    layers: Sequence[WeightLayer],
    method: CalibrationMethod,
    *,
    skip_sensitive: bool = True,
) -> "MeasuredTable":
    """Measure a TensorRT calibration cache, weighing each layer as it will run after the speed rewrites."""
    # `inspect` uses this module to check a table, and should not wait for ONNX Runtime or the speed passes.
    from modelgym_cli.graph.speed.pipeline import nodes_on_one_token
    from modelgym_cli.rewriting.calibration.ranges import measure_table

    return measure_table(
        model, signature, samples, layers, method, skip_sensitive=skip_sensitive, negligible_nodes=nodes_on_one_token
    )


def needed_scales(layers: Sequence[WeightLayer], table: Mapping[str, float]) -> dict[str, float | None]:
    """Return the table's scale for each tensor that would be quantized, or None where it has none."""
    return {value.name or "": scale_for(value, table) for value in activations_to_quantize(layers)}


def table_scales(layers: Sequence[WeightLayer], table: Mapping[str, float], path: object) -> dict[str, float]:
    """Return the scales that the table at `path` has for these layers. Having none is an error."""
    needed = needed_scales(layers, table)
    found = {}
    for name, scale in needed.items():
        if scale is not None:
            # The manifest is strict JSON, and 0 marks an unusable scale as well as infinity does.
            found[name] = scale if math.isfinite(scale) else 0.0
    if not found:
        raise InputError(
            f"The table {path} has none of the {len(needed)} tensors to quantize. "
            f"It has {listing(list(table)[:3])}; the model needs {listing(list(needed)[:3])}.",
            "Names change from one export to the next. Use the ONNX file that the table was made for, "
            "or make a new table: mgym calibrate MODEL.onnx --data SAMPLES -o TABLE",
        )
    return found


@dataclass(frozen=True, kw_only=True)
class _Decision:
    """What one weight layer gets."""

    layer: WeightLayer
    placement: Placement | None = None
    """None if even its weight stays in float."""
    skip_reason: SkipReason | None = None
    """None if it computes in 8 bits."""
    detail: str = ""

    def as_float_layer(self) -> FloatLayer:
        reason = f"{self.skip_reason}: {self.detail}" if self.detail else str(self.skip_reason)
        return FloatLayer(self.layer.name, self.layer.node.op_type, self.placement is not None, reason)


class QuantizationPlan:
    """Joins a model's weight layers to their measured ranges.

    Make it on the fp32 graph, whose tensor names the ranges refer to. Apply it once the float types are set.
    """

    def __init__(self, layers: Sequence[WeightLayer], scheme: QuantizationScheme, measured: Measurements) -> None:
        self._scheme = scheme
        self._measured = measured
        self._input_names = {layer: layer.calibration_name for layer in layers}
        self._residual_names = {residual: residual.value.name or "" for residual in residual_inputs(layers)}

    def apply(
        self, model: ir.Model, kept: Mapping[str, str], macs: Mapping[str, int]
    ) -> tuple[QuantizationReport, list[str]]:
        """Insert the Q/DQ nodes, and return the report and any warnings.

        `kept` gives the reason for each node left in fp32, and `macs` the cost of each layer, both by node name.
        """
        decisions = [self._decide(layer, kept) for layer in self._input_names]
        report = self._report(decisions, macs)
        placements = [each.placement for each in decisions if each.placement is not None]
        if not placements:
            raise _nothing_to_quantize(report)
        quantized = [each.layer for each in decisions if each.skip_reason is None]
        Quantizer(model, self._scheme.storage).apply(placements, self._residual_amax(quantized, kept))
        return report, _warnings(decisions, macs, report)

    def _decide(self, layer: WeightLayer, kept: Mapping[str, str]) -> _Decision:
        if layer.name in kept:
            return _Decision(layer=layer, skip_reason=SkipReason.KEPT_IN_FP32, detail=kept[layer.name])
        if reason := self._scheme.skip_reason(layer):
            return _Decision(layer=layer, placement=self._weights_only_placement(layer), skip_reason=reason)
        name = self._input_names[layer]
        if name in self._measured.harmful:
            return _Decision(layer=layer, skip_reason=SkipReason.SENSITIVE)
        if name not in self._measured.scales:
            return _Decision(layer=layer, skip_reason=SkipReason.NO_RANGE)
        amax = self._scheme.usable_amax(self._measured.scales[name])
        if amax is None:
            return _Decision(layer=layer, skip_reason=SkipReason.UNUSABLE_RANGE)
        return _Decision(layer=layer, placement=self._full_placement(layer, amax))

    def _weights_only_placement(self, layer: WeightLayer) -> Placement | None:
        is_int8 = self._scheme.storage == INT8
        # A weights-only convolution is known to be right only in INT8.
        if layer.is_grouped_conv_transpose or (layer.is_convolution and not is_int8):
            return None
        return Placement(layer=layer, amax=None, per_channel=is_int8)

    def _full_placement(self, layer: WeightLayer, amax: float) -> Placement:
        if self._scheme.storage != INT8:
            return Placement(layer=layer, amax=amax, per_channel=False)
        smoothing = self._measured.smoothing.get(self._input_names[layer])
        if layer.is_convolution or self._scheme.capabilities.per_channel_matmul:
            return Placement(layer=layer, amax=amax, per_channel=True, smoothing=smoothing)
        # This SDK gets per-channel scales wrong in a MatMul's DQ, so they go after it, or are given up.
        can_move = layer.is_linear and layer.node.attributes.get_float("beta", 1.0) == 1
        return Placement(layer=layer, amax=amax, per_channel=can_move, scale_after=can_move, smoothing=smoothing)

    def _residual_amax(self, quantized: Sequence[WeightLayer], kept: Mapping[str, str]) -> dict[ResidualInput, float]:
        """Return the range of each skip input that can be quantized along with these layers."""
        measured = self._measured
        found = {}
        for residual in residual_inputs(quantized):
            name = self._residual_names.get(residual)
            if name is None or residual.add.name in kept:
                continue
            # A smoothed tensor's range is that of its smoothed values, which the Add does not read.
            if name in measured.harmful or name in measured.smoothing:
                continue
            if amax := self._scheme.usable_amax(measured.scales.get(name)):
                found[residual] = amax
        return found

    def _report(self, decisions: Sequence[_Decision], macs: Mapping[str, int]) -> QuantizationReport:
        quantized = [each for each in decisions if each.skip_reason is None]
        skipped = [each for each in decisions if each.skip_reason is not None]
        return QuantizationReport(
            type=self._scheme.label,
            products=len(decisions),
            quantized=len(quantized),
            share=_share(quantized, macs),
            weights_only_share=_share([each for each in skipped if each.placement], macs),
            smoothed=sum(each.placement.smoothing is not None for each in quantized if each.placement),
            left=tuple(each.as_float_layer() for each in skipped),
        )


def _share(decisions: Sequence[_Decision], macs: Mapping[str, int]) -> float:
    """Return these layers' share of all MACs."""
    return sum(macs[each.layer.name] for each in decisions) / max(sum(macs.values()), 1)


def _nothing_to_quantize(report: QuantizationReport) -> InputError:
    counts = Counter(layer.reason for layer in report.left)
    reasons = listing(f"{count}: {reason}" for reason, count in counts.items())
    return InputError(
        f"Nothing in the model can be {report.type}. Its MatMul and Conv layers stay in float ({reasons}).",
        "Build it with --precision fp16, or fix that cause.",
    )


def _warnings(decisions: Sequence[_Decision], macs: Mapping[str, int], report: QuantizationReport) -> list[str]:
    warnings = []
    unsupported = [each for each in decisions if each.skip_reason in _UNSUPPORTED_BY_SDK]
    if unsupported:
        outcome = "store 8-bit weights but compute in fp16" if unsupported[0].placement else "stay in fp16"
        warnings.append(f"{len(unsupported)} convolutions {outcome}, since {unsupported[0].skip_reason}.")
    uncovered = _share([each for each in decisions if each.skip_reason is SkipReason.NO_RANGE], macs)
    if uncovered > _MOST_UNCOVERED:
        warnings.append(
            f"THIN COVERAGE: the table has no range for {uncovered:.0%} of the MACs, and only {report.share:.0%} "
            "run in 8 bits. It may be from another export. See: mgym inspect TABLE --model MODEL.onnx"
        )
    return warnings
