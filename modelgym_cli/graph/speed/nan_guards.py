"""Drops the IsNaN and Where that PyTorch's exporter puts after attention's Softmax.

They turn a fully masked row's NaN into zeros. A row is NaN only if all its scores are -inf.
"""

import math

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.attention import Attention, find_attention
from modelgym_cli.graph.editing import MOVES_VALUES, inputs_of, op_of
from modelgym_cli.graph.speed.context import RewriteContext

_DEEPEST = 16


def drop_nan_guards(context: RewriteContext) -> None:
    for attention in find_attention(context.graph):
        weights = attention.softmax.outputs[0]
        for guard in weights.consumers():
            test = inputs_of(guard)[0].producer()
            if op_of(guard) != "Where" or test is None or op_of(test) != "IsNaN" or test.inputs[0] is not weights:
                continue
            if guard.inputs[2] is not weights or context.dims(guard.outputs[0]) != context.dims(weights):
                continue
            if _may_reach_infinity(attention):
                context.declined["the mask can make a whole row -inf, and the guard gives that row zeros"] += 1
            else:
                context.replace(guard.outputs[0], weights)
                context.applied += 1


def _may_reach_infinity(attention: Attention) -> bool:
    dtype = attention.softmax.outputs[0].dtype or ir.DataType.FLOAT
    largest = float(dtype.max)
    reach = 0.0
    for step, index in attention.operands():
        size = _bound(inputs_of(step)[index], _DEEPEST)
        if op_of(step) in ("Mul", "Div"):
            reach = math.inf if reach or math.isinf(size) else 0.0
        else:
            reach += size
    # A wide type's lowest value swallows any score. fp16's does not: the sum rounds to -inf.
    return reach > (largest / 2 if dtype == ir.DataType.FLOAT16 else largest)


def _bound(value: ir.Value, depth: int) -> float:
    """On the magnitude of a mask's values. Infinite where none is known."""
    node = value.producer()
    if value.const_value is not None:
        return float(np.abs(value.const_value.numpy().astype(np.float64)).max(initial=0))
    if value.dtype == ir.DataType.BOOL:
        return 1
    if node is None or not depth:
        return math.inf
    op, inputs = op_of(node), inputs_of(node)
    if op in MOVES_VALUES:
        return _bound(inputs[0], depth - 1)
    if op == "Cast":
        size = _bound(inputs[0], depth - 1)
        return size if size <= np.finfo(np.float16).max or value.dtype == inputs[0].dtype else math.inf
    if op in ("Add", "Mul", "Sub", "Where"):
        left, right = (_bound(each, depth - 1) for each in inputs[-2:])
        if op == "Where" or math.inf in (left, right):
            return max(left, right)
        return left * right if op == "Mul" else left + right
    return math.inf
