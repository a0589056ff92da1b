"""Takes the branch of an If that static shapes decide, where the branches' results differ in rank.

before:  y = If(Equal(Size(Shape(x)), 0), then: Reshape(x, [-1]), else: Identity(x))
after:   y = Identity(x)

PyTorch's older exporter writes these around `scatter_reduce` and `squeeze`. Nothing after one has a known rank.
"""

import onnx_ir as ir

from modelgym_cli.graph.repair.known import known_to
from modelgym_cli.graph.repair.rule import Replacement, Rule, Writer
from modelgym_cli.graph.repair.subgraphs import copy_out, is_copied, mark_copied


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    branches = [node.attributes[name].as_graph() for name in ("else_branch", "then_branch")]
    ranks = [[None if each.shape is None else len(each.shape) for each in graph.outputs] for graph in branches]
    if is_copied(node) or (ranks[0] == ranks[1] and None not in ranks[0]):
        return None
    condition = known_to(writer).integers(node.inputs[0])
    if condition is None:
        return None
    results = copy_out(branches[condition[0]], node, writer, [])[0]
    # The exporter may have declared the shape that the other branch gives.
    for output in node.outputs:
        output.shape = None
    for branch in branches:
        mark_copied(branch)
    return results


RULE = Rule(name="decided-if", operators=frozenset({"If"}), rewrite=_rewrite)
