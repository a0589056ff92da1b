"""Drops the IsNaN and Where that PyTorch's exporter puts after attention's Softmax.

Before:  p = Softmax(scores + mask);  y = Where(IsNaN(p), 0, p)
After:   y = Softmax(scores + mask)

The guard turns a fully masked row's NaN into zeros. A row is NaN only if all its scores are -inf, so
the guard can go wherever the mask is known to be finite.
"""

import math

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.attention import Attention, find_attention
from modelgym_cli.graph.editing import MOVES_VALUES, inputs_of, op_of
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.graph.speed.patterns import match, op, tensor

# A mask is made in a few steps. Anything deeper is another part of the network.
_MAX_DEPTH = 16

_PROBABILITIES = tensor()
_GUARDED = op("Where", op("IsNaN", _PROBABILITIES), tensor(), _PROBABILITIES)


def drop_nan_guards(context: RewriteContext) -> None:
    """Drop each guard that can never meet a NaN."""
    for attention in find_attention(context.graph):
        probabilities = attention.softmax.outputs[0]
        for user in probabilities.consumers():
            guarded = user.outputs[0]
            found = match(_GUARDED, guarded)
            if found is None or found[_PROBABILITIES] is not probabilities:
                continue
            if context.dims(guarded) != context.dims(probabilities):
                continue
            if _may_reach_infinity(attention):
                context.decline("the mask can make a whole row -inf, and the guard gives that row zeros")
                continue
            context.replace(guarded, probabilities)
            context.applied += 1


def _may_reach_infinity(attention: Attention) -> bool:
    """Return whether the masks and biases together can push a score out of its type's range."""
    shift = 0.0
    for step, index in attention.operands():
        bound = _magnitude_bound(inputs_of(step)[index], _MAX_DEPTH)
        if op_of(step) not in ("Mul", "Div"):
            shift += bound
        elif shift or math.isinf(bound):
            # Scaling is safe only by a finite factor, and before any mask has been added.
            return True
    dtype = attention.softmax.outputs[0].dtype or ir.DataType.FLOAT
    # A wide type's lowest value swallows any score. fp16's does not: the sum rounds to -inf.
    limit = float(dtype.max) / 2 if dtype == ir.DataType.FLOAT16 else float(dtype.max)
    return shift > limit


def _magnitude_bound(value: ir.Value, depth: int) -> float:
    """Return an upper bound on the magnitude of a mask's values, which is infinite where none is known."""
    if value.const_value is not None:
        return float(np.abs(value.const_value.numpy().astype(np.float64)).max(initial=0))
    if value.dtype == ir.DataType.BOOL:
        return 1
    node = value.producer()
    if node is None or depth == 0:
        return math.inf
    op_type, inputs = op_of(node), inputs_of(node)
    if op_type in MOVES_VALUES:
        return _magnitude_bound(inputs[0], depth - 1)
    if op_type == "Cast":
        bound = _magnitude_bound(inputs[0], depth - 1)
        survives = bound <= np.finfo(np.float16).max or value.dtype == inputs[0].dtype
        return bound if survives else math.inf
    if op_type in ("Add", "Mul", "Sub", "Where"):
        left, right = inputs[-2:]
        return _combine_bounds(op_type, _magnitude_bound(left, depth - 1), _magnitude_bound(right, depth - 1))
    return math.inf


def _combine_bounds(op_type: str, left: float, right: float) -> float:
    if op_type == "Where" or math.inf in (left, right):
        return max(left, right)
    return left * right if op_type == "Mul" else left + right
