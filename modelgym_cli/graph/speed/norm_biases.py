"""Hides the bias of the merged query, key and value layer in its weights.

Before:  y = LayerNormalization(x, gain, offset);          qkv = Gemm(y, weight, bias)
After:   y = LayerNormalization(x, gain, offset + shift);  qkv = Gemm(y, weight + correction)
         and every other reader of y gets y - shift

TensorRT's fused attention reads a bare MatMul's result in place, but a bias costs three copies of it.

A LayerNormalization's rows `y = gain * z + offset` have `sum(z) = 0`, so `c = sum(y / gain)` is the same in every
row. With `v = 1 / (gain * c)`, every row has `y @ v = 1`, so `correction = outer(v, bias - shift @ weight)` adds the
bias. Adding `shift`, called the lift, moves `c` away from 0, where rounding errors would swamp it.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.folding import (
    LEAVES_FP16_RANGE,
    overflows_fp16,
)
from modelgym_cli.graph.editing import constant_array, input_at, inputs_of, op_of
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext, producer_of
from modelgym_cli.graph.speed.linear import Linear, as_linear, set_weights
from modelgym_cli.graph.speed.rowwise import works_along_last_axis
from modelgym_cli.tensors.feeds import Array

# The size of `shift / gain`, in standard deviations of `z`. It is too little to cost the rows any accuracy.
_LIFT = 0.25
# The hidden bias may be no less accurate than one that is rounded once.
_MAX_ERROR_AMPLIFICATION = 1.0
_MIN_GAIN = 2.0**-8


@dataclass(frozen=True, kw_only=True)
class _LayerNorm:
    node: ir.Node
    gain: Array
    offset: Array

    def lifted_offset(self) -> Array:
        """Return an offset that takes `sum(y / gain)` further from zero, rounded as it will be stored."""
        gain = self.gain.astype(np.float64)
        ratio = self.offset.astype(np.float64) / gain
        lift = np.copysign(_LIFT, ratio.sum())
        lifted: Array = ((ratio + lift) * gain).astype(self.offset.dtype)
        return lifted

    def ones_projection(self) -> Array:
        """Return `v`, whose dot product with every lifted row is 1."""
        inverse_gain = 1 / self.gain.astype(np.float64)
        vector: Array = inverse_gain / (inverse_gain @ self.lifted_offset().astype(np.float64))
        return vector

    def error_amplification(self) -> float:
        """Return the relative error of `c` after the lift, as a multiple of the rounding error of one value of `y`."""
        ratio = self.lifted_offset().astype(np.float64) / self.gain.astype(np.float64)
        return float(np.sqrt((1 + ratio**2).sum()) / abs(ratio.sum()))


def hide_qkv_biases(context: RewriteContext) -> None:
    """Hide the bias of each Gemm whose result is split in three."""
    for node in context.nodes("Gemm"):
        linear = as_linear(node)
        split = context.only_user(node.outputs[0])
        if linear is None or linear.bias is None or split is None or len(split.outputs) != 3:
            continue
        norm = _norm_before(context, linear)
        if norm is None:
            context.decline("the layer does not follow a LayerNormalization with an offset")
        elif not context.may_change(node, norm.node):
            context.decline(PROTECTED)
        elif np.abs(norm.gain).min() < _MIN_GAIN or norm.error_amplification() > _MAX_ERROR_AMPLIFICATION:
            context.decline("the normalization's gains are too small to carry a bias accurately")
        elif _would_overflow_fp16(linear, norm):
            context.decline(LEAVES_FP16_RANGE)
        else:
            _hide_bias(context, linear, norm)
            context.applied += 1


def _norm_before(context: RewriteContext, linear: Linear) -> _LayerNorm | None:
    """Return the LayerNormalization whose rows the layer reads."""
    node = inputs_of(linear.node)[0].producer()
    while node is not None and _keeps_rows(context, node):
        node = inputs_of(node)[0].producer()
    if node is None or op_of(node) != "LayerNormalization" or not works_along_last_axis(context, node):
        return None
    gain, offset = constant_array(input_at(node, 1)), constant_array(input_at(node, 2))
    if gain is None or offset is None or not gain.shape == offset.shape == (linear.in_features,):
        return None
    return _LayerNorm(node=node, gain=gain, offset=offset)


def _keeps_rows(context: RewriteContext, node: ir.Node) -> bool:
    """Return whether each row of a node's output is a row of its first input."""
    if op_of(node) not in ("Gather", "Reshape"):
        return False
    before, after = context.dims(node.inputs[0]), context.dims(node.outputs[0])
    if not before or not after or before[-1] != after[-1]:
        return False
    if node.op_type == "Reshape":
        return True
    axis = node.attributes.get_int("axis", 0) % len(before)
    return axis < len(before) - 1


def _would_overflow_fp16(linear: Linear, norm: _LayerNorm) -> bool:
    """Return whether the lifted offset, or the share of the bias that a weight must carry, is too large for fp16."""
    largest_share = np.abs(norm.ones_projection()).max()
    return overflows_fp16(norm.lifted_offset()) or overflows_fp16(linear.read_bias().astype(np.float64) * largest_share)


def _hide_bias(context: RewriteContext, linear: Linear, norm: _LayerNorm) -> None:
    lifted = norm.lifted_offset()
    shift = lifted.astype(np.float64) - norm.offset.astype(np.float64)
    projection = norm.ones_projection()

    def make_weight() -> Array:
        weight = linear.read_weight().astype(np.float32)
        # The lift adds `shift @ weight` to the result, which the bias has to take off again.
        bias = linear.read_bias().astype(np.float64) - shift.astype(np.float32) @ weight
        return weight + np.outer(projection, bias).astype(np.float32)

    set_weights(context, linear, "unbiased", out_features=linear.out_features, make_weight=make_weight)
    linear.node.resize_inputs(2)
    norm.node.replace_input_with(2, context.editor.constant(f"{norm.node.name}.lifted", lifted))
    _undo_shift_for_other_readers(context, norm.node.outputs[0], linear.node, shift.astype(norm.offset.dtype))


def _undo_shift_for_other_readers(context: RewriteContext, rows: ir.Value, layer: ir.Node, shift: Array) -> None:
    """Give every reader of the lifted rows, other than `layer`, the values that it had before."""
    others = []
    for user, index in rows.uses():
        if user is layer or op_of(user) == "Shape":
            continue
        if index == 0 and user.graph is context.graph and _keeps_rows(context, user):
            _undo_shift_for_other_readers(context, user.outputs[0], layer, shift)
        elif branch := _residual_branch(context, user, index, len(shift)):
            _subtract_from_bias(context, branch, shift)
        else:
            others.append((user, index))
    original_name = rows.name
    context.rename(rows, "lifted")
    if others or rows.is_graph_output():
        lowered = _subtract_after(context, rows, shift)
        lowered.name = original_name
        for user, index in others:
            user.replace_input_with(index, lowered)
        _replace_graph_output(context.graph, rows, lowered)


def _replace_graph_output(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    for index, output in enumerate(list(graph.outputs)):
        if output is old:
            graph.outputs[index] = new


def _residual_branch(context: RewriteContext, add: ir.Node, rows_index: int, width: int) -> Linear | None:
    """For `rows + Gemm(...)`, return that layer, if its bias may be changed."""
    if op_of(add) != "Add":
        return None
    other = inputs_of(add)[1 - rows_index]
    branch = as_linear(other.producer())
    if branch is None or branch.bias is None or branch.out_features != width:
        return None
    return branch if context.only_user(other) is add and context.may_change(add, branch.node) else None


def _subtract_from_bias(context: RewriteContext, branch: Linear, shift: Array) -> None:
    """Take the shift out of a residual branch's bias, which costs nothing in a run."""
    node = branch.node
    node.replace_input_with(2, context.editor.constant(f"{node.name}.lowered", branch.read_bias() - shift))
    context.rename(node.outputs[0], "lowered")


def _subtract_after(context: RewriteContext, rows: ir.Value, shift: Array) -> ir.Value:
    subtract = context.editor.node("Sub", [rows, context.editor.constant("lift", shift)], "lowered", rows.dtype)
    producer_of(rows).append(subtract)
    context.shapes.infer(subtract)
    subtract.outputs[0].shape = rows.shape
    return subtract.outputs[0]
