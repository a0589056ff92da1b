"""Holds what the rules for quantized files share."""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import constant_array, constant_tensor, input_at, inputs_of, lazy_tensor
from modelgym_cli.graph.repair.rule import Declined, Writer
from modelgym_cli.tensors.feeds import Array

# The key, in a model's `meta`, which says that its file computed in integers. No Q/DQ of such a model is kept.
HAD_INTEGER_OPERATORS = "had_integer_operators"


def is_per_tensor(node: ir.Node) -> bool:
    """Return whether a Q or DQ node has a single scale."""
    shape = inputs_of(node)[1].shape
    return shape is not None and all(size == 1 for size in shape)


def scale_and_zero_point(node: ir.Node) -> tuple[Array, Array]:
    """Read a Q or DQ node's constants. A zero point that is left out is 0."""
    scale = constant_array(node.inputs[1])
    zero = np.zeros((), np.uint8) if input_at(node, 2) is None else constant_array(node.inputs[2])
    if scale is None or zero is None:
        raise Declined("its scale or its zero point is not constant")
    if node.attributes.get_int("block_size", 0):
        raise Declined("its scales are in blocks")
    return scale, zero


def float_weight(stored: ir.Value, dequantize: ir.Node, writer: Writer) -> ir.Value:
    """Add the constant that this DQ node would make of a stored one."""
    tensor = constant_tensor(stored)
    assert tensor is not None
    scale, zero = scale_and_zero_point(dequantize)
    shape = [1] * len(tensor.shape)
    if scale.size > 1:
        shape[dequantize.attributes.get_int("axis", 1)] = -1

    def dequantized() -> Array:
        steps = tensor.numpy().astype(np.float32) - zero.astype(np.float32).reshape(shape)
        return np.asarray(steps * scale.reshape(shape))

    return writer.constant(lazy_tensor(dequantized, ir.DataType.from_numpy(scale.dtype), tensor.shape.numpy()))
