"""Finds the offsets and scales that show a model's inputs or results to be in units such as years, pixels or prices."""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.dataflow import Dataflow
from modelgym_cli.graph.analysis.folding import FP16_SMALLEST_NORMAL, channel_amax, channel_norms, swamps
from modelgym_cli.graph.editing import MOVES_VALUES, constant_array, input_at, inputs_of, op_of
from modelgym_cli.graph.precision.patterns import bias_after
from modelgym_cli.tensors.feeds import Array

_OFFSETS = frozenset({"Add", "Sub", "Sum"})
_SCALES = frozenset({"Div", "Mul"})
_KEEPS_SIZE = MOVES_VALUES | _OFFSETS | {"Cast"}
# A factor nearer to 1 belongs to an activation function or a normalization.
_MILDEST_FACTOR = 8
# So many logits are a language model's, where fp32 would cost time and a factor is only a temperature.
_SMALLEST_VOCABULARY = 8192
# A first layer with more inputs reads pixels or embeddings, and not the columns of a table.
_MOST_COLUMNS = 256


def changes_units(node: ir.Node, flow: Dataflow) -> bool:
    """Return whether the node shifts or scales a layer's result by more than a plain bias or gain does."""
    op = op_of(node)
    signals = flow.hidden_operands(node)
    if op == "BatchNormalization":
        scale, shift = constant_array(node.inputs[1]), constant_array(node.inputs[2])
        return scale is not None and shift is not None and swamps(shift, np.abs(scale))
    if op not in _OFFSETS | _SCALES or not signals:
        return False
    for operand in inputs_of(node):
        if operand in signals:
            continue
        constant = constant_array(operand)
        # Grids, anchors and strides are tables, or are worked out from the image's shape.
        if constant is None or constant.squeeze().ndim > 1:
            return True
        if op in _OFFSETS and swamps(constant, _signal_size(signals[0], flow)):
            return True
        if op in _SCALES and _is_far_from_one(constant) and not _spans_vocabulary(signals[0]):
            return True
    return False


def has_large_bias(layer: ir.Node) -> bool:
    """Return whether a Gemm's or a convolution's own bias is far larger than what its weights add to it."""
    bias = constant_array(input_at(layer, 2))
    if bias is None or (sizes := _result_size(layer)) is None:
        return False
    return swamps(bias * layer.attributes.get_float("beta", 1.0), sizes)


def standardizes(layer: ir.Node) -> bool:
    """Return whether a first MatMul or Gemm seems to have the means and deviations of raw columns folded into it.

    A timestamp's weights are then tiny, and the bias takes away what a year adds.
    """
    weight = constant_array(input_at(layer, 1))
    if op_of(layer) not in ("Gemm", "MatMul") or weight is None or weight.ndim != 2:
        return False
    columns = channel_amax(weight, layer.attributes.get_int("transB", 0))
    if columns.size > _MOST_COLUMNS:
        return False
    if np.any((columns > 0) & (columns < FP16_SMALLEST_NORMAL)) or has_large_bias(layer):
        return True
    add, sizes = bias_after(layer), _result_size(layer)
    if add is None or sizes is None:
        return False
    return any((bias := constant_array(value)) is not None and swamps(bias, sizes) for value in add.inputs)


def _is_far_from_one(factors: Array) -> bool:
    sizes = np.abs(factors[factors != 0])
    return bool(np.any((sizes >= _MILDEST_FACTOR) | (sizes <= 1 / _MILDEST_FACTOR)))


def _spans_vocabulary(value: ir.Value) -> bool:
    width = value.shape[-1] if value.shape else None
    # A detector's last axis can be as long, but it follows an axis of coordinates, not of tokens.
    is_fixed_table = value.shape is not None and len(value.shape) > 2 and isinstance(value.shape[-2], int)
    return isinstance(width, int) and width >= _SMALLEST_VOCABULARY and not is_fixed_table


def _signal_size(value: ir.Value, flow: Dataflow) -> Array:
    """Estimate how much a hidden tensor varies, from the weights and factors that lead straight to it."""
    factor = 1.0
    while (node := value.producer()) is not None:
        if (sizes := _result_size(node)) is not None:
            return sizes * factor
        signals = flow.hidden_operands(node)
        if len(signals) != 1 or op_of(node) not in _KEEPS_SIZE | _SCALES:
            break
        if op_of(node) in _SCALES:
            factor *= _typical_factor(node)
        value = signals[0]
    return np.array(factor)


def _typical_factor(node: ir.Node) -> float:
    for operand in node.inputs:
        constant = constant_array(operand)
        if constant is not None and constant.any():
            size = float(np.median(np.abs(constant[constant != 0])))
            return 1 / size if op_of(node) == "Div" else size
    return 1.0


def _result_size(layer: ir.Node) -> Array | None:
    """Return the size of each of a weight layer's output channels, or None for any other node."""
    op = op_of(layer)
    if op not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    weight = constant_array(layer.inputs[1])
    if weight is None:
        return None
    if weight.ndim == 1:
        return channel_norms(weight[None], 0)
    axis = {"Conv": 0, "ConvTranspose": 1, "Gemm": 1 - layer.attributes.get_int("transB", 0)}.get(op, weight.ndim - 1)
    return channel_norms(weight, axis) * abs(layer.attributes.get_float("alpha", 1.0))
