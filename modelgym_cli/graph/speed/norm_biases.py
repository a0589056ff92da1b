"""Hides the bias of the query, key and value product in its weights.

TensorRT's fused attention reads a bare product's result in place, but a bias costs three copies
of it. A LayerNormalization's rows `y = gain * z + offset` have `sum(z) = 0`, so `sum(y / gain)` is
the same in every row, and a weight matrix can turn that constant into any bias. The offset is
raised to make the constant large, which keeps rounding out of it.
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import constant_array, input_at, inputs_of, op_of
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.linear import Linear, as_linear, set_weights
from modelgym_cli.tensors.feeds import Array

# In standard deviations. Too little to cost the rows any accuracy.
_LIFT = 0.25
# Rounding the rows may disturb the bias by at most this share of one rounding of it.
_MOST_NOISE = 1.0
_LEAST_GAIN = 2.0**-8


def hide_biases(context: RewriteContext) -> None:
    for node in context.nodes("Gemm"):
        linear, split = as_linear(node), context.only_user(node.outputs[0])
        if linear is None or linear.bias is None or split is None or len(split.outputs) != 3:
            continue
        norm = _norm_before(context, inputs_of(node)[0])
        gain, offset = (None, None) if norm is None else (constant_array(input_at(norm, i)) for i in (1, 2))
        if norm is None or gain is None or offset is None or not gain.shape == offset.shape == (linear.depth,):
            context.declined["the product does not follow a LayerNormalization with an offset"] += 1
        elif not context.may_change(node, norm):
            context.declined[PROTECTED] += 1
        elif np.abs(gain).min() < _LEAST_GAIN or _noise(gain, _lifted(gain, offset)) > _MOST_NOISE:
            context.declined["the normalization's gains are too small to carry a bias accurately"] += 1
        else:
            _hide(context, linear, norm, gain, offset)
            context.applied += 1


def _keeps_rows(context: RewriteContext, node: ir.Node) -> bool:
    """Each row of its output is a row of its input."""
    if op_of(node) not in ("Gather", "Reshape"):
        return False
    before, after = context.dims(node.inputs[0]), context.dims(node.outputs[0])
    if not before or not after or before[-1] != after[-1]:
        return False
    return node.op_type == "Reshape" or node.attributes.get_int("axis", 0) % len(before) < len(before) - 1


def _norm_before(context: RewriteContext, value: ir.Value) -> ir.Node | None:
    while (node := value.producer()) is not None and _keeps_rows(context, node):
        value = inputs_of(node)[0]
    last = (-1, len(context.dims(value) or ()) - 1)
    return (
        node if node and op_of(node) == "LayerNormalization" and node.attributes.get_int("axis", -1) in last else None
    )


def _lifted(gain: Array, offset: Array) -> Array:
    """Away from zero, and rounded as it will be stored."""
    ratio = offset.astype(np.float64) / gain.astype(np.float64)
    lifted: Array = ((ratio + np.copysign(_LIFT, ratio.sum())) * gain.astype(np.float64)).astype(offset.dtype)
    return lifted


def _noise(gain: Array, offset: Array) -> float:
    ratio = offset.astype(np.float64) / gain.astype(np.float64)
    return float(np.sqrt((1 + ratio**2).sum()) / abs(ratio.sum()))


def _hide(context: RewriteContext, linear: Linear, norm: ir.Node, gain: Array, offset: Array) -> None:
    lifted = _lifted(gain, offset)
    shift, inverse = lifted.astype(np.float64) - offset.astype(np.float64), 1 / gain.astype(np.float64)

    def matrix() -> Array:
        weights = linear.matrix().astype(np.float32)
        bias = linear.offsets().astype(np.float64) - shift.astype(np.float32) @ weights
        return weights + np.outer(inverse / (inverse @ lifted.astype(np.float64)), bias).astype(np.float32)

    set_weights(context, linear, "unbiased", linear.width, matrix, None)
    linear.node.resize_inputs(2)
    norm.replace_input_with(2, context.editor.constant(f"{norm.name}.lifted", lifted))
    _lower_for_others(context, norm.outputs[0], linear.node, shift.astype(offset.dtype))


def _lower_for_others(context: RewriteContext, rows: ir.Value, product: ir.Node, shift: Array) -> None:
    """Every other reader of the lifted rows gets what it had before."""
    others = []
    for user, slot in rows.uses():
        if user is product or op_of(user) == "Shape":
            continue
        if slot == 0 and user.graph is context.graph and _keeps_rows(context, user):
            _lower_for_others(context, user.outputs[0], product, shift)
        elif not _lower_in_residual(context, user, slot, shift):
            others.append((user, slot))
    name = rows.name
    context.rename(rows, "lifted")
    if others or rows.is_graph_output():
        lowering = context.editor.node("Sub", [rows, context.editor.constant("lift", shift)], "lowered", rows.dtype)
        lowered, producer = lowering.outputs[0], rows.producer()
        assert producer is not None
        producer.append(lowering)
        context.sizes.visit(lowering)
        lowered.name, lowered.shape = name, rows.shape
        for user, slot in others:
            user.replace_input_with(slot, lowered)
        for index in [index for index, output in enumerate(context.graph.outputs) if output is rows]:
            context.graph.outputs[index] = lowered


def _lower_in_residual(context: RewriteContext, add: ir.Node, slot: int, shift: Array) -> bool:
    """The product that is added to the rows takes the shift out of its own bias, which costs nothing."""
    other = inputs_of(add)[1 - slot] if op_of(add) == "Add" else None
    linear = None if other is None else as_linear(other.producer())
    if other is None or linear is None or linear.bias is None or linear.width != len(shift):
        return False
    if context.only_user(other) is not add or not context.may_change(add, linear.node):
        return False
    linear.node.replace_input_with(2, context.editor.constant(f"{linear.node.name}.lowered", linear.offsets() - shift))
    context.rename(other, "lowered")
    return True
