"""Tells from a model's protobuf alone whether any node might need a repair, so that most files never load the rules."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelgym_cli.graph.io.skeleton import bare_schema, graphs_in
from modelgym_cli.graph.repair.limits import LARGEST_TOP_K

# The parser knows these by name, and only the rules can tell which of their forms it takes.
_SUSPECT_OPERATORS = frozenset({"Attention", "If", "Loop", "SimplifiedLayerNormalization"})
_SCATTERS = ("ScatterElements", "ScatterND")


@dataclass(frozen=True, kw_only=True)
class UnsupportedNode:
    """A node that TensorRT cannot take as it is."""

    name: str
    """The node's name. One that the file leaves unnamed has the name that `build` gives it."""
    type: str
    """Its operator, as 'Op' or 'domain::Op'."""
    repaired: bool
    """Whether `build` will repair it."""
    rule: str | None
    """The rule that repairs it or declines to. None if there is no such rule."""
    reason: str | None
    """Why it is not repaired."""


def may_need_repair(model: Any) -> bool:
    """Return whether the model has a node or a type that TensorRT may refuse, though it knows the operator."""
    graphs = list(graphs_in(model.graph))
    constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    for function in model.functions:
        graphs += graphs_in(function)
    nodes = [node for graph in graphs for node in graph.node if node.output]
    for node in nodes:
        if node.op_type == "Constant" and node.attribute:
            constants[node.output[0]] = node.attribute[0].t
    quantized = {node.output[0] for node in nodes if node.op_type == "QuantizeLinear"}
    return _has_uint8_inside(model.graph, nodes, constants) or any(
        _is_suspect(node, constants, quantized) for node in nodes
    )


def _has_uint8_inside(graph: Any, nodes: Sequence[Any], constants: Mapping[str, Any]) -> bool:
    uint8 = bare_schema().TensorProto.UINT8
    if any(tensor.data_type == uint8 for tensor in constants.values()):
        return True
    # A uint8 input may go straight into a Cast.
    pixels = {value.name for value in graph.input if value.type.tensor_type.elem_type == uint8}
    for node in nodes:
        if node.op_type == "Cast":
            if any(each.name == "to" and each.i == uint8 for each in node.attribute):
                return True
        elif pixels and not pixels.isdisjoint(node.input):
            return True
    return False


def _is_suspect(node: Any, constants: Mapping[str, Any], quantized: Collection[str]) -> bool:
    operator = node.op_type
    if operator == "DequantizeLinear" and node.input:
        return node.input[0] not in quantized and node.input[0] not in constants
    if operator == "TopK" and len(node.input) > 1:
        return node.input[1] not in constants or not 0 < _first_integer(constants[node.input[1]]) <= LARGEST_TOP_K
    if operator == "Resize":
        return any(each.name == "antialias" and each.i for each in node.attribute)
    if operator in _SCATTERS:
        return any(each.name == "reduction" and each.s != b"none" for each in node.attribute)
    return node.domain == "com.microsoft" or operator in _SUSPECT_OPERATORS


def _first_integer(tensor: Any) -> int:
    """Return the first value of an int64 tensor, or 0 if its data is not in the protobuf."""
    return int(tensor.int64_data[0]) if tensor.int64_data else int.from_bytes(tensor.raw_data[:8], "little")
