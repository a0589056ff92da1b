"""Copies a branch or a loop's body into the scope around it."""

import copy
from collections.abc import Sequence

import onnx_ir as ir

from modelgym_cli.graph.repair.rule import Writer

_COPIED = "mgym.copied"


def copy_out(
    subgraph: ir.Graph, owner: ir.Node, writer: Writer, arguments: Sequence[ir.Value]
) -> tuple[list[ir.Value], list[ir.Node]]:
    """Write a subgraph's nodes before the node that owns it, and return their results and the nodes."""
    _share_weights(subgraph, writer)
    clone = subgraph.clone(allow_outer_scope_values=True)
    given = dict(zip(clone.inputs, arguments, strict=True))
    given |= {each: writer.constant(each.const_value) for each in clone.outputs if each.const_value is not None}
    results = [given.get(value, value) for value in clone.outputs]
    clone.outputs.clear()
    for graph in clone.subgraphs():
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()]):
            value.name = writer.editor.fresh(f"{owner.name}/{value.name}")
    for node in clone.all_nodes():
        node.name = writer.editor.fresh(f"{owner.name}/{node.name}")
        for index, operand in enumerate(node.inputs):
            if operand in given:
                node.replace_input_with(index, given[operand])
        for value in node.outputs:
            value.name = value.name and writer.editor.fresh(f"{owner.name}/{value.name}")
            # An axis may have another size in each copy, whatever its name says.
            value.type, value.shape = copy.copy(value.type), None
    nodes = list(clone)
    clone.remove(nodes)
    owner.prepend(nodes)
    return results, nodes


def _share_weights(subgraph: ir.Graph, writer: Writer) -> None:
    """Move the subgraph's weights to the main graph, where every copy can read them."""
    for weight in subgraph.initializers.values():
        if weight.const_value is not None and weight.uses():
            shared = writer.constant(weight.const_value)
            for reader, index in list(weight.uses()):
                reader.replace_input_with(index, shared)


def mark_copied(subgraph: ir.Graph) -> None:
    """Note that a subgraph is on its way out, so that its nodes need no repair."""
    for node in subgraph.all_nodes():
        node.meta[_COPIED] = True


def is_copied(node: ir.Node) -> bool:
    """Return whether the node lies in such a subgraph."""
    return _COPIED in node.meta
