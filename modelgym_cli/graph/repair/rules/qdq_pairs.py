"""Brings each DQ node next to the Q node or the constant that it undoes, since TensorRT has no other 8-bit tensors.

before:  DQ(Cast(Q(x)))     DQ(MaxPool(Q(x)))            DQ(Gather(table, ids))        ArgMax(Q(x))
after:   DQ(Q(x))           DQ(Q(MaxPool(DQ(Q(x)))))     Gather(float table, ids)      ArgMax(DQ(Q(x)))

The second Q changes no value. It is there because a layer computes in 8 bits only if it reads a DQ.
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import MOVES_VALUES, constant_array, constant_tensor, input_at, inputs_of, op_of
from modelgym_cli.graph.repair.quantized import HAD_INTEGER_OPERATORS, float_weight, is_per_tensor
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

_QUANTIZERS = frozenset({"DynamicQuantizeLinear", "QuantizeLinear"})
# Each gives the same before DQ as after it.
_COMMUTES = MOVES_VALUES | {"Cast", "MaxPool", "Pad", "Resize"}
_HOLDS_ANY_BYTE = frozenset({ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.FLOAT16})


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    origin, path = _trace(inputs_of(node)[0])
    is_weight = constant_tensor(origin) is not None
    quantize = origin.producer()
    if not is_weight and op_of(quantize) not in _QUANTIZERS:
        return None
    if op_of(node) == "ArgMax":
        if quantize is None or not is_per_tensor(quantize):
            return None
        parameters = quantize.outputs[1:] or quantize.inputs[1:]
        values = _follow(path, writer.add("DequantizeLinear", origin, *parameters), writer)
        return [writer.add("ArgMax", values, **node.attributes)]

    parameters = [_folded(value, writer) for value in node.inputs[1:]]
    if not path and parameters == list(node.inputs[1:]):
        return None
    moves = [step for step in path if op_of(step.producer()) != "Cast"]
    _check_path(node, origin, path, writer)
    dequantized = writer.add("DequantizeLinear", origin, *parameters, **node.attributes)
    if not moves:
        return [dequantized]
    if not is_per_tensor(node):
        raise Declined("it has a scale for each channel, and the channels are moved before it")
    result = _follow(moves, dequantized, writer)
    if is_weight:
        dequantized.replace_all_uses_with(float_weight(origin, _producer(dequantized), writer))
    elif op_of(quantize) == "QuantizeLinear" and HAD_INTEGER_OPERATORS not in writer.editor.model.meta:
        result = _quantized_again(result, _producer(dequantized), writer)
    return [result]


def _quantized_again(value: ir.Value, dequantize: ir.Node, writer: Writer) -> ir.Value:
    stored, scale = inputs_of(dequantize)[:2]
    assert stored.dtype is not None
    zero = input_at(dequantize, 2) or writer.constant(np.zeros((), stored.dtype.numpy()))
    return writer.add("DequantizeLinear", writer.add("QuantizeLinear", value, scale, zero), scale, zero)


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def _trace(value: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
    """Return the tensor whose values these are, and each tensor that is made on the way from there."""
    path: list[ir.Value] = []
    # The second output of a MaxPool holds indices.
    while op_of(node := value.producer()) in _COMMUTES and (op_of(node) == "Split" or value.index() == 0):
        path.insert(0, value)
        value = inputs_of(_producer(value))[0]
    return value, path


def _check_path(dequantize: ir.Node, origin: ir.Value, path: list[ir.Value], writer: Writer) -> None:
    types = {inputs_of(dequantize)[0].dtype, *(step.dtype for step in path if step.dtype not in _HOLDS_ANY_BYTE)}
    if not types <= {origin.dtype, None}:
        raise Declined("a cast before it changes the values or their type")
    for node in map(_producer, path):
        interpolates = op_of(node) == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest"
        if interpolates and HAD_INTEGER_OPERATORS not in writer.editor.model.meta:
            raise Declined("a Resize before it interpolates in integers")


def _follow(path: list[ir.Value], dequantized: ir.Value, writer: Writer) -> ir.Value:
    """Do to the float tensor what the path does to the stored one."""
    stored = _producer(dequantized).inputs[0]
    assert stored is not None and stored.dtype is not None
    result = dequantized
    for step in path:
        node = _producer(step)
        if op_of(node) == "Cast":
            continue
        others = list(node.inputs[1:])
        if op_of(node) == "Pad" and node.attributes.get_string("mode", "constant") == "constant":
            fill = input_at(node, 2) or writer.constant(np.zeros((), stored.dtype.numpy()))
            others[1:2] = [_float_fill(fill, _producer(dequantized), writer)]
        outputs = writer.add_several(node.op_type, len(node.outputs), result, *others, **node.attributes)
        result = outputs[step.index() or 0]
    return result


def _float_fill(fill: ir.Value, dequantize: ir.Node, writer: Writer) -> ir.Value:
    """Dequantize what a Pad fills with. TensorRT refuses a DQ node of a constant there."""
    if all(value.const_value is not None for value in (fill, *inputs_of(dequantize)[1:])):
        return float_weight(fill, dequantize, writer)
    return writer.add("DequantizeLinear", fill, *dequantize.inputs[1:])


def _folded(value: ir.Value | None, writer: Writer) -> ir.Value | None:
    """Return a scale or a zero point as a constant. PyTorch writes some as `Cast(ConstantOfShape(shape))`."""
    node = None if value is None else value.producer()
    if node is None or op_of(node) not in ("Cast", "ConstantOfShape"):
        return value
    operand = constant_array(_folded(node.inputs[0], writer))
    if operand is None:
        return value
    if op_of(node) == "Cast":
        return writer.constant(operand.astype(ir.DataType(node.attributes["to"].as_int()).numpy()))
    fill = node.attributes.get_tensor("value", ir.tensor(np.float32(0)))
    return writer.constant(np.full(operand.tolist(), fill.numpy().reshape(())))


RULE = Rule(name="qdq-pairs", operators=frozenset({"ArgMax", "DequantizeLinear"}), rewrite=_rewrite)
