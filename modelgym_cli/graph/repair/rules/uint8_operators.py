"""Computes in int32 what a graph computes in uint8, which TensorRT has only for inputs and outputs.

before:  y = Add(a, b)
after:   y = Cast<uint8>(Add(Cast<int32>(a), Cast<int32>(b)))

`uint8_casts` then removes the casts between two such nodes, and keeps their wrap-around.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import (
    CONTROL_FLOW,
    MOVES_VALUES,
    READS_SHAPE_ONLY,
    constant_tensor,
    input_at,
    inputs_of,
    op_of,
    tensors_of,
)
from modelgym_cli.graph.repair.quantized import is_per_tensor
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer
from modelgym_cli.graph.repair.rules.integer_operators import INTEGER_OPERATORS
from modelgym_cli.graph.repair.rules.uint8_casts import IN_RANGE

_UINT8, _INT32, _FLOAT = ir.DataType.UINT8, ir.DataType.INT32, ir.DataType.FLOAT
_BITWISE = frozenset({"BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"})
_MAY_WRAP = frozenset({"Add", "BitShift", "Einsum", "Mul", "ScatterElements", "ScatterND", "Sub"})
# ONNX or TensorRT has no int32 form of these. Every 16-bit float holds a byte exactly.
_NEEDS_FLOATS = frozenset({"ArgMax", "ArgMin", "MaxPool", "Resize", "TopK"})
_STAYS_IN_RANGE = frozenset(
    {"Abs", "Clip", "Compress", "Concat", "Div", "Max", "Min", "Mod", "OneHot", "Pad", "Pow", "ReduceMax", "ReduceMin"}
    | {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "NonZero", "ReverseSequence", "Sign", "Trilu"}
    | {"Where"}
)
_POWERS_OF_TWO = 2 ** np.arange(9, dtype=np.int32)


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    op = op_of(node)
    if all(value.dtype != _UINT8 for value in tensors_of(node)):
        return None
    if op in READS_SHAPE_ONLY and node.graph is not None and node.inputs[0] in node.graph.inputs:
        return None
    if op in _OTHER_FORMS:
        return _OTHER_FORMS[op](node, writer)

    wide = _FLOAT if op in _NEEDS_FLOATS else _INT32
    operands = [
        writer.add("Cast", value, to=wide) if value is not None and value.dtype == _UINT8 else value
        for value in node.inputs
    ]
    attributes = dict(node.attributes)
    if op in CONTROL_FLOW:
        attributes |= _widened_bodies(node, writer)
    if op == "Mod":
        # The two kinds of remainder agree where nothing is negative.
        attributes.pop("fmod", None)
    if op in _BITWISE:
        results: Sequence[ir.Value] = [_bitwise(node, operands, writer)]
    else:
        results = writer.add_several(op, len(node.outputs), *operands, **attributes)
    return [
        _narrowed(new, writer, in_range=op not in _MAY_WRAP) if old.dtype == _UINT8 else new
        for old, new in zip(node.outputs, results, strict=True)
    ]


def _narrowed(value: ir.Value, writer: Writer, in_range: bool) -> ir.Value:
    value.meta[IN_RANGE] = in_range
    return writer.add("Cast", value, to=_UINT8)


def _widened_bodies(node: ir.Node, writer: Writer) -> dict[str, ir.Attr]:
    """Make the subgraphs take and give int32 in place of uint8, and take them from the node."""
    bodies = {name: each for name, each in node.attributes.items() if each.type == ir.AttributeType.GRAPH}
    for name, attribute in bodies.items():
        del node.attributes[name]
        body = attribute.as_graph()
        for index, value in enumerate(body.outputs):
            if value.dtype == _UINT8:
                widening = writer.editor.cast(value, _INT32)
                body.append(widening)
                body.outputs[index] = widening.outputs[0]
        for index, value in enumerate(body.inputs):
            if value.dtype == _UINT8:
                wide = ir.val(writer.editor.fresh(f"{value.name}.int32"), _INT32, value.shape)
                wide.meta[IN_RANGE] = True
                body.inputs[index] = wide
                narrowing = writer.editor.cast(wide, _UINT8)
                body.insert_before(body[0], narrowing)
                value.replace_all_uses_with(narrowing.outputs[0])
    return bodies


def _bitwise(node: ir.Node, operands: list[ir.Value | None], writer: Writer) -> ir.Value:
    """TensorRT has no bitwise operators, so these become arithmetic."""
    op = op_of(node)
    if op == "BitwiseNot":
        return writer.add("Sub", np.int32(255), operands[0])
    if op == "BitShift":
        factor = writer.add("Gather", _POWERS_OF_TWO, writer.add("Min", operands[1], np.int32(8)))
        return writer.add("Mul" if node.attributes.get_string("direction") == "LEFT" else "Div", operands[0], factor)
    places = _POWERS_OF_TWO[:8]
    shifted = [writer.add("Div", writer.add("Unsqueeze", operand, [-1]), places) for operand in operands]
    in_both = writer.add("Mod", writer.add("Mul", *shifted), np.int32(2))
    conjunction = writer.add("ReduceSum", writer.add("Mul", in_both, places), [-1], keepdims=0)
    if op == "BitwiseAnd":
        return conjunction
    disjunction = writer.add("Sub", writer.add("Add", *operands), conjunction)
    return disjunction if op == "BitwiseOr" else writer.add("Sub", disjunction, conjunction)


def _constant_of_shape(node: ir.Node, writer: Writer) -> Replacement:
    fill = node.attributes["value"].as_tensor().numpy().astype(np.int32)
    return [_narrowed(writer.add("ConstantOfShape", node.inputs[0], value=ir.tensor(fill)), writer, in_range=True)]


def _cast_like(node: ir.Node, writer: Writer) -> Replacement:
    dtype = inputs_of(node)[1].dtype
    if dtype is None:
        raise Declined("the type that it casts to is unknown")
    return [writer.add("Cast", node.inputs[0], to=dtype)]


def _quantize(node: ir.Node, writer: Writer) -> Replacement | None:
    """Write out a Q node whose result is used as numbers, and not only by DQ nodes."""
    result = node.outputs[0]
    if not result.is_graph_output() and all(op_of(user) == "DequantizeLinear" for user in result.consumers()):
        return None
    scale, zero = _scale_and_zero_point(node, writer)
    return [_narrowed(_levels(inputs_of(node)[0], scale, zero, writer), writer, in_range=True)]


def _quantize_dynamically(node: ir.Node, writer: Writer) -> Replacement | None:
    """Write out a DynamicQuantizeLinear whose result is used as numbers. Its range is the tensor's, widened to 0."""
    if any(op_of(user) in INTEGER_OPERATORS for user in node.outputs[0].consumers()):
        # The rule for that operator has declined, and has said why.
        return None
    add, x, nought = writer.add, inputs_of(node)[0], writer.constant(np.zeros((), np.float32))
    low = add("Min", add("ReduceMin", x, keepdims=0), nought)
    high = add("Max", add("ReduceMax", x, keepdims=0), nought)
    # ONNX Runtime gives a tensor of zeros the scale 1.
    scale = add("Where", add("Equal", low, high), np.float32(1), add("Div", add("Sub", high, low), np.float32(255)))
    zero = _levels(add("Neg", low), scale, nought, writer)
    levels = _levels(x, scale, zero, writer)
    return [_narrowed(levels, writer, in_range=True), scale, _narrowed(zero, writer, in_range=True)]


def _levels(value: ir.Value, scale: ir.Value, zero: ir.Value, writer: Writer) -> ir.Value:
    """Quantize a tensor to floats that are whole numbers from 0 to 255."""
    steps = writer.add("Round", writer.add("Div", value, scale))
    levels = writer.add("Cast", writer.add("Add", steps, zero), to=_FLOAT)
    return writer.add("Clip", levels, np.float32(0), np.float32(255))


def _dequantize(node: ir.Node, writer: Writer) -> Replacement | None:
    """Write out a DQ node that reads neither a weight nor a Q node."""
    stored = inputs_of(node)[0]
    if constant_tensor(stored) is not None or op_of(stored.producer()).endswith("QuantizeLinear"):
        return None
    scale, zero = _scale_and_zero_point(node, writer)
    return [writer.add("Mul", writer.add("Sub", writer.add("Cast", stored, to=scale.dtype), zero), scale)]


def _scale_and_zero_point(node: ir.Node, writer: Writer) -> tuple[ir.Value, ir.Value]:
    """Return both as floats."""
    if not is_per_tensor(node):
        raise Declined("it has a scale for each channel")
    scale = inputs_of(node)[1]
    return scale, writer.add("Cast", input_at(node, 2) or np.uint8(0), to=scale.dtype)


_OTHER_FORMS = {
    "CastLike": _cast_like,
    "ConstantOfShape": _constant_of_shape,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "QuantizeLinear": _quantize,
}
_OPERATORS = MOVES_VALUES.union(
    READS_SHAPE_ONLY, CONTROL_FLOW, _BITWISE, _MAY_WRAP, _NEEDS_FLOATS, _STAYS_IN_RANGE, _OTHER_FORMS
)

RULE = Rule(name="uint8-operators", operators=_OPERATORS, rewrite=_rewrite)
