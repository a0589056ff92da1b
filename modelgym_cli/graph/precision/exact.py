"""Finds the nodes where 16 bits would gain nothing, and could change the answer.

    x -> Sub -> Div -> MatMul -> Relu -> MatMul -> Sigmoid -> Greater -> y
         '-- fp32 --'  '------ 16 bits ------'     '----- fp32 -----'

The time goes into the layers and what lies between them. What comes before the first, or leads from one to an index, a
threshold or the output's own units, is cheap. Its values are also ids, years and pixels, which 16 bits cannot hold.
"""

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.dataflow import (
    PRODUCTS,
    SELECTS_VALUES,
    Dataflow,
    floats,
    is_one_of,
    operands_of,
    producers_of,
    readers_of,
    results_of,
)
from modelgym_cli.graph.analysis.magnitudes import BOUNDED, NORMALIZATIONS, is_float
from modelgym_cli.graph.editing import (
    CONTROL_FLOW,
    MATMULS_AND_CONVS,
    MOVES_VALUES,
    constant_array,
    input_at,
    inputs_of,
    op_of,
)
from modelgym_cli.graph.precision.offsets import changes_units, has_large_bias, standardizes

BEFORE_LAYERS = "comes before the first weight layer, where 16 bits gain nothing"
MEETS_INPUT = "works on an input or an integer, which may be of any size"
ENDS_IN_DECISION = "leads to an index or a comparison, which rounding could flip"
ENDS_IN_ANGLE = "leads to a periodic function, which needs an exact argument"
CHANGES_UNITS = "shifts or scales the result after the last weight layer"

_COMPARES = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_RANKS = {"ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK"}
_ROUNDS = {"Ceil", "Floor", "NonZero", "OneHot", "Range", "Round", "Sign", "Unique"}
DECISIONS = frozenset(_COMPARES | _RANKS | _ROUNDS)
_PERIODIC = frozenset({"Cos", "Mod", "Sin", "Tan"})
# The inputs that say where to sample.
_COORDINATES = {"GridSample": (1,), "MaxRoiPool": (1,), "Resize": (1, 2), "RoiAlign": (1,)}
_SMALL_INTEGERS = frozenset({ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8})
_SHOWS_OFFSET = MOVES_VALUES | {"Add", "Cast", "Concat", "Div", "LogSoftmax", "Mul", "Softmax", "Sub"}
_IN_ACTIVATIONS = _COMPARES | {"Cos", "Sign", "Sin"}
# Their results crowd together near 1, so a threshold on them is never an activation function's.
_SATURATES = frozenset({"Sigmoid", "Softmax", "Tanh"})
# How many nodes an activation function may have before its comparison or sine, and after it.
_STEPS_BEFORE = 2
_STEPS_AFTER = 4


def find_exact_nodes(flow: Dataflow, wide: Collection[ir.Node]) -> dict[ir.Node, str]:
    """Return the nodes that should keep their exact type, each with the reason.

    `wide` holds the nodes that stay wider for other reasons.
    """
    paths = _Paths(flow)
    reasons = dict.fromkeys(paths.changing_units(), CHANGES_UNITS)
    reasons |= dict.fromkeys(paths.meeting_inputs(), MEETS_INPUT)
    reasons |= dict.fromkeys(paths.before_layers(), BEFORE_LAYERS)
    reasons |= dict.fromkeys(paths.ending_in_angles(), ENDS_IN_ANGLE)
    reasons |= dict.fromkeys(paths.ending_in_decisions(), ENDS_IN_DECISION)
    # Values that are only moved on their way to 16 bits, as in an image stem, move faster if they are rounded first.
    for node in reversed(flow.nodes):
        if node in reasons and _only_selects(node):
            users = readers_of(node.outputs)
            if not any(user in reasons or user in wide or op_of(user) in CONTROL_FLOW for user in users):
                del reasons[node]
    return reasons


def _only_selects(node: ir.Node) -> bool:
    """Return whether the node passes some of its floats on to other nodes, and does nothing else."""
    is_inner_float = all(is_float(value) and not value.is_graph_output() for value in node.outputs)
    return op_of(node) in SELECTS_VALUES and is_inner_float


class _Paths:
    """Each public method returns the nodes on one kind of path."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._decisions = {node for node in flow.nodes if _decides(node)}
        self._feeds_layer = flow.nodes_before(operands_of(flow.layers), lambda node: node not in self._decisions)

    def before_layers(self) -> set[ir.Node]:
        flow = self._flow
        found = {node for node in flow.nodes if node not in flow.layers and not flow.hidden_operands(node)}
        return {node for node in found if op_of(node) not in CONTROL_FLOW and not self._scales_attention(node)}

    def meeting_inputs(self) -> set[ir.Node]:
        flow = self._flow
        counts = results_of(filter(_makes_counts, flow.nodes))
        # A layer takes a float input as it is, since nothing else could be fast. Counts are not trusted so far.
        unscaled = flow.downstream(counts, is_one_of(SELECTS_VALUES))
        layers = {node for node in readers_of(unscaled) & flow.layers if op_of(node) in MATMULS_AND_CONVS}
        inputs = [value for value in flow.inputs if value not in flow.magnitudes.mask_inputs]
        # Nor is an input, where the layer's own constants show that it is raw.
        first_layers = readers_of(flow.downstream(inputs, is_one_of(SELECTS_VALUES))) & flow.layers
        layers.update(filter(standardizes, first_layers))

        def keeps_size(node: ir.Node) -> bool:
            return self._is_off_trunk(node) and op_of(node) not in BOUNDED

        unbounded = flow.downstream([*inputs, *counts, *results_of(layers)], keeps_size)
        return layers | set(filter(self._is_off_trunk, readers_of(unbounded)))

    def ending_in_decisions(self) -> set[ir.Node]:
        decisions = [node for node in self._decisions if not self._is_activation_function(node)]
        deciding = operands_of(decisions)
        for node in self._flow.nodes:
            deciding += floats(input_at(node, index) for index in _COORDINATES.get(op_of(node), ()))
        found = self._flow.nodes_before(deciding, lambda node: self._leads_back(node) or self._weighs_by_integers(node))
        return found.union(decisions)

    def ending_in_angles(self) -> set[ir.Node]:
        flow = self._flow
        waves = [node for node in flow.nodes if op_of(node) in _PERIODIC and not self._is_activation_function(node)]

        def leads_back(node: ir.Node) -> bool:
            # What looks like a first layer here multiplies positions by frequencies.
            return self._leads_back(node) or not flow.hidden_operands(node)

        return flow.nodes_before(operands_of(waves), leads_back).union(waves)

    def changing_units(self) -> set[ir.Node]:
        flow = self._flow
        # A normalization takes out any offset or scale that came before it.
        ends = [node for node in flow.nodes if node in flow.layers or op_of(node) in NORMALIZATIONS]
        inner = flow.nodes_before(operands_of(ends), lambda node: node not in self._decisions)
        last = [node for node in flow.nodes if node not in inner]
        masks = [*flow.magnitudes.mask_inputs, *results_of(filter(_casts_mask, flow.nodes))]
        masking = readers_of(flow.downstream(masks, is_one_of(MOVES_VALUES)))
        changes = [node for node in last if node not in masking and changes_units(node, flow)]
        biased = [node for node in last if node in flow.layers and self._shows_offset(node) and has_large_bias(node)]
        after_ends = set(last).difference(ends, masking)
        before = flow.nodes_before(operands_of(changes), lambda node: node in after_ends and self._is_off_trunk(node))
        after = flow.nodes_after(results_of(changes + biased), self._is_off_trunk)
        return {*before, *changes, *biased, *after}

    def _is_off_trunk(self, node: ir.Node) -> bool:
        """Return whether the node can stay in fp32 without taking a layer, attention or a residual stream along."""
        flow = self._flow
        if node in flow.layers or node in flow.attention or op_of(node) in CONTROL_FLOW:
            return False
        is_residual = op_of(node) in ("Add", "Sum") and len(flow.hidden_operands(node)) > 1
        return not (is_residual and node in self._feeds_layer)

    def _leads_back(self, node: ir.Node) -> bool:
        # A normalization between layers is part of their fused kernels. A table that is read for ids is no embedding.
        if op_of(node) in NORMALIZATIONS and node in self._feeds_layer:
            return False
        return self._is_off_trunk(node) or (op_of(node) == "Gather" and node in self._flow.layers)

    def _weighs_by_integers(self, node: ir.Node) -> bool:
        """Return whether the node multiplies inputs by whole numbers, as a flat index or a choice of columns does."""
        if op_of(node) not in PRODUCTS or self._flow.hidden_operands(node):
            return False
        constants = [array for value in node.inputs[:2] if (array := constant_array(value)) is not None]
        return any(np.array_equal(array, np.rint(array)) for array in constants)

    def _scales_attention(self, node: ir.Node) -> bool:
        """Return whether the node applies attention's scale to queries or keys that are inputs of the model."""
        flow = self._flow
        if op_of(node) != "Mul" or node not in flow.attention:
            return False
        signals = [value for value in inputs_of(node) if value in flow.magnitudes.activations]
        earlier = flow.nodes_before(signals, lambda _: True)
        return len(signals) == 1 and all(op_of(each) in SELECTS_VALUES for each in earlier)

    def _shows_offset(self, layer: ir.Node) -> bool:
        """Return whether an offset in the layer's result reaches an output, with no function to flatten it."""
        results = self._flow.downstream(results_of([layer]), is_one_of(_SHOWS_OFFSET))
        return any(value.is_graph_output() for value in results) or not self._decisions.isdisjoint(readers_of(results))

    def _is_activation_function(self, node: ir.Node) -> bool:
        """Return whether the node is part of a function between layers, as in `Where(x > 0, x, x / 10)`.

        Such a function's result is combined again with the value that it was taken from.
        """
        sources = set(self._flow.hidden_operands(node))
        if op_of(node) not in _IN_ACTIVATIONS or any(op_of(each) in _SATURATES for each in producers_of(sources)):
            return False
        for _ in range(_STEPS_BEFORE):
            sources.update(operands_of(self._pointwise(producers_of(sources))))
        sources &= self._flow.hidden
        sources.update(results_of(self._pointwise(readers_of(sources)) - {node}))
        later = {node}
        for _ in range(_STEPS_AFTER):
            later = self._pointwise(readers_of(value for each in later for value in each.outputs))
            if any(sources.intersection(inputs_of(each)) for each in later & self._feeds_layer):
                return True
        return False

    def _pointwise(self, nodes: Iterable[ir.Node]) -> set[ir.Node]:
        return {node for node in nodes if node not in self._flow.layers and op_of(node) not in MOVES_VALUES}


def _decides(node: ir.Node) -> bool:
    """Return whether the node makes a discrete result of floats."""
    operands = operands_of([node])
    if op_of(node) == "Cast":
        return bool(operands) and not is_float(node.outputs[0])
    if op_of(node) not in DECISIONS or not operands:
        return False
    # Rounding cannot change whether a masked score is infinite.
    return not any((array := constant_array(value)) is not None and np.isinf(array).all() for value in operands)


def _makes_counts(node: ir.Node) -> bool:
    return op_of(node) == "Range" or (_casts_integer(node) and not _casts_mask(node))


def _casts_integer(node: ir.Node) -> bool:
    return op_of(node) in ("Cast", "CastLike") and is_float(node.outputs[0]) and not is_float(inputs_of(node)[0])


def _casts_mask(node: ir.Node) -> bool:
    """Return whether the node makes floats of a mask, or of bytes, which any type can hold as well."""
    if not _casts_integer(node):
        return False
    source = inputs_of(node)[0]
    while (producer := source.producer()) is not None and op_of(producer) in MOVES_VALUES | {"Cast"}:
        source = inputs_of(producer)[0]
    if source.dtype in _SMALL_INTEGERS or op_of(producer) == "OneHot":
        return True
    return source.is_graph_input() and "mask" in (source.name or "").lower()
