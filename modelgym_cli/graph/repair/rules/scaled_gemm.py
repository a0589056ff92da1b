"""Takes alpha and beta out of a Gemm, since older parsers make them fp32 whatever the Gemm's type.

before:  y = Gemm<alpha, beta>(a, b, c)
after:   y = Gemm(a, b) * alpha + c * beta
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import input_at
from modelgym_cli.graph.repair.inference import float_type_of
from modelgym_cli.graph.repair.rule import Replacement, Rule, Writer


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    bias = input_at(node, 2)
    alpha = node.attributes.get_float("alpha", 1.0)
    beta = node.attributes.get_float("beta", 1.0)
    if alpha == 1 and (beta == 1 or bias is None):
        return None
    dtype = float_type_of(node.outputs[0])
    transposes = {name: each for name, each in node.attributes.items() if name.startswith("trans")}
    result = _scaled(writer.add("Gemm", *node.inputs[:2], **transposes), alpha, dtype, writer)
    if bias is not None and beta != 0:
        result = writer.add("Add", result, _scaled(bias, beta, dtype, writer))
    return [result]


def _scaled(value: ir.Value, factor: float, dtype: ir.DataType, writer: Writer) -> ir.Value:
    if factor == 1:
        return value
    if dtype.bitwidth > 16:
        return writer.add("Mul", value, np.array(factor, dtype.numpy()))
    # The factor is fp32 in the file, and 16 bits could round it to nothing.
    wide = writer.add("Cast", value, to=int(ir.DataType.FLOAT))
    return writer.add("Cast", writer.add("Mul", wide, np.array(factor, np.float32)), to=int(dtype))


RULE = Rule(name="scaled-gemm", operators=frozenset({"Gemm"}), rewrite=_rewrite)
