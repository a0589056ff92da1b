"""Ends a model at tensors of the user's choice, and chooses such tensors to leave given nodes out."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from modelgym_cli.errors import InputError, choices_hint, listing
from modelgym_cli.graph.editing import MATMULS_AND_CONVS, READS_SHAPE_ONLY, all_values, op_of
from modelgym_cli.graph.edits.reach import discard, following, reads_of
from modelgym_cli.graph.repair.normalize import remove_unused

# A cut at more tensors than this is moved up, if that makes it narrower.
_FEW_TENSORS = 3


def cut(model: ir.Model, names: Sequence[str]) -> None:
    """Make these tensors of a normalized model its outputs, in place of the outputs that follow from them."""
    made = {value.name or "": value for node in model.graph for value in node.outputs if value.name}
    for name in names:
        if name not in made:
            raise _no_such_tensor(model, name, made)
        if not isinstance(made[name].type, ir.TensorType):
            raise InputError(
                f"Cannot cut at '{name}': it is not a tensor of a known type.",
                "Cut before the node that makes it, or state its type in the file.",
            )
    ends = [made[name] for name in names]
    replaced = following(model.graph, ends)
    set_outputs(model, [*(value for value in model.graph.outputs if value not in replaced), *ends])


def set_outputs(model: ir.Model, outputs: Sequence[ir.Value]) -> None:
    """Give the model these outputs, and remove what they do not need."""
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)
    for node in reversed(list(model.graph)):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            discard(model.graph, node)
    remove_unused(model)


def _no_such_tensor(model: ir.Model, name: str, made: Collection[str]) -> InputError:
    refusal = f"Cannot cut at '{name}'"
    for value in all_values(model):
        if value.name != name:
            continue
        if value.graph is model.graph or value.is_initializer():
            return InputError(f"{refusal}: it is an input or a constant.", "Name a tensor that a node computes.")
        return InputError(
            f"{refusal}: it is inside an If or a loop.", "Cut before that node, or --freeze the If's condition."
        )
    for node in model.graph:
        if node.name == name:
            outputs = listing(value.name for value in node.outputs)
            return InputError(f"{refusal}: that is a node, and not a tensor.", f"Its outputs: {outputs}.")
    return InputError(f"{refusal}: the model has no such tensor.", choices_hint(name, reversed([*made]), "Tensors"))


def cut_before(model: ir.Model, nodes: Iterable[ir.Node]) -> list[str]:
    """Return the tensors to cut at so that these nodes of the main graph go. There are none if nothing would stay."""
    graph = model.graph
    lost = following(graph, (value for node in nodes for value in node.outputs))
    place = _places_of_activations(graph)
    read = {value for node in graph if not lost.isdisjoint(node.outputs) for value in reads_of(node)}
    ends = {value for value in read - lost if value in place}
    ends -= _easily_made_from(ends, graph, place)
    if len(ends) > _FEW_TENSORS:
        ends = _narrowest_above(ends, place)
        ends -= _easily_made_from(ends, graph, place)
    # An output that needs none of the nodes is named too, since the cut would replace it.
    ends |= following(graph, ends).intersection(graph.outputs, place) - lost
    return [value.name or "" for value in sorted(ends, key=place.__getitem__)]


def _places_of_activations(graph: ir.Graph) -> dict[ir.Value, int]:
    """Number, in the graph's order, the tensors that are computed from the inputs' values and not just their shapes."""
    inputs = set(graph.inputs)
    place: dict[ir.Value, int] = {}
    for node in graph:
        if op_of(node) not in READS_SHAPE_ONLY and any(value in inputs or value in place for value in reads_of(node)):
            for value in node.outputs:
                place[value] = len(place)
    return place


def _easily_made_from(ends: set[ir.Value], graph: ir.Graph, place: dict[ir.Value, int]) -> set[ir.Value]:
    """Return the tensors that follow from these alone, through no layer with weights."""
    made: set[ir.Value] = set()
    for node in graph:
        operands = [value for value in reads_of(node) if value in place or value.is_graph_input()]
        if _can_be_left_out(node, place) and all(value in ends or value in made for value in operands):
            made.update(node.outputs)
    return made


def _narrowest_above(ends: set[ir.Value], place: dict[ir.Value, int]) -> set[ir.Value]:
    """Move a cut up, a node at a time and past no layer with weights, until it has few tensors or can go no further."""
    narrowest = ends
    while len(narrowest) > _FEW_TENSORS:
        nodes = [value.producer() for value in sorted(ends, key=place.__getitem__, reverse=True)]
        node = next((node for node in nodes if node and _can_be_left_out(node, place)), None)
        if node is None:
            break
        ends = ends.difference(node.outputs) | {value for value in reads_of(node) if value in place}
        narrowest = min(narrowest, ends, key=len)
    return narrowest


def _can_be_left_out(node: ir.Node, place: dict[ir.Value, int]) -> bool:
    return op_of(node) not in MATMULS_AND_CONVS and any(value in place for value in reads_of(node))
