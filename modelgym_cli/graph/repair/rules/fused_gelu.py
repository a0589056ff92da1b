"""Writes out ONNX Runtime's family of GELUs.

before:                  after:
Gelu(x)                  gelu(x)
BiasGelu(x, b)           gelu(x + b)
FastGelu(x, b)           gelu(x + b), in the tanh approximation
QuickGelu<alpha>(x)      x * Sigmoid(alpha * x)
BiasSplitGelu(x, b)      left * gelu(right), for the two halves of x + b

Before opset 20, `gelu` is its formula, which the speed rewrites recognize.
"""

import math

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import input_at, inputs_of
from modelgym_cli.graph.repair.inference import fixed_size, float_type_of
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

_GELU_OPSET = 20


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    x = inputs_of(node)[0]
    if (bias := input_at(node, 1)) is not None:
        x = writer.add("Add", x, bias)
    if node.op_type == "QuickGelu":
        alpha = node.attributes.get_float("alpha", 1.702)
        scaled = x if alpha == 1 else writer.add("Mul", x, np.array(alpha, float_type_of(x).numpy()))
        return [writer.add("Mul", x, writer.add("Sigmoid", scaled))]
    if node.op_type == "BiasSplitGelu":
        width = fixed_size(inputs_of(node)[-1], -1, writer)
        if width is None:
            raise Declined("the size of its bias is not fixed")
        left, right = writer.add_several("Split", 2, x, [width // 2] * 2, axis=-1)
        return [writer.add("Mul", left, _gelu(right, "none", writer))]
    return [_gelu(x, "tanh" if node.op_type == "FastGelu" else "none", writer)]


def _gelu(x: ir.Value, approximation: str, writer: Writer) -> ir.Value:
    add = writer.add
    if writer.opset >= _GELU_OPSET:
        return add("Gelu", x, approximate=approximation)
    number = float_type_of(x).numpy().type
    if approximation == "tanh":
        cubic = add("Mul", add("Mul", add("Mul", x, x), x), number(0.044715))
        step = add("Tanh", add("Mul", add("Add", x, cubic), number(math.sqrt(2 / math.pi))))
    else:
        step = add("Erf", add("Div", x, number(math.sqrt(2))))
    return add("Mul", add("Mul", x, number(0.5)), add("Add", step, number(1)))


_NAMES = ("BiasGelu", "BiasSplitGelu", "FastGelu", "Gelu", "QuickGelu")
RULE = Rule(name="fused-gelu", operators=frozenset(f"com.microsoft::{name}" for name in _NAMES), rewrite=_rewrite)
