"""Unpacks the 2, 4 or 8-bit weights of ONNX Runtime's MatMulNBits, which have a scale for each block of inputs.

before:  y = MatMulNBits(x, packed, scales, zero points, , bias)
after:   y = MatMul(x, float weight) + bias
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import constant_tensor, input_at, lazy_tensor
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer
from modelgym_cli.tensors.feeds import Array


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    inputs, outputs, block_size = (node.attributes[name].as_int() for name in ("K", "N", "block_size"))
    bits = node.attributes.get_int("bits", 4)
    packed, scales, zeros = (constant_tensor(input_at(node, index)) for index in (1, 2, 3))
    if packed is None or scales is None or (zeros is None and input_at(node, 3) is not None):
        raise Declined("its weight is not constant")
    if input_at(node, 4) is not None:
        raise Declined("its inputs are assigned to blocks by an index")
    if bits not in (2, 4, 8):
        raise Declined(f"its weights have {bits} bits")

    def dequantized() -> Array:
        steps = _unpack(packed.numpy().reshape(outputs, -1), bits).reshape(outputs, -1, block_size).astype(np.float32)
        if zeros is None:
            steps -= 2 ** (bits - 1)
        else:
            by_output = zeros.numpy().reshape(outputs, -1)
            # Zero points are packed as the weights are, unless they are floats.
            by_block = _unpack(by_output, bits) if zeros.dtype == ir.DataType.UINT8 else by_output
            steps -= by_block[:, : steps.shape[1], None]
        steps *= scales.numpy().reshape(outputs, -1, 1)
        return np.ascontiguousarray(steps.reshape(outputs, -1)[:, :inputs].T)

    weight = writer.constant(lazy_tensor(dequantized, scales.dtype, (inputs, outputs)))
    product = writer.add("MatMul", node.inputs[0], weight)
    bias = input_at(node, 5)
    return [product if bias is None else writer.add("Add", product, bias)]


def _unpack(rows: Array, bits: int) -> Array:
    """Give each value a byte of its own. The first of a byte is in its lowest bits."""
    values = (rows[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.reshape(values, (len(rows), -1))


RULE = Rule(name="block-weights", operators=frozenset({"com.microsoft::MatMulNBits"}), rewrite=_rewrite)
