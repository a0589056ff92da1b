"""Leaves the activations of a file that computed in integers unrounded, and makes its weights floats.

before:  DQ(DynamicQuantizeLinear(x))     DQ(Q(x))               DQ(weight)
after:   x                                Clip(x, low, high)     a float weight

The Clip stays because quantizers drop a ReLU whose work the range does. `--precision` then applies as to any model.
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import constant_tensor, inputs_of, op_of
from modelgym_cli.graph.repair.quantized import HAD_INTEGER_OPERATORS, float_weight, scale_and_zero_point
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer
from modelgym_cli.tensors.feeds import Array

# The key under which a Q node keeps its clipped input, so that all its readers share one Clip.
_CLIPPED = "clipped"


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    stored = inputs_of(node)[0]
    quantize = stored.producer()
    if quantize is not None and op_of(quantize) == "DynamicQuantizeLinear":
        if tuple(node.inputs) != tuple(quantize.outputs):
            raise Declined("its scale or its zero point is not the one that was measured")
        return [quantize.inputs[0]]
    if HAD_INTEGER_OPERATORS not in writer.editor.model.meta:
        return None
    if constant_tensor(stored) is not None:
        return [float_weight(stored, node, writer)]
    if quantize is not None and op_of(quantize) == "QuantizeLinear":
        return [_unrounded(quantize, node, writer)]
    return None


def _unrounded(quantize: ir.Node, dequantize: ir.Node, writer: Writer) -> ir.Value:
    scale, zero = scale_and_zero_point(quantize)
    read_scale, read_zero = scale_and_zero_point(dequantize)
    if scale.size > 1 or read_scale.size > 1:
        raise Declined("an activation has a scale for each channel")
    if _CLIPPED not in quantize.meta:
        levels = np.iinfo(zero.dtype)
        low, high = (_times(level - zero.item(), scale) for level in (levels.min, levels.max))
        quantize.meta[_CLIPPED] = Writer(writer.editor, quantize).add("Clip", quantize.inputs[0], low, high)
    result: ir.Value = quantize.meta[_CLIPPED]
    if read_scale != scale:
        result = writer.add("Mul", result, (read_scale / scale).reshape(()))
    if read_zero != zero:
        result = writer.add("Add", result, _times(zero.item() - read_zero.item(), read_scale))
    return result


def _times(levels: int, scale: Array) -> Array:
    # NumPy 1 would give the product of an int and a scalar as float64.
    return np.asarray(levels * scale.item(), scale.dtype)


RULE = Rule(name="float-activations", operators=frozenset({"DequantizeLinear"}), rewrite=_rewrite, is_exact=False)
