"""Moves each bias into its product, so that later passes see one node."""

from modelgym_cli.graph.editing import inputs_of, op_of
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.graph.speed.linear import as_linear, is_row_of


def fold_biases(context: RewriteContext) -> None:
    for node in context.nodes("MatMul"):
        linear, result = as_linear(node), node.outputs[0]
        add = context.only_user(result)
        if linear is None or add is None or op_of(add) != "Add" or len(context.dims(result) or ()) != 2:
            continue
        bias = inputs_of(add)[add.inputs[0] is result]
        if is_row_of(bias, linear.width) and context.may_change(node, add):
            node.op_type = "Gemm"
            node.resize_inputs(3)
            node.replace_input_with(2, bias)
            context.supersede(add.outputs[0], result)
            context.applied += 1
