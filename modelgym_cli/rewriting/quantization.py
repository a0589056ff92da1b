"""Decides what each weight product gets in an INT8 or FP8 build, and accounts for the rest."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.errors import InputError, listing
from modelgym_cli.formats.rewrite_report import FloatLayer, Measurements, QuantizationReport, SdkCapabilities
from modelgym_cli.formats.tables.table import INT8_MAX
from modelgym_cli.graph.analysis.weight_layers import (
    WeightLayer,
    find_weight_layers,
    fold_weight_transposes,
    residual_inputs,
    scale_for,
)
from modelgym_cli.graph.editing import inputs_of
from modelgym_cli.graph.precision.batchnorm import fold_batch_norms
from modelgym_cli.graph.precision.qdq import INT8, LARGEST, Placement, Quantizer
from modelgym_cli.graph.repair.normalize import remove_unused

NO_RANGE = "the table has no entry for its input"
_NO_USABLE_RANGE = "the table gives its input a scale of 0, or one beyond fp16"
# Below this share of the work a table is probably from another export of the model.
_THIN_COVERAGE = 0.6
# Smaller scales have under five bits left in fp16, and a larger range cannot be held in it.
_SMALLEST_SCALE, _LARGEST_RANGE = 2.0**-20, 65504


@dataclass(frozen=True)
class QuantizationScheme:
    storage: ir.DataType
    forms: SdkCapabilities
    weights_only: bool = False

    @property
    def label(self) -> str:
        return "int8" if self.storage == INT8 else "fp8"

    def skip_reason(self, product: WeightLayer) -> str | None:
        """Why this product's activation cannot be in 8 bits, whatever its range."""
        if self.weights_only:
            return "--weights-only"
        if not product.is_convolution:
            return None
        if not (self.forms.int8_conv if self.storage == INT8 else self.forms.fp8_conv):
            return f"this SDK has no working {self.label.upper()} convolution"
        if self.storage != INT8 and not _suits_fp8(product):
            return "FP8 convolutions need one group and channels in multiples of 16"
        return None

    def usable(self, scale: float | None) -> float | None:
        """A scale as a range, if Q/DQ in fp16 can hold it."""
        amax = (scale or 0) * INT8_MAX
        return amax if amax / LARGEST[self.storage] >= _SMALLEST_SCALE and amax <= _LARGEST_RANGE else None


def _suits_fp8(product: WeightLayer) -> bool:
    is_plain = product.node.op_type == "Conv" and product.node.attributes.get_int("group", 1) == 1
    return is_plain and not any(size % 16 for size in product.weight.shape.numpy()[:2])


def quantizable_layers(model: ir.Model) -> list[WeightLayer]:
    """Folds away what would hide a weight or stand between a convolution and its residual Add."""
    fold_batch_norms(model)
    fold_weight_transposes(model)
    remove_unused(model)
    return find_weight_layers(model)


def needed_scales(products: Sequence[WeightLayer], table: Mapping[str, float]) -> dict[str, float | None]:
    """The table's scale for each tensor that would be quantized. None where it has none."""
    values = [product.activation for product in products]
    values += [inputs_of(node)[slot] for node, slot in residual_inputs(products)]
    return {value.name or "": scale_for(value, table) for value in values}


def table_scales(products: Sequence[WeightLayer], table: Mapping[str, float], path: object) -> dict[str, float]:
    needed = needed_scales(products, table)
    # The manifest is strict JSON, and 0 marks an unusable scale as well as infinity does.
    found = {name: scale if math.isfinite(scale) else 0.0 for name, scale in needed.items() if scale is not None}
    if not found:
        raise InputError(
            f"The table {path} has none of the {len(needed)} tensors to quantize. "
            f"It has {listing(list(table)[:3])}; the model needs {listing(list(needed)[:3])}.",
            "Names change from one export to the next. Use the ONNX file that the table was made for, "
            "or make a new table: mgym calibrate MODEL.onnx --data SAMPLES -o TABLE",
        )
    return found


class QuantizationPlan:
    """Made on the fp32 graph, whose tensor names the ranges refer to, and applied once its types are set."""

    def __init__(self, products: Sequence[WeightLayer], scheme: QuantizationScheme, measured: Measurements) -> None:
        self._products, self._scheme, self._measured = products, scheme, measured
        self._tensors = {product: product.tensor for product in products}
        self._skip_names = {(node, slot): inputs_of(node)[slot].name or "" for node, slot in residual_inputs(products)}

    def apply(
        self, model: ir.Model, kept: Mapping[str, str], work: Mapping[str, int]
    ) -> tuple[QuantizationReport, list[str]]:
        """`kept` gives the reason for each node left in fp32. Returns the report, and warnings."""
        scheme, placements, left = self._scheme, [], []
        for product in self._products:
            amax, reason = self._activation_range(product, kept)
            # Only the INT8 form of a weights-only convolution is known to be right.
            stores = product.name not in kept and (scheme.storage == INT8 or not product.is_convolution)
            weights_only = stores and scheme.skip_reason(product) is not None
            if amax is not None or weights_only:
                placements.append(self._placement(product, amax))
            if reason:
                left.append(FloatLayer(product.name, product.node.op_type, weights_only, reason))
        if not placements:
            reasons = listing(f"{count}: {reason}" for reason, count in Counter(each.reason for each in left).items())
            raise InputError(
                f"Nothing in the model can be {scheme.label}. Its weight products stay in float ({reasons}).",
                "Build it with --precision fp16, or mend that cause.",
            )
        full = [placement.product for placement in placements if placement.amax is not None]
        skips = {
            place: amax
            for place in residual_inputs(full)
            if place[0].name not in kept and place in self._skip_names
            if (amax := self._skip_range(self._skip_names[place])) is not None
        }
        Quantizer(model, scheme.storage).apply(placements, skips)

        def share(names: Sequence[str]) -> float:
            return sum(work[name] for name in names) / max(sum(work.values()), 1)

        report = QuantizationReport(
            type=scheme.label,
            products=len(self._products),
            quantized=len(full),
            share=share([product.name for product in full]),
            weights_only_share=share([each.name for each in left if each.weights_quantized]),
            smoothed=sum(placement.smoothing is not None for placement in placements),
            left=tuple(left),
        )
        return report, self._warnings(left, share([each.name for each in left if each.reason == NO_RANGE]), report)

    def _activation_range(self, product: WeightLayer, kept: Mapping[str, str]) -> tuple[float | None, str | None]:
        tensor, measured = self._tensors[product], self._measured
        if product.name in kept:
            return None, f"kept in fp32: {kept[product.name]}"
        if obstacle := self._scheme.skip_reason(product):
            return None, obstacle
        if tensor in measured.harmful:
            return None, "rounding its input was measured to hurt the outputs"
        if tensor not in measured.scales:
            return None, NO_RANGE
        amax = self._scheme.usable(measured.scales[tensor])
        return amax, None if amax else _NO_USABLE_RANGE

    def _skip_range(self, tensor: str) -> float | None:
        measured = self._measured
        if tensor in measured.harmful or tensor in measured.smoothing:
            return None
        return self._scheme.usable(measured.scales.get(tensor))

    def _placement(self, product: WeightLayer, amax: float | None) -> Placement:
        smoothing = None if amax is None else self._measured.smoothing.get(self._tensors[product])
        if self._scheme.storage != INT8:
            return Placement(product, amax, per_channel=False)
        if amax is None or product.is_convolution or self._scheme.forms.per_channel_matmul:
            return Placement(product, amax, per_channel=True, smoothing=smoothing)
        movable = product.is_linear and product.node.attributes.get_float("beta", 1.0) == 1
        return Placement(product, amax, per_channel=movable, scale_after=movable, smoothing=smoothing)

    def _warnings(self, left: Sequence[FloatLayer], uncovered: float, report: QuantizationReport) -> list[str]:
        warnings = []
        if lacking := [each for each in left if each.reason.startswith("this SDK")]:
            outcome = "store 8-bit weights but compute in fp16" if lacking[0].weights_quantized else "stay in fp16"
            warnings.append(f"{len(lacking)} convolutions {outcome}, since {lacking[0].reason}.")
        if uncovered > 1 - _THIN_COVERAGE:
            warnings.append(
                f"THIN COVERAGE: the table has no range for {uncovered:.0%} of the work, and only {report.share:.0%} "
                "runs in 8 bits. It may be from another export. See: mgym inspect TABLE --model MODEL.onnx"
            )
        return warnings
