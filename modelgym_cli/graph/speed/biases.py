"""Moves each bias into its MatMul, so that later passes see one node.

Before:  y = MatMul(x, weight) + bias
After:   y = Gemm(x, weight, bias)
"""

from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.linear import as_linear, is_bias_for, set_bias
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
        if not context.may_change(matmul, add):
            context.decline(PROTECTED)
            continue
        set_bias(matmul, found[_BIAS])
        context.supersede(add.outputs[0], result)
        context.applied += 1
