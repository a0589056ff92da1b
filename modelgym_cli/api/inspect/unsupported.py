"""Tells from a model's protobuf alone whether any node might need a repair, so that most files never load the rules."""

from dataclasses import dataclass
from typing import Any

from modelgym_cli.graph.io.skeleton import bare_schema, graphs_in

# The parser knows these by name, and takes some of their forms or none.
_SUSPECT_OPERATORS = frozenset(
    {"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
    | {"ConcatFromSequence", "Loop", "NonZero", "SequenceAt", "SequenceLength", "TopK"}
    | {"Attention", "Col2Im", "DFT", "LSTM", "STFT"}
)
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
    uint8 = bare_schema().TensorProto.UINT8
    for body in (model.graph, *model.functions):
        if any(_is_suspect(node, uint8) for graph in graphs_in(body) for node in graph.node):
            return True
    if any(tensor.data_type == uint8 for graph in graphs_in(model.graph) for tensor in graph.initializer):
        return True
    # A uint8 input may go straight into a Cast.
    pixels = {value.name for value in model.graph.input if value.type.tensor_type.elem_type == uint8}
    return any(node.op_type != "Cast" and not pixels.isdisjoint(node.input) for node in model.graph.node)


def _is_suspect(node: Any, uint8: int) -> bool:
    if node.domain == "com.microsoft" or node.op_type in _SUSPECT_OPERATORS:
        return True
    for attribute in node.attribute:
        if uint8 in (attribute.t.data_type, attribute.i if attribute.name == "to" else None):
            return True
        if attribute.name == "antialias" and attribute.i:
            return True
        if attribute.name == "reduction" and node.op_type in _SCATTERS and attribute.s != b"none":
            return True
    return False
