"""Places Q/DQ nodes as NVIDIA's rules ask: symmetric, activations per tensor, outputs and biases left alone.

before:       MatMul(x, w)
after:        MatMul(DQ(Q(x)), DQ(w_in_8_bits))
smoothed:     MatMul(DQ(Q(x / factors)), DQ((w * factors)_in_8_bits))
scale after:  MatMul(DQ(Q(x)), DQ(w_in_8_bits)) * channel_scales
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.weight_layers import ResidualInput, WeightLayer
from modelgym_cli.graph.editing import Editor, input_at, inputs_of, lazy_tensor, swap_names
from modelgym_cli.tensors.feeds import Array

INT8 = ir.DataType.INT8
FP8 = ir.DataType.FLOAT8E4M3FN
LARGEST = {INT8: 127.0, FP8: 448.0}
# Smoothing factors are whole powers of this, so that a manifest can hold them as small integers.
SMOOTHING_STEP = 2**0.25


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The Q/DQ that one weight layer gets."""

    layer: WeightLayer
    amax: float | None
    """The activation's range. None quantizes the weight alone."""
    per_channel: bool
    """The weight has one scale for each output channel."""
    scale_after: bool = False
    """The per-channel scales multiply the result, and DQ has a single scale."""
    smoothing: Sequence[int] | None = None
    """Each input channel's factor, as a power of `SMOOTHING_STEP`."""


class Quantizer:
    """Inserts Q/DQ nodes. The graph's float types must be settled already, so that no Cast lands after a DQ."""

    def __init__(self, model: ir.Model, storage: ir.DataType) -> None:
        self._editor = Editor(model)
        self._storage = storage
        self._pairs: dict[tuple[object, ...], ir.Value] = {}

    def apply(self, placements: Sequence[Placement], residual_amax: Mapping[ResidualInput, float]) -> None:
        """Quantize these layers, and these skip inputs of residual Adds."""
        placement_at = {placement.layer.node: placement for placement in placements}
        residual_at = {residual.add: residual for residual in residual_amax}
        # In graph order, so that a shared Q/DQ pair comes before all of its readers.
        for node in list(self._editor.model.graph.all_nodes()):
            if placement := placement_at.get(node):
                if placement.amax is not None:
                    self._quantize_input(node, placement.layer.activation_slot, placement.amax, placement.smoothing)
                self._quantize_weight(placement)
            if residual := residual_at.get(node):
                self._quantize_input(node, residual.slot, residual_amax[residual], smoothing=None)

    def _quantize_input(self, node: ir.Node, slot: int, amax: float, smoothing: Sequence[int] | None) -> None:
        value = inputs_of(node)[slot]
        key = (value, amax, tuple(smoothing or ()), node.graph)
        if key not in self._pairs:
            self._pairs[key] = self._insert_pair(node, value, amax, smoothing)
        node.replace_input_with(slot, self._pairs[key])

    def _insert_pair(self, user: ir.Node, value: ir.Value, amax: float, smoothing: Sequence[int] | None) -> ir.Value:
        editor = self._editor
        dtype = value.dtype or ir.DataType.FLOAT
        stem = value.name or ""
        if smoothing is not None:
            factors = editor.constant(f"{stem}.smoothing", (1 / smoothing_factors(smoothing)).astype(dtype.numpy()))
            value = editor.before(user, "Mul", [value, factors], f"{stem}.smoothed", dtype)
        scale = editor.constant(f"{stem}.scale", np.array(amax / LARGEST[self._storage], dtype.numpy()))
        zero = editor.constant(f"{stem}.zero", np.zeros((), self._storage.numpy()))
        stored = editor.before(user, "QuantizeLinear", [value, scale, zero], f"{stem}.quantized", self._storage)
        return editor.before(user, "DequantizeLinear", [stored, scale, zero], f"{stem}.restored", dtype)

    def _quantize_weight(self, placement: Placement) -> None:
        node = placement.layer.node
        dtype = node.outputs[0].dtype or ir.DataType.FLOAT
        axis = placement.layer.output_axis if placement.per_channel else None
        scales = weight_scales(_smoothed_weight(placement), axis, self._storage, dtype)
        if placement.scale_after:
            dq_scale = scales.max()
            channel_scales = rounded_up(scales / dq_scale, dtype)
            # Both factors are stored in the compute type, so the weights are rounded against their product.
            self._store_weight(placement, dq_scale * channel_scales, np.asarray(dq_scale), dtype)
            self._scale_result(node, channel_scales.ravel(), dtype)
        else:
            self._store_weight(placement, scales, scales.reshape(-1 if placement.per_channel else ()), dtype)

    def _store_weight(self, placement: Placement, divisors: Array, dq_scale: Array, dtype: ir.DataType) -> None:
        """Replace the layer's weight by `weight / divisors` in 8 bits, behind a DQ that multiplies by `dq_scale`."""
        editor = self._editor
        storage = self._storage
        layer = placement.layer
        stem = f"{layer.name}.weight"
        stored = lazy_tensor(
            lambda: to_storage(_smoothed_weight(placement) / divisors, storage), storage, layer.weight.shape.numpy()
        )
        inputs = [
            editor.constant(stem, stored),
            editor.constant(f"{stem}.scale", dq_scale.astype(dtype.numpy())),
            editor.constant(f"{stem}.zero", np.zeros(dq_scale.shape, storage.numpy())),
        ]
        attributes = {"axis": layer.output_axis} if dq_scale.ndim else None
        restored = editor.before(layer.node, "DequantizeLinear", inputs, f"{stem}.restored", dtype, attributes)
        layer.node.replace_input_with(layer.weight_slot, restored)

    def _scale_result(self, node: ir.Node, factors: Array, dtype: ir.DataType) -> None:
        """Multiply the node's result by `factors`. The scaled tensor takes over the result's name and readers."""
        editor = self._editor
        result = node.outputs[0]
        readers = result.uses()
        stem = f"{result.name}.unscaled"
        channel_scale = editor.constant(f"{node.name}.channel_scale", factors.astype(dtype.numpy()))
        added = [editor.node("Mul", [result, channel_scale], stem, dtype)]
        bias = input_at(node, 2)
        if bias is not None:
            # Gemm's own bias would be scaled too, so it moves behind.
            node.resize_inputs(2)
            added.append(editor.node("Add", [added[0].outputs[0], bias], stem, dtype))
        node.append(added)

        scaled = added[-1].outputs[0]
        for reader, slot in readers:
            reader.replace_input_with(slot, scaled)
        assert node.graph is not None
        for index, output in enumerate(node.graph.outputs):
            if output is result:
                node.graph.outputs[index] = scaled
        scaled.shape = result.shape
        swap_names(result, scaled)


def _smoothed_weight(placement: Placement) -> Array:
    weight: Array = placement.layer.weight.numpy()
    if placement.smoothing is not None:
        weight = weight * np.expand_dims(smoothing_factors(placement.smoothing), placement.layer.output_axis)
    return weight


def smoothing_factors(exponents: Sequence[int] | Array) -> Array:
    """Return `SMOOTHING_STEP` to each of these powers, in fp32."""
    return (SMOOTHING_STEP ** np.asarray(exponents, np.float32)).astype(np.float32)


def weight_scales(weight: Array, axis: int | None, storage: ir.DataType, dtype: ir.DataType) -> Array:
    """Return a scale for each channel along `axis`, or one for the whole weight if that is None.

    The scales are positive, finite and exact in the compute type `dtype`, and shaped to broadcast against the weight.
    """
    other_axes = tuple(each for each in range(weight.ndim) if each != axis)
    amax = np.maximum(weight.max(other_axes, keepdims=True), -weight.min(other_axes, keepdims=True))
    # Any scale suits a channel of zeros. The largest cannot widen the others' range.
    amax = np.where(amax > 0, amax, amax.max() or 1)
    return rounded_up(amax / LARGEST[storage], dtype)


def rounded_up(values: Array, dtype: ir.DataType) -> Array:
    """Round scales up to values of `dtype`, so that the largest weight is never clipped and no scale becomes 0."""
    nearest = values.astype(dtype.numpy())
    next_up = np.nextafter(nearest, np.array(np.inf, nearest.dtype))
    return np.where(nearest < values, next_up, nearest).astype(np.float32)


def to_storage(values: Array, storage: ir.DataType) -> Array:
    """Clip and round values that are already scaled to the 8-bit type."""
    values = np.clip(values, -LARGEST[storage], LARGEST[storage])
    if storage == INT8:
        values = np.rint(values)
    return np.asarray(values).astype(storage.numpy())
