"""Makes the variants of a file with integer operators by which its repair is judged."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import Editor, constant_array, input_at, inputs_of, op_of
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.repair.registry import repair
from modelgym_cli.graph.repair.rule import Writer
from modelgym_cli.graph.repair.rules import float_activations, integer_operators, qdq_pairs
from modelgym_cli.graph.source import Source

_ROUNDING_KEPT = (integer_operators.RULE.name, qdq_pairs.RULE.name)
_COMPUTE_IN_INTEGERS = integer_operators.INTEGER_OPERATORS | {"DynamicQuantizeLinear"}
# The positions of each operator's weight and of that weight's zero point.
_WEIGHT_AND_ZERO_POINT = {
    "DynamicQuantizeMatMul": (1, 3),
    "MatMulInteger": (1, 3),
    "MatMulIntegerToFloat": (1, 5),
    "QAttention": (1, 7),
    "QGemm": (3, 5),
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
}


def computes_in_integers(model: ir.Model) -> bool:
    """Return whether the model is dynamically quantized, or in the QOperator format."""
    return any(op_of(node) in _COMPUTE_IN_INTEGERS for node in model.graph.all_nodes())


def unrounded(source: Source) -> Source:
    """Return the source with its 8-bit weights' values and float activations. Any other is returned as it is."""
    if not computes_in_integers(source.model):
        return source
    model = source.clone().model
    normalize(model)
    repair(model, (*_ROUNDING_KEPT, float_activations.RULE.name))
    return replace(source, model=model)


def with_float_operators(source: Source) -> ir.Model:
    """Return the model as float operators between Q/DQ nodes, which round as the file does."""
    model = source.clone().model
    normalize(model)
    repair(model, _ROUNDING_KEPT)
    return model


def dither(model: ir.Model, seed: int) -> None:
    """Add up to half a step of noise before each Q node, so that every run has rounding errors of its own."""
    editor = Editor(model)
    for index, node in enumerate(list(model.graph.all_nodes())):
        writer = Writer(editor, node)
        if op_of(node) == "DynamicQuantizeLinear":
            step = writer.add_several("DynamicQuantizeLinear", 3, node.inputs[0])[1]
        elif op_of(node) == "QuantizeLinear":
            step = writer.add("ReduceMin", node.inputs[1], keepdims=0)
        else:
            continue
        noise = writer.add("RandomUniformLike", node.inputs[0], low=-0.5, high=0.5, seed=float(seed % 2**20 + index))
        node.replace_input_with(0, writer.add("Add", node.inputs[0], writer.add("Mul", noise, step)))


def make_weights_unsigned(model: ir.Model) -> None:
    """Add 128 to the int8 weights of uint8 activations, and to their zero points, which changes no result.

    On an x86 CPU without VNNI, ONNX Runtime sums such products in 16 bits, where they saturate.
    """
    editor = Editor(model)
    for node in model.graph.all_nodes():
        if node.op_type not in _WEIGHT_AND_ZERO_POINT:
            continue
        positions = _WEIGHT_AND_ZERO_POINT[node.op_type]
        # The type of an activation is unknown after one of ONNX Runtime's operators, but its zero point has it too.
        activation = [inputs_of(node)[0], input_at(node, 2)]
        if any(value is not None and value.dtype == ir.DataType.INT8 for value in activation):
            continue
        arrays = [constant_array(input_at(node, position)) for position in positions]
        signed = [array for array in arrays if array is not None and array.dtype == np.int8]
        if len(signed) == len(positions):
            for position, array in zip(positions, signed, strict=True):
                shifted = np.asarray(array.astype(np.int16) + 128, np.uint8)
                node.replace_input_with(position, editor.constant(f"{node.name}.unsigned", shifted))
