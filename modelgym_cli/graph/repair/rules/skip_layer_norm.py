"""Splits ONNX Runtime's layer normalizations into their steps.

before:                                               after:
SkipLayerNormalization(x, skip, gain, offset, b)      LayerNormalization(x + b + skip, gain, offset)
SkipSimplifiedLayerNormalization(x, skip, gain, b)    rms_norm(x + b + skip) * gain
SimplifiedLayerNormalization(x, gain)                 rms_norm(x) * gain

`rms_norm(x)` is `x / Sqrt(ReduceMean(x ** 2) + epsilon)`, in fp32, since the squares may not fit 16 bits.
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import input_at, inputs_of, is_read
from modelgym_cli.graph.repair.inference import float_type_of, rank_of
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

_FP32 = ir.DataType.FLOAT
_AXES_AS_INPUT_OPSET = 18


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    if node.op_type == "SimplifiedLayerNormalization":
        x, gain = inputs_of(node)
        axis = node.attributes.get_int("axis", -1)
        axes = range(axis if axis < 0 else axis - rank_of(x, writer), 0)
        return _rms_norm(x, gain, list(axes), node.attributes.get_float("epsilon", 1e-5), writer)

    if any(map(is_read, node.outputs[1:3])):
        raise Declined("its mean or inv_std_var is read, which only training does")
    x, skip, gain = inputs_of(node)[:3]
    is_simplified = node.op_type == "SkipSimplifiedLayerNormalization"
    # The bias comes first, where it can be folded into the MatMul that made x.
    if (bias := input_at(node, 3 if is_simplified else 4)) is not None:
        x = writer.add("Add", x, bias)
    total = writer.add("Add", x, skip)
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    if is_simplified:
        result = _rms_norm(total, gain, [-1], epsilon, writer)[0]
    else:
        result = writer.add("LayerNormalization", total, *node.inputs[2:4], epsilon=epsilon)
    return [result, None, None, total]


def _rms_norm(x: ir.Value, gain: ir.Value, axes: list[int], epsilon: float, writer: Writer) -> list[ir.Value]:
    """Return the result, and the factor that normalizes it."""
    add = writer.add
    if float_type_of(x) != _FP32:
        x = add("Cast", x, to=_FP32)
    squares = add("Pow", x, np.float32(2))
    if writer.opset >= _AXES_AS_INPUT_OPSET:
        mean = add("ReduceMean", squares, axes)
    else:
        mean = add("ReduceMean", squares, axes=axes)
    factor = add("Reciprocal", add("Sqrt", add("Add", mean, np.float32(epsilon))))
    normalized = add("Mul", x, factor)
    if (dtype := float_type_of(gain)) != _FP32:
        normalized = add("Cast", normalized, to=dtype)
    return [add("Mul", normalized, gain), factor]


_OPERATORS = frozenset(
    {
        "com.microsoft::SkipLayerNormalization",
        "com.microsoft::SkipSimplifiedLayerNormalization",
        "SimplifiedLayerNormalization",
    }
)
RULE = Rule(name="skip-layer-norm", operators=_OPERATORS, rewrite=_rewrite, needs_shapes=True)
