"""Places Q/DQ nodes as NVIDIA's rules ask: symmetric, activations per tensor, outputs and biases left alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.weight_layers import WeightLayer
from modelgym_cli.graph.editing import Editor, input_at, inputs_of, lazy_tensor
from modelgym_cli.tensors.feeds import Array

INT8, FP8 = ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN
LARGEST = {INT8: 127.0, FP8: 448.0}
# Smoothing factors are whole powers of this, so that a manifest can hold them as small integers.
SMOOTHING_STEP = 2**0.25


@dataclass(frozen=True)
class Placement:
    product: WeightLayer
    amax: float | None
    """The activation's range. None quantizes the weight alone."""
    per_channel: bool
    """One weight scale for each output channel."""
    scale_after: bool = False
    """The per-channel scales multiply the result, and DQ has a single scale."""
    smoothing: Sequence[int] | None = None


class Quantizer:
    """Works on a graph whose float types are already settled, so that no Cast lands after a DQ."""

    def __init__(self, model: ir.Model, storage: ir.DataType) -> None:
        self._editor = Editor(model)
        self._storage = storage
        self._pairs: dict[tuple[object, ...], ir.Value] = {}

    def apply(self, placements: Sequence[Placement], skips: Mapping[tuple[ir.Node, int], float]) -> None:
        """`skips` gives the range of each residual Add's skip input."""
        by_node = {placement.product.node: placement for placement in placements}
        for node in list(self._editor.model.graph.all_nodes()):
            if placement := by_node.get(node):
                if placement.amax is not None:
                    self._activation(node, 1 - placement.product.weight_slot, placement.amax, placement.smoothing)
                self._weight(placement)
            for slot in (0, 1):
                if (node, slot) in skips:
                    self._activation(node, slot, skips[node, slot], None)

    def _activation(self, node: ir.Node, slot: int, amax: float, smoothing: Sequence[int] | None) -> None:
        value, editor = inputs_of(node)[slot], self._editor
        key = (value, amax, tuple(smoothing or ()), node.graph)
        if key not in self._pairs:
            dtype, stem = value.dtype or ir.DataType.FLOAT, value.name or ""
            if smoothing is not None:
                factors = editor.constant(f"{stem}.smoothing", (1 / smoothing_factors(smoothing)).astype(dtype.numpy()))
                value = editor.before(node, "Mul", [value, factors], f"{stem}.smoothed", dtype)
            scale = editor.constant(f"{stem}.scale", np.array(amax / LARGEST[self._storage], dtype.numpy()))
            zero = editor.constant(f"{stem}.zero", np.zeros((), self._storage.numpy()))
            stored = editor.before(node, "QuantizeLinear", [value, scale, zero], f"{stem}.quantized", self._storage)
            self._pairs[key] = editor.before(node, "DequantizeLinear", [stored, scale, zero], f"{stem}.restored", dtype)
        node.replace_input_with(slot, self._pairs[key])

    def _weight(self, placement: Placement) -> None:
        product, editor, storage = placement.product, self._editor, self._storage
        node, axis, stem = product.node, product.output_axis, f"{product.name}.weight"
        dtype = node.outputs[0].dtype or ir.DataType.FLOAT

        def weight() -> Array:
            array: Array = product.weight.numpy()
            if placement.smoothing is None:
                return array
            smoothed: Array = array * np.expand_dims(smoothing_factors(placement.smoothing), axis)
            return smoothed

        scales = weight_scales(weight(), axis if placement.per_channel else None, storage, dtype)
        rest = None
        if placement.scale_after:
            # Both factors are stored in the compute type, so the weights are rounded against their product.
            rest = rounded_up(scales / scales.max(), dtype)
            stated, scales = scales.max(), scales.max() * rest
        else:
            stated = scales.reshape(-1 if placement.per_channel else ())
        stored = lazy_tensor(lambda: to_storage(weight() / scales, storage), storage, product.weight.shape.numpy())
        inputs = [
            editor.constant(stem, stored),
            editor.constant(f"{stem}.scale", np.asarray(stated, dtype.numpy())),
            editor.constant(f"{stem}.zero", np.zeros(np.shape(stated), storage.numpy())),
        ]
        attributes = {"axis": axis} if np.ndim(stated) else None
        restored = editor.before(node, "DequantizeLinear", inputs, f"{stem}.restored", dtype, attributes)
        node.replace_input_with(product.weight_slot, restored)
        if rest is not None:
            self._scale_result(node, rest.ravel(), dtype)

    def _scale_result(self, node: ir.Node, factors: Array, dtype: ir.DataType) -> None:
        editor, result = self._editor, node.outputs[0]
        uses = result.uses()
        steps = [("Mul", editor.constant(f"{node.name}.channel_scale", factors.astype(dtype.numpy())))]
        # Gemm's own bias would be scaled too, so it moves behind.
        if (bias := input_at(node, 2)) is not None:
            node.resize_inputs(2)
            steps.append(("Add", bias))
        last, added = result, []
        for op, operand in steps:
            added.append(editor.node(op, [last, operand], f"{result.name}.unscaled", dtype))
            last = added[-1].outputs[0]
        node.append(added)
        for user, slot in uses:
            user.replace_input_with(slot, last)
        graph = node.graph
        for index, output in enumerate(graph.outputs if graph is not None else ()):
            if output is result and graph is not None:
                graph.outputs[index] = last
        last.shape = result.shape
        result.name, last.name = last.name, result.name


def smoothing_factors(exponents: Sequence[int] | Array) -> Array:
    return (SMOOTHING_STEP ** np.asarray(exponents, np.float32)).astype(np.float32)


def weight_scales(weight: Array, axis: int | None, storage: ir.DataType, dtype: ir.DataType) -> Array:
    """Positive, finite and exact in the compute type, shaped to broadcast against the weight."""
    others = tuple(each for each in range(weight.ndim) if each != axis)
    amax = np.maximum(weight.max(others, keepdims=True), -weight.min(others, keepdims=True))
    # Any scale suits a channel of zeros. The largest cannot widen the others' range.
    return rounded_up(np.where(amax > 0, amax, amax.max() or 1) / LARGEST[storage], dtype)


def rounded_up(values: Array, dtype: ir.DataType) -> Array:
    """Up, so that the largest weight is never clipped and no scale becomes 0."""
    near = values.astype(dtype.numpy())
    return np.where(near < values, np.nextafter(near, np.array(np.inf, near.dtype)), near).astype(np.float32)


def to_storage(values: Array, storage: ir.DataType) -> Array:
    limited = np.clip(values, -LARGEST[storage], LARGEST[storage])
    return np.asarray(np.rint(limited) if storage == INT8 else limited).astype(storage.numpy())
