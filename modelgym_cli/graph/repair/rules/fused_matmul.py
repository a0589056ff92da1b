"""Splits ONNX Runtime's FusedMatMul into its steps.

before:  y = FusedMatMul<alpha, transA, transB, transBatchA, transBatchB>(a, b)
after:   y = MatMul(Transpose(a), Transpose(b)) * alpha
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of
from modelgym_cli.graph.repair.inference import float_type_of, rank_of
from modelgym_cli.graph.repair.rule import Replacement, Rule, Writer


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    left, right = inputs_of(node)
    result = writer.add("MatMul", _transposed(node, left, "A", writer), _transposed(node, right, "B", writer))
    alpha = node.attributes.get_float("alpha", 1.0)
    if alpha != 1:
        result = writer.add("Mul", result, np.array(alpha, float_type_of(result).numpy()))
    return [result]


def _transposed(node: ir.Node, operand: ir.Value, letter: str, writer: Writer) -> ir.Value:
    swaps_matrix = node.attributes.get_int(f"trans{letter}", 0)
    has_rows_first = node.attributes.get_int(f"transBatch{letter}", 0)
    if not swaps_matrix and not has_rows_first:
        return operand
    order = list(range(rank_of(operand, writer)))
    if len(order) < 2:
        return operand
    if has_rows_first:
        order = [*order[1:-1], order[0], order[-1]]
    if swaps_matrix:
        order[-2:] = order[-1], order[-2]
    return writer.add("Transpose", operand, perm=order)


# TransposeMatMul is its earlier name.
_OPERATORS = frozenset({"com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul"})
RULE = Rule(name="fused-matmul", operators=_OPERATORS, rewrite=_rewrite, needs_shapes=True)
