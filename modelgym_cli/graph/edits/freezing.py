"""Turns inputs into constants, and replaces each If that they decide with the branch that it takes."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from modelgym_cli.graph.editing import MOVES_VALUES, Editor, constant_tensor, inputs_of, op_of, opset_of
from modelgym_cli.graph.edits.reach import discard, subgraphs_of
from modelgym_cli.tensors.feeds import Array

_LOGIC = {"And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Where", "Xor"}
_ARITHMETIC = {"Abs", "Add", "Ceil", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Pow", "Round", "Sub"}
_SUMMARIES = {"ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Shape", "Size"}
# What conditions and sizes are computed with. None of these makes much of a little.
_FOLDED = (MOVES_VALUES - {"Dropout", "Expand", "Tile"}) | _LOGIC | _ARITHMETIC | _SUMMARIES | {"Cast", "Concat"}
_MOST_ELEMENTS = 1024


def freeze(model: ir.Model, values: Mapping[str, Array]) -> None:
    """Give these inputs of a normalized model their values for good.

    before:  y = If(Equal(rate, 16000), then: Relu(x), else: Neg(x))
    after:   y = Identity(Relu(x)), for a rate of 16000
    """
    known = {}
    for value in [value for value in model.graph.inputs if value.name in values]:
        known[value] = values[value.name or ""]
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(known[value], name=value.name)
        value.shape = ir.Shape(known[value].shape)
        model.graph.register_initializer(value)
    _fold(model, model.graph, known)


def _fold(model: ir.Model, graph: ir.Graph, known: dict[ir.Value, Array]) -> None:
    """Work out the small tensors that follow from the `known` ones, and take the branches that those decide."""
    for node in list(graph):
        if op_of(node) == "If" and (condition := inputs_of(node)[0]) in known:
            branch = node.attributes["then_branch" if known[condition].item() else "else_branch"].as_graph()
            _fold(model, branch, known)
            _inline(model, node, branch, known)
        elif results := _evaluate(model, node, known):
            for value, array in zip(node.outputs, results, strict=True):
                known[value] = array
                # The node stays for a graph that gives its result, and is otherwise left unused.
                constant = Editor(model).constant(f"{value.name}/frozen", array)
                known[constant] = array
                for user, index in value.uses():
                    user.replace_input_with(index, constant)
        else:
            for subgraph in subgraphs_of(node):
                _fold(model, subgraph, known)


def _evaluate(model: ir.Model, node: ir.Node, known: Mapping[ir.Value, Array]) -> list[Array]:
    """Return the node's results, or none unless it reads a known tensor and otherwise only small constants."""
    operands = inputs_of(node)
    if op_of(node) not in _FOLDED or not any(value in known for value in operands):
        return []
    feed: dict[str, Array | None] = {"": None}
    for value in operands:
        tensor = known[value] if value in known else constant_tensor(value)
        if tensor is None or tensor.size > _MOST_ELEMENTS:
            return []
        feed[value.name or ""] = np.asarray(tensor)
    evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset_of(model)})
    try:
        return [np.asarray(result) for result in evaluator.run(None, feed)]
    except (IndexError, ValueError, TypeError):
        # The node may be in a branch that these values never reach.
        return []


def _defined_in(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def _inline(model: ir.Model, node: ir.Node, branch: ir.Graph, known: dict[ir.Value, Array]) -> None:
    """Put a branch in its If's place. Its tensors keep their names, unless the rest of the model has the same."""
    graph = node.graph
    assert graph is not None
    editor = Editor(model)
    results, nodes, weights = list(branch.outputs), list(branch), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    scopes = [
        model.graph,
        *(each for each in model.graph.subgraphs() if all(each is not own for own in subgraphs_of(node))),
    ]
    taken = {value.name for scope in scopes for value in _defined_in(scope)}
    for value in [*weights, *(value for inner in nodes for value in inner.outputs)]:
        if value.name and value.name in taken:
            value.name = editor.fresh(value.name)
    for weight in weights:
        model.graph.register_initializer(weight)
    graph.insert_before(node, nodes)
    for old, result in zip(node.outputs, results, strict=True):
        new = ir.Value(name=old.name, type=old.type, shape=old.shape)
        node.prepend(ir.node("Identity", [result], outputs=[new], name=editor.fresh(f"{node.name}/Identity")))
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        if result in known:
            known[new] = known[result]
        elif (tensor := constant_tensor(result)) is not None and tensor.size <= _MOST_ELEMENTS:
            known[new] = tensor.numpy()
    discard(graph, node)
