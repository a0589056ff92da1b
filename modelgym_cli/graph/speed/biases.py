"""Moves each bias into its MatMul, so that later passes see one node.

Before:  y = MatMul(x, weight) + bias
After:   y = Gemm(x, weight, bias)
"""

import onnx_ir as ir

from modelgym_cli.graph.analysis.dataflow import precedes_layer
from modelgym_cli.graph.analysis.folding import (
    LEAVES_FP16_RANGE,
    SWAMPS_RESULT,
    channel_norms,
    overflows_fp16,
    swamps,
)
from modelgym_cli.graph.editing import constant_array
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.linear import Linear, as_linear, is_bias_for, set_bias
from modelgym_cli.graph.speed.patterns import constant, match, op

_MATMUL = op("MatMul")
_BIAS = constant()
_BIASED = op("Add", _MATMUL, _BIAS, commutes=True)


def fold_biases(context: RewriteContext) -> None:
    """Fold the bias of each linear layer whose input is 2-D, as Gemm requires."""
    for matmul in context.nodes("MatMul"):
        result = matmul.outputs[0]
        linear = as_linear(matmul)
        add = context.only_user(result)
        if linear is None or add is None or context.rank(result) != 2:
            continue
        found = match(_BIASED, add.outputs[0])
        if found is None or not is_bias_for(linear, found[_BIAS]):
            continue
        if reason := _skip_reason(context, linear, add, found[_BIAS]):
            context.decline(reason)
            continue
        set_bias(matmul, found[_BIAS])
        context.supersede(add.outputs[0], result)
        context.applied += 1


def _skip_reason(context: RewriteContext, linear: Linear, add: ir.Node, bias: ir.Value) -> str | None:
    if not context.may_change(linear.node, add):
        return PROTECTED
    # Left apart, the Add can stay in fp32 without the MatMul.
    offset = constant_array(bias)
    assert offset is not None
    if overflows_fp16(offset):
        return LEAVES_FP16_RANGE
    if not precedes_layer(add.outputs[0]) and swamps(offset, channel_norms(linear.read_weight(), 1)):
        return SWAMPS_RESULT
    return None
