"""Folds attention's scale into the weights of its queries."""

import math

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.attention import find_attention
from modelgym_cli.graph.editing import constant_scalar, inputs_of, op_of
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.linear import Linear, as_linear, set_weights

_MOVES = ("Reshape", "Transpose")
# A factor far from 1 could push the weights out of fp16's range.
_FACTORS = (2.0**-7, 2.0**2)


def fold_scales(context: RewriteContext) -> None:
    for attention in find_attention(context.graph):
        queries, keys = (_path_to(context, value) for value in inputs_of(attention.scores))
        after, last = [], attention.scores
        while (user := context.only_user(last.outputs[0])) is not None and _scaling(context, user):
            after.append(last := user)
        factors = {node: found for node in [*queries, *keys, *after] if (found := _scaling(context, node))}
        if not factors:
            continue
        start = _scaled_input(context, queries[-1]) if queries else inputs_of(attention.scores)[0]
        projection = _projection(context, start)
        total = math.prod(factor for _, factor in factors.values())
        if projection is None:
            context.declined["the queries do not come straight from a product with constant weights"] += 1
        elif not context.may_change(projection[0].node, attention.scores, *queries, *keys, *after):
            context.declined[PROTECTED] += 1
        elif not _FACTORS[0] <= total <= _FACTORS[1]:
            context.declined["the scale is too far from 1 to store in the weights"] += 1
        else:
            linear, columns, between = projection
            _scale_columns(context, linear, columns, total)
            for value in [
                *between,
                *(node.outputs[0] for node in [*queries, *keys, *[attention.scores] * bool(after)]),
            ]:
                context.rename(value, "scaled")
            for node, (slot, _) in factors.items():
                context.replace(node.outputs[0], inputs_of(node)[slot])
            context.applied += 1


def _scaling(context: RewriteContext, node: ir.Node) -> tuple[int, float] | None:
    """For a tensor times or over one number: the tensor's position, and the factor."""
    for slot in {"Mul": (0, 1), "Div": (0,)}.get(op_of(node), ()):
        number, dims = _number(context, inputs_of(node)[1 - slot]), context.dims(node.inputs[slot])
        if number and dims is not None and dims == context.dims(node.outputs[0]):
            return slot, number if node.op_type == "Mul" else 1 / number
    return None


def _number(context: RewriteContext, value: ir.Value) -> float | None:
    """PyTorch's older exporter works the scale out from the queries' shape."""
    node, whole = value.producer(), context.sizes.integers(value)
    if node is None or whole is not None:
        return whole[0] if whole and len(whole) == 1 else constant_scalar(value)
    op = op_of(node)
    if op not in ("Cast", "Div", "Sqrt") or value.dtype is None or not value.dtype.is_floating_point():
        return None
    numbers = [number for each in inputs_of(node) if (number := _number(context, each)) and number > 0]
    if len(numbers) < len(node.inputs):
        return None
    return numbers[0] / numbers[1] if op == "Div" else math.sqrt(numbers[0]) if op == "Sqrt" else numbers[0]


def _scaled_input(context: RewriteContext, node: ir.Node) -> ir.Value:
    return inputs_of(node)[(_scaling(context, node) or (0,))[0]]


def _path_to(context: RewriteContext, value: ir.Value) -> list[ir.Node]:
    """The moves and scalings that lead to `value` and nowhere else, last first."""
    path = []
    while (
        (node := value.producer())
        and _is_unshared(context, value)
        and (op_of(node) in _MOVES or _scaling(context, node))
    ):
        path.append(node)
        value = _scaled_input(context, node)
    return path


def _is_unshared(context: RewriteContext, value: ir.Value) -> bool:
    return len(value.uses()) == 1 and context.only_user(value) is not None


def _projection(context: RewriteContext, value: ir.Value) -> tuple[Linear, slice, list[ir.Value]] | None:
    """The product whose columns are `value`, those columns, and the tensors from it to `value`."""
    node, columns, between = value.producer(), slice(None), [value]
    if node is not None and op_of(node) == "Split" and node.attributes.get_int("axis", 0) in (-1, 1):
        widths = [dims[1] for part in node.outputs if len(dims := context.dims(part) or ()) == 2]
        known, index = [width for width in widths if isinstance(width, int)], value.index() or 0
        if len(known) < len(node.outputs):
            return None
        columns = slice(sum(known[:index]), sum(known[: index + 1]))
        between.append(inputs_of(node)[0])
    linear = as_linear(between[-1].producer())
    return (linear, columns, between) if linear and all(_is_unshared(context, each) for each in between) else None


def _scale_columns(context: RewriteContext, linear: Linear, columns: slice, factor: float) -> None:
    factors = np.ones(linear.width, np.float32)
    factors[columns] = factor
    offsets = None if linear.bias is None else lambda: linear.offsets() * factors
    set_weights(context, linear, "scaled", linear.width, lambda: linear.matrix() * factors, offsets)
