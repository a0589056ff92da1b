"""Puts the branch that an If takes on one input in the If's place, so that its nodes can be probed and nudged.

before:  y = If(c) { a = Greater(x, 0) } else { b = Less(x, 0) }
after:   a = Greater(x, 0), y = Identity(a)                         where c is true
"""

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from modelgym_cli.graph.analysis.decisions import may_decide
from modelgym_cli.graph.editing import op_of


def deciding_ifs(model: ir.Model) -> list[ir.Node]:
    """Return the main graph's Ifs that have a threshold, a rounding or a ranking in a branch."""
    return [
        node
        for node in model.graph
        if op_of(node) == "If" and any(any(map(may_decide, each.as_graph())) for each in node.attributes.values())
    ]


def take_branches(model: ir.Model, conditions: tuple[bool, ...]) -> None:
    """Replace each of `deciding_ifs` with the branch that its condition picks."""
    for node, condition in zip(deciding_ifs(model), conditions, strict=True):
        branch = node.attributes["then_branch" if condition else "else_branch"].as_graph()
        results = [ir.node("Identity", [value]) for value in branch.outputs]
        branch.outputs.clear()
        for name in list(branch.initializers):
            weight = branch.initializers.pop(name)
            weight.name = f"{node.outputs[0].name}/{name}"
            model.graph.register_initializer(weight)
        nodes = list(branch)
        branch.remove(nodes)
        new_outputs = [result.outputs[0] for result in results]
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], nodes + results, node.outputs, new_outputs)
    if conditions:
        NameFixPass()(model)
