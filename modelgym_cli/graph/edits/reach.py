"""Follows tensors through the main graph, where a node also reads whatever its subgraphs do."""

from collections.abc import Iterable

import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """Return a node's branches or its body."""
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def reads_of(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, and the tensors from outside that its subgraphs use."""
    values = inputs_of(node)
    for graph in subgraphs_of(node):
        used = [*(value for inner in graph for value in reads_of(inner)), *graph.outputs]
        values += [value for value in used if value.graph is not graph]
    return values


def following(graph: ir.Graph, values: Iterable[ir.Value]) -> set[ir.Value]:
    """Return these tensors of a sorted graph, and all that are computed from them."""
    reached = set(values)
    for node in graph:
        if not reached.isdisjoint(reads_of(node)):
            reached.update(node.outputs)
    return reached


def discard(graph: ir.Graph, node: ir.Node) -> None:
    """Remove a node whose outputs nothing reads. What its subgraphs read no longer counts as used."""
    for subgraph in subgraphs_of(node):
        for inner in subgraph.all_nodes():
            for index in range(len(inner.inputs)):
                inner.replace_input_with(index, None)
    graph.remove(node, safe=True)


def drop_unused_inputs(graph: ir.Graph) -> None:
    """Remove the inputs that no node reads."""
    for value in list(graph.inputs):
        if not value.uses() and not value.is_graph_output():
            graph.inputs.remove(value)
