"""Moves each bias into its product, so that later passes see one node."""

from modelgym_cli.graph.editing import inputs_of, op_of
from modelgym_cli.graph.speed.context import Workbench
from modelgym_cli.graph.speed.linear import as_linear, is_row_of


def fold_biases(bench: Workbench) -> None:
    for node in bench.nodes("MatMul"):
        linear, result = as_linear(node), node.outputs[0]
        add = bench.only_user(result)
        if linear is None or add is None or op_of(add) != "Add" or len(bench.dims(result) or ()) != 2:
            continue
        bias = inputs_of(add)[add.inputs[0] is result]
        if is_row_of(bias, linear.width) and bench.may_change(node, add):
            node.op_type = "Gemm"
            node.resize_inputs(3)
            node.replace_input_with(2, bias)
            bench.supersede(add.outputs[0], result)
            bench.applied += 1
