"""Writes the integer operators of ONNX Runtime's quantizers as float operators between Q/DQ nodes.

before:  y = QLinearConv(x, w)              y = Cast(MatMulInteger(x, w)) * (x_scale * w_scale)
after:   y = Q(Conv(DQ(x), DQ(w)))          y = MatMul(DQ(x), DQ(w))

Every activation is still rounded as the file has it. `float_activations` then drops that.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import constant_array, constant_tensor, input_at, inputs_of, lazy_tensor, op_of
from modelgym_cli.graph.repair.quantized import HAD_INTEGER_OPERATORS
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer
from modelgym_cli.tensors.feeds import Array

_MICROSOFT = "com.microsoft"
# These give an int32 sum, which later nodes scale. Each has its float operator, and the axis of its weight's channels.
_UNSCALED = {"ConvInteger": ("Conv", 0), "MatMulInteger": ("MatMul", -1)}


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    op = op_of(node)
    if op in _UNSCALED:
        if node.outputs[0].is_graph_output() or not all(map(_is_rescaling_cast, node.outputs[0].consumers())):
            raise Declined("its int32 result is not just cast to float and multiplied by its two operands' scales")
        return None
    replacement = _rescaled(node, writer) if op == "Mul" else _FORMS[op](node, writer)
    if replacement is not None:
        writer.editor.model.meta[HAD_INTEGER_OPERATORS] = True
    return replacement


def _dequantize(
    writer: Writer, stored: ir.Value | None, scale: ir.Value | None, zero: ir.Value | None, axis: int | None = None
) -> ir.Value:
    """Add a DQ node. It may have a scale for each channel if their `axis` is given."""
    scales = constant_array(scale)
    if scales is None or scales.size == 1:
        return writer.add("DequantizeLinear", stored, scale, zero)
    if axis is None or scales.size != max(scales.shape):
        raise Declined("it has several scales that are not one for each output channel of a weight")
    zeros = constant_array(zero)
    if zeros is None and zero is not None:
        raise Declined("its weight's zero point is not constant")
    per_channel = None if zeros is None else np.resize(zeros, scales.size)
    return writer.add("DequantizeLinear", stored, scales.ravel(), per_channel, axis=axis)


def _operand(node: ir.Node, writer: Writer, first: int, axis: int | None = None) -> ir.Value:
    """Dequantize the input at `first`, whose scale and zero point follow it."""
    return _dequantize(writer, node.inputs[first], node.inputs[first + 1], input_at(node, first + 2), axis)


def _quantize(node: ir.Node, writer: Writer, result: ir.Value, scale_at: int) -> Replacement:
    zero = input_at(node, scale_at + 1)
    if zero is None:
        # The result then has the type of the first operand.
        dtype = (input_at(node, 2) or inputs_of(node)[0]).dtype
        if dtype is None:
            raise Declined("neither a zero point nor a type says whether its result is signed")
        zero = writer.constant(np.zeros((), dtype.numpy()))
    return [writer.add("QuantizeLinear", result, node.inputs[scale_at], zero)]


def _rounded(writer: Writer, activation: ir.Value | None) -> ir.Value:
    """Round an activation as the operators do that quantize it themselves."""
    return writer.add("DequantizeLinear", *writer.add_several("DynamicQuantizeLinear", 3, activation))


def _bias(node: ir.Node, writer: Writer, position: int) -> ir.Value | None:
    """Dequantize an int32 bias, whose scale is the product of the two operands'."""
    if input_at(node, position) is None:
        return None
    stored, first, second = (constant_array(node.inputs[index]) for index in (position, 1, 4))
    if stored is None or first is None or second is None:
        raise Declined("its bias or a scale is not constant")
    return writer.constant((stored * (first * second).ravel()).astype(first.dtype))


def _attributes(node: ir.Node, *dropped: str) -> dict[str, Any]:
    return {name: attribute for name, attribute in node.attributes.items() if name not in dropped}


# Dynamic quantization


def _is_rescaling_cast(cast: ir.Node) -> bool:
    result = cast.outputs[0]
    return op_of(cast) == "Cast" and not result.is_graph_output() and all(map(_integer_layer, result.consumers()))


def _integer_layer(mul: ir.Node) -> tuple[ir.Node, list[ir.Value]] | None:
    """Return the layer and the two scales, if the node is `Cast(layer) * (scale * scale)`."""
    if op_of(mul) != "Mul":
        return None
    producers = [value.producer() for value in inputs_of(mul)]
    for cast, scales in (producers, producers[::-1]):
        if cast is not None and scales is not None and (op_of(cast), op_of(scales)) == ("Cast", "Mul"):
            layer = inputs_of(cast)[0].producer()
            if layer is not None and op_of(layer) in _UNSCALED:
                return layer, inputs_of(scales)
    return None


def _rescaled(mul: ir.Node, writer: Writer) -> Replacement | None:
    found = _integer_layer(mul)
    if found is None:
        return None
    layer, scales = found
    # An operand's scale comes from the node that makes its zero point.
    zero = input_at(layer, 2)
    if zero is not None and scales[1].producer() is zero.producer() is not scales[0].producer():
        scales.reverse()
    op, axis = _UNSCALED[op_of(layer)]
    activation = _dequantize(writer, layer.inputs[0], scales[0], zero)
    weight = _dequantize(writer, layer.inputs[1], scales[1], input_at(layer, 3), axis)
    return [writer.add(op, activation, weight, **layer.attributes)]


def _dynamic_matmul(node: ir.Node, writer: Writer) -> Replacement:
    product = writer.add("MatMul", _rounded(writer, node.inputs[0]), _operand(node, writer, 1, axis=-1))
    bias = input_at(node, 4)
    return [product if bias is None else writer.add("Add", product, bias)]


def _matmul_to_float(node: ir.Node, writer: Writer) -> Replacement:
    activation = _dequantize(writer, node.inputs[0], node.inputs[2], input_at(node, 4))
    weight = _dequantize(writer, node.inputs[1], node.inputs[3], input_at(node, 5), axis=-1)
    product = writer.add("MatMul", activation, weight)
    bias = input_at(node, 6)
    return [product if bias is None else writer.add("Add", product, bias)]


def _lstm(node: ir.Node, writer: Writer) -> Replacement:
    weights = [_lstm_weight(node, writer, 1, scale_at=8), _lstm_weight(node, writer, 2, scale_at=10)]
    operands = [_rounded(writer, node.inputs[0]), *weights, *node.inputs[3:8]]
    return writer.add_several("LSTM", len(node.outputs), *operands, **node.attributes)


def _lstm_weight(node: ir.Node, writer: Writer, position: int, scale_at: int) -> ir.Value:
    """The file holds it transposed, with a scale for each direction or for each direction's channels."""
    stored = constant_tensor(node.inputs[position])
    scale, zero = constant_array(node.inputs[scale_at]), constant_array(node.inputs[scale_at + 1])
    if stored is None or scale is None or zero is None:
        raise Declined("its weights are not constant")
    directions, inputs, gates = stored.shape.numpy()

    def dequantized() -> Array:
        steps = stored.numpy().transpose(0, 2, 1).astype(np.float32) - zero.reshape(directions, -1, 1)
        return np.asarray(steps * scale.reshape(directions, -1, 1))

    return writer.constant(lazy_tensor(dequantized, ir.DataType.FLOAT, (directions, gates, inputs)))


def _attention(node: ir.Node, writer: Writer) -> Replacement:
    activation = _dequantize(writer, node.inputs[0], node.inputs[3], input_at(node, 6))
    weight = _dequantize(writer, node.inputs[1], node.inputs[4], input_at(node, 7), axis=-1)
    operands = [activation, weight, node.inputs[2], input_at(node, 5), input_at(node, 8)]
    return _fused(node, writer, "Attention", operands)


def _embeddings(node: ir.Node, writer: Writer) -> Replacement:
    # The three tables, gamma and beta have their scales 6 inputs further on, and their zero points 11.
    weights: list[ir.Value | None] = []
    for index in range(2, 7):
        stored, scale, zero = (node.inputs[index + offset] for offset in (0, 6, 11))
        weights.append(None if stored is None else _dequantize(writer, stored, scale, zero))
    return _fused(node, writer, "EmbedLayerNormalization", [*node.inputs[:2], *weights, node.inputs[7]])


def _fused(node: ir.Node, writer: Writer, op: str, operands: list[ir.Value | None]) -> Replacement:
    """Add ONNX Runtime's float operator, which has a rule of its own."""
    outputs = writer.add_several(op, len(node.outputs), *operands, **node.attributes)
    added = outputs[0].producer()
    assert added is not None
    added.domain = _MICROSOFT
    return outputs


# The QOperator format


def _conv(node: ir.Node, writer: Writer) -> Replacement:
    operands = [_operand(node, writer, 0), _operand(node, writer, 3, axis=0), _bias(node, writer, 8)]
    return _quantize(node, writer, writer.add("Conv", *operands, **node.attributes), scale_at=6)


def _gemm(node: ir.Node, writer: Writer) -> Replacement:
    axis = 0 if node.attributes.get_int("transB", 0) else 1
    operands = [_operand(node, writer, 0), _operand(node, writer, 3, axis), _bias(node, writer, 6)]
    # The bias joins the integer sum, so alpha scales it too.
    alpha = node.attributes.get_float("alpha", 1.0)
    result = writer.add("Gemm", *operands, beta=alpha, **node.attributes)
    return [result] if input_at(node, 7) is None else _quantize(node, writer, result, scale_at=7)


def _binary(node: ir.Node, writer: Writer) -> Replacement:
    op = node.op_type.removeprefix("QLinear")
    result = writer.add(op, _operand(node, writer, 0), _operand(node, writer, 3, axis=-1))
    return _quantize(node, writer, result, scale_at=6)


def _unary(node: ir.Node, writer: Writer) -> Replacement:
    if node.attributes.get_int("channels_last", 0):
        raise Declined("its channels come last")
    op = node.op_type.removeprefix("QLinear")
    result = writer.add(op, _operand(node, writer, 0), **_attributes(node, "channels_last"))
    return _quantize(node, writer, result, scale_at=3)


def _softmax(node: ir.Node, writer: Writer) -> Replacement:
    scores = _operand(node, writer, 0)
    axis = node.attributes.get_int("axis", -1)
    if node.attributes.get_int("opset", 13) >= 13 or axis == -1:
        result = writer.add("Softmax", scores, axis=axis)
    else:
        # Before opset 13, Softmax took all the axes from `axis` on as one.
        flat = writer.add("Softmax", writer.add("Flatten", scores, axis=axis), axis=-1)
        result = writer.add("Reshape", flat, writer.add("Shape", scores))
    return _quantize(node, writer, result, scale_at=3)


def _concat(node: ir.Node, writer: Writer) -> Replacement:
    parts = [_operand(node, writer, first) for first in range(2, len(node.inputs), 3)]
    return _quantize(node, writer, writer.add("Concat", *parts, **node.attributes), scale_at=0)


def _where(node: ir.Node, writer: Writer) -> Replacement:
    result = writer.add("Where", node.inputs[0], _operand(node, writer, 1), _operand(node, writer, 4))
    return _quantize(node, writer, result, scale_at=7)


_FORMS: dict[str, Callable[[ir.Node, Writer], Replacement]] = {
    "QLinearConv": _conv,
    "QLinearMatMul": _binary,
    f"{_MICROSOFT}::DynamicQuantizeLSTM": _lstm,
    f"{_MICROSOFT}::DynamicQuantizeMatMul": _dynamic_matmul,
    f"{_MICROSOFT}::MatMulIntegerToFloat": _matmul_to_float,
    f"{_MICROSOFT}::QAttention": _attention,
    f"{_MICROSOFT}::QEmbedLayerNormalization": _embeddings,
    f"{_MICROSOFT}::QGemm": _gemm,
    f"{_MICROSOFT}::QLinearAdd": _binary,
    f"{_MICROSOFT}::QLinearAveragePool": _unary,
    f"{_MICROSOFT}::QLinearConcat": _concat,
    f"{_MICROSOFT}::QLinearGlobalAveragePool": _unary,
    f"{_MICROSOFT}::QLinearLeakyRelu": _unary,
    f"{_MICROSOFT}::QLinearMul": _binary,
    f"{_MICROSOFT}::QLinearSigmoid": _unary,
    f"{_MICROSOFT}::QLinearSoftmax": _softmax,
    f"{_MICROSOFT}::QLinearWhere": _where,
}
INTEGER_OPERATORS = frozenset({*_FORMS, *_UNSCALED})

RULE = Rule(name="integer-operators", operators=INTEGER_OPERATORS | {"Mul"}, rewrite=_rewrite)
