"""Folds attention's scale into the weights of its queries.

Before:  q = Gemm(x, weight, bias);                  scores = MatMul(q, k) * scale
After:   q = Gemm(x, weight * scale, bias * scale);  scores = MatMul(q, k)

The scale may be spread over the queries, the keys and the scores, with reshapes and transposes between.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.attention import find_attention
from modelgym_cli.graph.analysis.folding import (
    LEAVES_FP16_RANGE,
    channel_amax,
    leaves_fp16_range,
    overflows_fp16,
)
from modelgym_cli.graph.analysis.symbolic_sizes import fixed_sizes
from modelgym_cli.graph.editing import constant_scalar, inputs_of, op_of
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.linear import Linear, as_linear, set_weights

_LAYOUT_OPS = ("Reshape", "Transpose")
# The inputs that can be the scaled tensor. The other one is the number.
_SCALED_INPUTS = {"Mul": (0, 1), "Div": (0,)}
# A scale far from 1 could push the queries out of fp16's range.
_MIN_SCALE = 2.0**-7
_MAX_SCALE = 2.0**2


@dataclass(frozen=True, kw_only=True)
class _Scaling:
    """A Mul or a Div of a tensor by one number."""

    node: ir.Node
    index: int
    """Which of the node's inputs is the tensor."""
    factor: float


@dataclass(frozen=True, kw_only=True)
class _ScaledScores:
    """The MatMul of queries and keys, and the scalings around it."""

    matmul: ir.Node
    queries: ir.Value
    """The queries before any scaling or change of layout."""
    before: list[ir.Node]
    """The scalings and changes of layout of the queries and the keys."""
    after: list[ir.Node]
    """The scalings of the scores."""
    scalings: list[_Scaling]

    @property
    def scale(self) -> float:
        return math.prod(scaling.factor for scaling in self.scalings)


@dataclass(frozen=True, kw_only=True)
class _Projection:
    """The columns of a linear layer that make the queries."""

    linear: Linear
    columns: slice
    tensors: list[ir.Value]
    """The queries, and the layer's whole output if they are split from it."""


def fold_attention_scales(context: RewriteContext) -> None:
    """Fold the scale of each attention block whose queries come straight from a linear layer."""
    for attention in find_attention(context.graph):
        scores = _match_scaled_scores(context, attention.scores)
        if not scores.scalings:
            continue
        projection = _find_projection(context, scores.queries)
        if projection is None:
            context.decline("the queries do not come straight from a layer with constant weights")
        elif not context.may_change(projection.linear.node, scores.matmul, *scores.before, *scores.after):
            context.decline(PROTECTED)
        elif not _MIN_SCALE <= scores.scale <= _MAX_SCALE:
            context.decline("the scale is too far from 1 to store in the weights")
        elif _leaves_range(projection, scores.scale):
            context.decline(LEAVES_FP16_RANGE)
        else:
            _scale_weights(context, projection, scores.scale)
            _remove_scalings(context, projection, scores)
            context.applied += 1


def _match_scaled_scores(context: RewriteContext, matmul: ir.Node) -> _ScaledScores:
    left, right = inputs_of(matmul)
    queries, query_steps = _trace_back(context, left)
    _, key_steps = _trace_back(context, right)
    before = query_steps + key_steps
    after = []
    user = context.only_user(matmul.outputs[0])
    while user is not None and _as_scaling(context, user):
        after.append(user)
        user = context.only_user(user.outputs[0])
    scalings = [scaling for node in before + after if (scaling := _as_scaling(context, node))]
    return _ScaledScores(matmul=matmul, queries=queries, before=before, after=after, scalings=scalings)


def _trace_back(context: RewriteContext, value: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """Follow the scalings and changes of layout that lead to `value` alone. Return their input, and them."""
    steps = []
    while (node := value.producer()) is not None and _is_unshared(context, value):
        if scaling := _as_scaling(context, node):
            value = inputs_of(node)[scaling.index]
        elif op_of(node) in _LAYOUT_OPS:
            value = inputs_of(node)[0]
        else:
            break
        steps.append(node)
    return value, steps


def _is_unshared(context: RewriteContext, value: ir.Value) -> bool:
    # `only_user` alone would accept a node that reads the tensor twice.
    return len(value.uses()) == 1 and context.only_user(value) is not None


def _as_scaling(context: RewriteContext, node: ir.Node) -> _Scaling | None:
    for index in _SCALED_INPUTS.get(op_of(node), ()):
        number = _static_scalar(context, inputs_of(node)[1 - index])
        dims = context.dims(node.inputs[index])
        # A one-element operand of higher rank would broadcast, and then the node could not simply be removed.
        if number and dims is not None and dims == context.dims(node.outputs[0]):
            return _Scaling(node=node, index=index, factor=number if node.op_type == "Mul" else 1 / number)
    return None


def _static_scalar(context: RewriteContext, value: ir.Value) -> float | None:
    """Return the one number that a tensor holds in every run."""
    integers = context.shapes.integers(value)
    if integers is not None:
        return integers[0] if len(integers) == 1 else None
    node = value.producer()
    if node is None:
        return constant_scalar(value)
    # PyTorch's older exporter works the scale out from the queries' shape.
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    return _evaluate_scalar(context, node) if is_float else None


def _evaluate_scalar(context: RewriteContext, node: ir.Node) -> float | None:
    """Evaluate an expression such as `1 / Sqrt(Cast(head_size))`, if all its operands are positive and static."""
    if op_of(node) not in ("Cast", "Div", "Sqrt"):
        return None
    operands = []
    for value in inputs_of(node):
        number = _static_scalar(context, value)
        if number is None or not number > 0:
            return None
        operands.append(number)
    if node.op_type == "Div":
        return operands[0] / operands[1]
    return math.sqrt(operands[0]) if node.op_type == "Sqrt" else operands[0]


def _find_projection(context: RewriteContext, queries: ir.Value) -> _Projection | None:
    """Find the linear layer that makes the queries, either whole or as one part of a fused QKV projection."""
    tensors = [queries]
    columns = slice(None)
    split = queries.producer()
    if split is not None and op_of(split) == "Split" and split.attributes.get_int("axis", 0) in (-1, 1):
        widths = _part_widths(context, split)
        if widths is None:
            return None
        index = split.outputs.index(queries)
        columns = slice(sum(widths[:index]), sum(widths[: index + 1]))
        tensors.append(inputs_of(split)[0])
    linear = as_linear(tensors[-1].producer())
    if linear is None or not all(_is_unshared(context, value) for value in tensors):
        return None
    return _Projection(linear=linear, columns=columns, tensors=tensors)


def _part_widths(context: RewriteContext, split: ir.Node) -> list[int] | None:
    """Return the widths of a Split's outputs, if all are 2-D and have fixed ones."""
    shapes = [context.dims(part) or () for part in split.outputs]
    if any(len(dims) != 2 for dims in shapes):
        return None
    return fixed_sizes([dims[1] for dims in shapes])


def _leaves_range(projection: _Projection, scale: float) -> bool:
    linear, columns = projection.linear, projection.columns
    amax = channel_amax(linear.read_weight()[:, columns], 1)
    return leaves_fp16_range(amax, amax * scale) or overflows_fp16(
        linear.read_bias()[columns].astype(np.float64) * scale
    )


def _scale_weights(context: RewriteContext, projection: _Projection, scale: float) -> None:
    linear = projection.linear
    factors = np.ones(linear.out_features, np.float32)
    factors[projection.columns] = scale
    set_weights(
        context,
        linear,
        "scaled",
        out_features=linear.out_features,
        make_weight=lambda: linear.read_weight() * factors,
        make_bias=None if linear.bias is None else lambda: linear.read_bias() * factors,
    )


def _remove_scalings(context: RewriteContext, projection: _Projection, scores: _ScaledScores) -> None:
    # These tensors now hold other values. Under their old names, they would be given the old calibration ranges.
    changed = projection.tensors + [node.outputs[0] for node in scores.before]
    if scores.after:
        changed.append(scores.matmul.outputs[0])
    for value in changed:
        context.rename(value, "scaled")
    for scaling in scores.scalings:
        context.replace(scaling.node.outputs[0], inputs_of(scaling.node)[scaling.index])
