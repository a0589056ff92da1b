"""Turns a written-out layer normalization, as files before opset 17 have, into the operator.

Before:  y = (x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon) * gain + offset
After:   y = LayerNormalization(x, gain, offset)
"""

import onnx_ir as ir

from modelgym_cli.graph.editing import constant_scalar, opset_of
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext, change_operator
from modelgym_cli.graph.speed.patterns import Match, constant, match, op, tensor
from modelgym_cli.graph.speed.rowwise import reduces_last_axis

_LAYER_NORM_OPSET = 17

_X, _EXPONENT, _EPSILON = tensor(), tensor(), tensor()
_GAIN, _OFFSET = constant(), constant()
_MEAN = op("ReduceMean", _X)
_CENTRED = op("Sub", _X, _MEAN)
_VARIANCE = op("ReduceMean", op("Pow", _CENTRED, _EXPONENT))
_NORMALIZED = op("Div", _CENTRED, op("Sqrt", op("Add", _VARIANCE, _EPSILON)))
_LAYER_NORM = op("Add", op("Mul", _NORMALIZED, _GAIN, commutes=True), _OFFSET, commutes=True)


def fuse_layer_norms(context: RewriteContext) -> None:
    """Turn the last node of each layer normalization into the operator, which leaves the others unused."""
    for last in context.nodes("Add"):
        found = match(_LAYER_NORM, last.outputs[0])
        if found is None or not _normalizes_rows(context, found):
            continue
        epsilon = constant_scalar(found[_EPSILON])
        if epsilon is None or constant_scalar(found[_EXPONENT]) != 2:
            continue
        if reason := _skip_reason(context, found):
            context.decline(reason)
            continue
        change_operator(last, "LayerNormalization", [found[_X], found[_GAIN], found[_OFFSET]])
        last.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
        context.applied += 1


def _normalizes_rows(context: RewriteContext, found: Match) -> bool:
    """Return whether the means, the gain and the offset all lie along the last axis."""
    dims = context.dims(found[_X])
    if not dims or context.dims(found[_LAYER_NORM]) != dims:
        return False
    if any(context.dims(found[vector]) != dims[-1:] for vector in (_GAIN, _OFFSET)):
        return False
    return all(reduces_last_axis(context, found.node(mean)) for mean in (_MEAN, _VARIANCE))


def _skip_reason(context: RewriteContext, found: Match) -> str | None:
    if opset_of(context.model) < _LAYER_NORM_OPSET:
        return f"the graph's opset is below {_LAYER_NORM_OPSET}"
    if not context.may_change(*found.nodes()):
        return PROTECTED
    return None
