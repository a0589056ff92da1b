"""Finds the nodes that turn floats into a discrete choice, at which the smallest error can change the result."""

from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.graph.analysis.magnitudes import Magnitudes, is_float
from modelgym_cli.graph.analysis.output_layout import is_made_by
from modelgym_cli.graph.editing import MATMULS_AND_CONVS, MOVES_VALUES, inputs_of, op_of

RANKINGS = frozenset({"ArgMax", "ArgMin", "Hardmax", "TopK"})
# The order of the rows that these pick, along the given axis of their indices, carries no meaning of its own.
ROW_AXES = {"NonMaxSuppression": 0, "NonZero": 1}
_COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_ROUNDINGS = frozenset({"Ceil", "Floor", "QuantizeLinear", "Round", "Sign"})
# The inputs that may hold a node's scores, where that is not just the first.
_SCORE_SLOTS = {"NonMaxSuppression": [1], "NonZero": []} | {op: [0, 1] for op in _COMPARISONS}
_KEEPS_ORDER = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True, kw_only=True, eq=False)
class Decision:
    """A node that ranks, compares or rounds one of its inputs."""

    node: ir.Node
    slot: int
    """The position of that input."""
    scores: ir.Value
    is_computed: bool
    """Whether the scores carry rounding error. They carry none if they are the model's own input, only moved."""
    is_probability: bool

    @property
    def is_ranking(self) -> bool:
        return self.node.op_type in RANKINGS

    @property
    def axis(self) -> int:
        """The axis along which a ranking picks."""
        return self.node.attributes.get_int("axis", -1 if self.node.op_type in ("Hardmax", "TopK") else 0)


def may_decide(node: ir.Node) -> bool:
    """Return whether a node's operator makes decisions. This needs no inferred types."""
    op = op_of(node)
    if op == "Cast":
        return ir.DataType(node.attributes.get_int("to", 1)).is_integer()
    return op in RANKINGS | _COMPARISONS | _ROUNDINGS or op in ROW_AXES


def rectifies_an_output(node: ir.Node) -> bool:
    """Return whether a node is a last Relu. Where it lets little through, it acts as a threshold."""
    return op_of(node) == "Relu" and node.outputs[0].is_graph_output()


def picks_rows(node: ir.Node) -> bool:
    """Return whether a node picks a set of rows."""
    return op_of(node) == "TopK" or op_of(node) in ROW_AXES


def find_decisions(model: ir.Model) -> list[Decision]:
    """Return every ranking in the main graph, and each threshold or rounding of computed floats in its head.

    A threshold that a MatMul or Conv layer follows is part of the network, whose error is judged as any other.
    """
    activations = Magnitudes(model).activations
    inside_network = ancestors([node for node in model.graph if op_of(node) in MATMULS_AND_CONVS])
    decisions = []
    for node in model.graph:
        if may_decide(node) or rectifies_an_output(node):
            decision = _decision_at(node, activations)
            if decision.is_ranking or (decision.is_computed and node not in inside_network):
                decisions.append(decision)
    return decisions


def _decision_at(node: ir.Node, activations: set[ir.Value]) -> Decision:
    inputs = inputs_of(node)
    computed = [slot for slot in _SCORE_SLOTS.get(node.op_type, [0]) if _is_computed(inputs[slot], activations)]
    slot = computed[0] if computed else 0
    scores = inputs[slot]
    is_probability = is_made_by(scores, "Sigmoid") or is_made_by(scores, "Softmax")
    return Decision(node=node, slot=slot, scores=scores, is_computed=bool(computed), is_probability=is_probability)


def _is_computed(value: ir.Value, activations: set[ir.Value]) -> bool:
    while (node := value.producer()) is not None and op_of(node) in MOVES_VALUES | {"Cast"}:
        value = inputs_of(node)[0]
    return node is not None and is_float(value) and value in activations


def ancestors(nodes: list[ir.Node]) -> set[ir.Node]:
    """Return these nodes, and all whose values or data-dependent shapes reach them."""
    found = set(nodes)
    pending = list(nodes)
    while pending:
        node = pending.pop()
        for value in inputs_of(node):
            producer = value.producer()
            if producer is not None and producer not in found:
                found.add(producer)
                pending.append(producer)
    return found


def ranking_behind(output: ir.Value) -> ir.Node | None:
    """Return the TopK, ArgMax or ArgMin whose indices an output holds as they are, if it does."""
    value = output
    while (node := value.producer()) is not None and op_of(node) in _KEEPS_ORDER:
        value = inputs_of(node)[0]
    is_indices = node is not None and op_of(node) in RANKINGS - {"Hardmax"} and value is node.outputs[-1]
    return node if is_indices else None
