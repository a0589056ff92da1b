"""Finds the nodes that turn floats into a discrete choice, at which the smallest error can change the result."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.magnitudes import Magnitudes, is_float
from modelgym_cli.graph.analysis.output_layout import is_made_by
from modelgym_cli.graph.editing import (
    MATMULS_AND_CONVS,
    MOVES_VALUES,
    ancestors,
    constant_array,
    constant_scalar,
    input_at,
    inputs_of,
    op_of,
)

RANKINGS = frozenset({"ArgMax", "ArgMin", "Hardmax", "TopK"})
# The order of the rows that these pick, along the given axis of their indices, carries no meaning of its own.
ROW_AXES = {"NonMaxSuppression": 0, "NonZero": 1}
COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_ROUNDINGS = frozenset({"Ceil", "Floor", "QuantizeLinear", "Round", "Sign"})
_CLAMPS = ("Clip", "Relu")
_EXTREMA = frozenset({"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"})
# Of values that are not negative, these give zero only from zeros.
_KEEPS_ZEROS = frozenset({"AveragePool", "Div", "GlobalAveragePool", "ReduceMean", "ReduceSum", "Resize", "Sqrt"})
# The inputs that may hold a node's scores, where that is not just the first.
_SCORE_SLOTS = {"NonMaxSuppression": [1]} | {op: [0, 1] for op in COMPARISONS}
_KEEPS_ORDER = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True, kw_only=True, eq=False)
class Decision:
    """A node that ranks, compares or rounds one of its inputs."""

    node: ir.Node
    slot: int
    """The position of that input."""
    scores: ir.Value
    """That input, or what `clamp` makes it from."""
    clamp: tuple[ir.Node, ...]
    """A clamp before a threshold, such as a Relu, and the nodes in between. What it clamps carries no error."""
    extremum: tuple[ir.Node, ...]
    """For a test for peaks, such as `x == MaxPool(x)`, the nodes that make its other input from the scores."""
    is_computed: bool
    """Whether the scores carry rounding error. The model's own input has none, nor has a rounding's result."""
    is_probability: bool
    has_computed_limit: bool
    """Whether the scores are compared with computed floats, such as their own median."""

    @property
    def is_ranking(self) -> bool:
        return self.node.op_type in RANKINGS

    @property
    def clamped(self) -> ir.Value:
        """The scores after their clamp, if they have one."""
        return self.clamp[0].outputs[0] if self.clamp else self.scores

    @property
    def axis(self) -> int:
        """The axis along which a ranking picks."""
        return self.node.attributes.get_int("axis", -1 if self.node.op_type in ("Hardmax", "TopK") else 0)


def may_decide(node: ir.Node) -> bool:
    """Return whether a node's operator makes decisions. This needs no inferred types."""
    op = op_of(node)
    if op in ROW_AXES:
        return True
    if _tests_equality(node):
        return bool(_score_slots(node))
    if op == "Cast":
        return ir.DataType(node.attributes.get_int("to", 1)).is_integer()
    if op == "Mod":
        return node.attributes.get_int("fmod", 0) == 1
    return op in RANKINGS | COMPARISONS | _ROUNDINGS


def _tests_equality(node: ir.Node) -> bool:
    """Return whether a node asks if values are exactly equal, to each other or to zero."""
    if op_of(node) == "Cast":
        return node.attributes.get_int("to", 1) == ir.DataType.BOOL
    return op_of(node) in ("Equal", "NonZero")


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
    """Return the decision on the node's first input that carries rounding error, or else on its first input."""
    decisions = [_decision_on(node, slot, activations) for slot in _score_slots(node)]
    peaks = [decision for decision in decisions if decision.extremum]
    computed = next((decision for decision in peaks or decisions if decision.is_computed), None)
    return computed or replace(_decision_on(node, 0, activations), is_computed=False)


def _decision_on(node: ir.Node, slot: int, activations: set[ir.Value]) -> Decision:
    given = inputs_of(node)[slot]
    extremum = _extremum_beside(node, slot)
    is_threshold = not extremum and node.op_type not in (*RANKINGS, "NonMaxSuppression")
    clamp = _clamp_before(node, slot) if is_threshold else ()
    scores = inputs_of(clamp[0])[0] if clamp else given
    return Decision(
        node=node,
        slot=slot,
        scores=scores,
        clamp=clamp,
        extremum=extremum,
        is_computed=_is_computed(scores, activations) and not (is_threshold and _is_rounded(scores)),
        is_probability=is_made_by(scores, "Sigmoid") or is_made_by(scores, "Softmax"),
        has_computed_limit=node.op_type in COMPARISONS and _is_computed(inputs_of(node)[1 - slot], activations),
    )


def _score_slots(node: ir.Node) -> list[int]:
    if not _tests_equality(node):
        return _SCORE_SLOTS.get(node.op_type, [0])
    # Computed floats are exactly equal only where a clamp or a maximum has made them so.
    return [slot for slot in range(len(node.inputs)) if _clamp_before(node, slot) or _extremum_beside(node, slot)]


def _passed_along(value: ir.Value, also: Callable[[ir.Node], bool] = lambda _: False) -> list[ir.Node]:
    """Return the nodes that only move or select this tensor's values, in order, after the node that computes them.

    The nodes for which `also` is true count as moving their first input.
    """
    path: list[ir.Node] = []
    while (node := value.producer()) is not None and (value.index() == 0 or op_of(node) == "Split"):
        path.insert(0, node)
        if op_of(node) not in MOVES_VALUES | _EXTREMA and not also(node):
            break
        value = inputs_of(node)[0]
    return path


def _clamp_before(node: ir.Node, slot: int) -> tuple[ir.Node, ...]:
    """Return the clamp that this input comes from, and the nodes in between."""
    given = inputs_of(node)[slot]
    path = _passed_along(given)
    if path and op_of(path[0]) in _CLAMPS:
        return tuple(path)
    # Whether a scaled or summed Relu is zero depends only on the signs of the Relu's input.
    path = _passed_along(given, _keeps_zeros)
    return tuple(path) if path and _rectifies(path[0]) and _decides_at_zero(node, slot) else ()


def _keeps_zeros(node: ir.Node) -> bool:
    if op_of(node) == "Mul":
        # Another computed factor could have close calls of its own.
        return op_of(inputs_of(node)[1].producer()) in ("", "Cast", "Constant", "Sigmoid")
    return op_of(node) in _KEEPS_ZEROS


def _rectifies(node: ir.Node) -> bool:
    if op_of(node) in ("Clip", "Max"):
        return constant_scalar(input_at(node, 1)) == 0
    return op_of(node) == "Relu"


def _decides_at_zero(node: ir.Node, slot: int) -> bool:
    if node.op_type in COMPARISONS | {"Equal"}:
        return constant_scalar(node.inputs[1 - slot]) == 0
    return node.op_type == "Sign" or _tests_equality(node)


def _is_rounded(value: ir.Value) -> bool:
    """Return whether a tensor holds whole numbers. The node that rounded them has the close calls."""
    path = _passed_along(value, _keeps_whole)
    return bool(path) and op_of(path[0]) in _ROUNDINGS


def _keeps_whole(node: ir.Node) -> bool:
    term = constant_array(node.inputs[1]) if op_of(node) in ("Add", "Mul", "Sub") else None
    return term is not None and np.array_equal(term, np.round(term))


def _extremum_beside(node: ir.Node, slot: int) -> tuple[ir.Node, ...]:
    """If a node compares this input with its own maxima or minima, return the nodes that find those, in order."""
    if op_of(node) not in COMPARISONS | {"Equal"}:
        return ()
    scores, other = inputs_of(node)[slot], inputs_of(node)[1 - slot]
    path = _passed_along(other)
    for start, step in enumerate(path):
        if op_of(step) in _EXTREMA and step.inputs[0] is scores:
            return tuple(path[start:])
    return ()


def _is_computed(value: ir.Value, activations: set[ir.Value]) -> bool:
    while (node := value.producer()) is not None and op_of(node) in MOVES_VALUES | {"Cast"}:
        value = inputs_of(node)[0]
    return node is not None and is_float(value) and value in activations


def ranking_behind(output: ir.Value) -> ir.Node | None:
    """Return the TopK, ArgMax or ArgMin whose indices an output holds as they are, if it does."""
    value = output
    while (node := value.producer()) is not None and op_of(node) in _KEEPS_ORDER:
        value = inputs_of(node)[0]
    is_indices = node is not None and op_of(node) in RANKINGS - {"Hardmax"} and value is node.outputs[-1]
    return node if is_indices else None
