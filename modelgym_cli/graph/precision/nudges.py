"""Gives a graph extra inputs that push its decisions across their boundaries, as rounding errors might.

    before:  y = Greater(x, 0.5)
    after:   y = Greater(x + width(x), 0.5)

    before:  i = TopK(x)
    after:   i = TopK(x - 2 * width(x) * is_picked(x))        a runner-up within reach takes a winner's place

    before:  y = Greater(Relu(x), 0)
    after:   y = Greater(Relu(x + width(x)), 0)               a zero stays one, unless x was near the boundary

With every new input at zero, the graph computes what it did before.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.decisions import COMPARISONS, ROW_AXES, Decision, picks_rows
from modelgym_cli.graph.editing import Editor, input_at, inputs_of, op_of, swap_names

_BOOL, _FP32, _INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT64
# In fp32, far less than this share of computed scores hit a threshold exactly.
_EQUAL_BY_CHANCE = 1e-3


@dataclass(frozen=True, kw_only=True)
class Controls:
    """The names of the new inputs."""

    widths: dict[Decision, str]
    """For each decision, floats [a, b, c]: `width(x) = a + b * x * (1 - x)`, and c is added to an NMS's IoU limit."""
    second_round: str
    """A float. At 1, the runners-up that came in give way to those behind them too."""
    reverse: str
    """A bool that reverses the order of picked rows, which shows the axis that they lie along in each output."""


def add_nudges(model: ir.Model, decisions: Sequence[Decision]) -> Controls:
    """Make these decisions of a normalized fp32 model steerable, and return the inputs that steer them."""
    editor = Editor(model)

    def new_input(stem: str, dtype: ir.DataType, shape: list[int]) -> ir.Value:
        model.graph.inputs.append(ir.val(editor.fresh(stem), dtype, shape))
        return model.graph.inputs[-1]

    second_round = new_input("nudge.second_round", _FP32, [])
    reverse = new_input("nudge.reverse", _BOOL, [])
    pickers = list(filter(picks_rows, model.graph))
    decided = {decision.node for decision in decisions}
    for node in model.graph:
        if not decided.isdisjoint(node.predecessors()):
            decided.add(node)
    casts = [node for node in model.graph if op_of(node) == "Cast" and node in decided]
    widths = {}
    for decision in decisions:
        if decision.scores.dtype == _FP32:
            coefficients = new_input("nudge.width", _FP32, [3])
            widths[decision] = coefficients.name or ""
            _nudge(_Nodes(editor, decision.node), decision, coefficients, second_round)
    for node in casts:
        _saturate(_Nodes(editor, node), node)
    for node in pickers:
        _make_reversible(editor, node, reverse, {decision.node: decision for decision in widths}.get(node))
    return Controls(widths=widths, second_round=second_round.name or "", reverse=reverse.name or "")


class _Nodes:
    """Adds nodes just before one node."""

    def __init__(self, editor: Editor, anchor: ir.Node) -> None:
        self._editor = editor
        self._anchor = anchor

    def __call__(self, op: str, *inputs: Any, dtype: ir.DataType = _FP32, **attributes: Any) -> ir.Value:
        """Add a node. A Python float among the inputs becomes an fp32 constant, and an integer an int64 one."""
        return self._editor.before(self._anchor, op, [self._value(each) for each in inputs], "nudge", dtype, attributes)

    def copies(self, chain: Sequence[ir.Node], value: ir.Value, end: ir.Value) -> ir.Value:
        """Add nodes that do to this tensor what the chain does to its first input to make `end`."""
        results = [*(inputs_of(node)[0] for node in chain[1:]), end]
        for node, result in zip(chain, results, strict=False):
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            outputs = self._outputs(node.op_type, [value, *node.inputs[1:]], attributes, len(node.outputs))
            value = outputs[result.index() or 0]
            value.dtype = _FP32
        return value

    def top_indices(self, scores: ir.Value, count: Any, axis: int, largest: int) -> ir.Value:
        return self._outputs("TopK", [scores, self._value(count)], {"axis": axis, "largest": largest}, 2)[1]

    def _outputs(
        self, op: str, inputs: list[ir.Value | None], attributes: dict[str, Any], count: int
    ) -> Sequence[ir.Value]:
        node = ir.node(op, inputs, attributes, num_outputs=count)
        for output in node.outputs:
            output.name = self._editor.fresh("nudge")
        node.name = self._editor.fresh(f"nudge/{op}")
        self._anchor.prepend(node)
        return node.outputs

    def _value(self, given: Any) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        return self._editor.constant(
            "nudge.constant", np.array(given, np.float32 if isinstance(given, float) else np.int64)
        )


def _nudge(add: _Nodes, decision: Decision, coefficients: ir.Value, second_round: ir.Value) -> None:
    scores = decision.scores
    width = add("Gather", coefficients, 0)
    if decision.is_probability:
        slope = add("Mul", scores, add("Sub", 1.0, scores))
        width = add("Add", width, add("Mul", add("Gather", coefficients, 1), slope))
    if decision.is_ranking:
        _nudge_ranking(add, decision, width, second_round)
    elif decision.node.op_type == "NonMaxSuppression":
        _nudge_suppression(add, decision, width, add("Gather", coefficients, 2), second_round)
    elif decision.extremum:
        _nudge_peaks(add, decision, width)
    else:
        _nudge_threshold(add, decision, width)


def _nudge_threshold(add: _Nodes, decision: Decision, width: ir.Value) -> None:
    node = decision.node
    nudged = add.copies(decision.clamp, add("Add", decision.scores, width), inputs_of(node)[decision.slot])
    if node.op_type in COMPARISONS and not decision.clamp:
        is_exact = _is_own_limit(add, decision, width) if decision.has_computed_limit else _set_to_threshold(add, node)
        nudged = add("Where", is_exact, decision.scores, nudged)
    node.replace_input_with(decision.slot, nudged)


def _saturate(add: _Nodes, cast: ir.Node) -> None:
    """Keep a value that was nudged out of an integer type's range from wrapping around."""
    target = ir.DataType(cast.attributes.get_int("to", 0))
    (value,) = inputs_of(cast)
    if target.is_integer() and value.dtype == _FP32:
        limits = np.iinfo(target.numpy())
        cast.replace_input_with(0, add("Clip", value, float(limits.min), float(limits.max)))


def _set_to_threshold(add: _Nodes, comparison: ir.Node) -> ir.Value:
    """Return which scores equal the threshold, if too many do for chance. A mask made those, with no error."""
    is_equal = add("Equal", *comparison.inputs, dtype=_BOOL)
    share = add("ReduceMean", add("Cast", is_equal, to=_FP32.value), keepdims=0)
    return add("And", is_equal, add("Greater", share, _EQUAL_BY_CHANCE, dtype=_BOOL), dtype=_BOOL)


def _is_own_limit(add: _Nodes, decision: Decision, width: ir.Value) -> ir.Value:
    """Return which scores are their own limit, as the k-th best is, with no rival that could take their place."""
    node, scores = decision.node, decision.scores
    limit = inputs_of(node)[1 - decision.slot]
    # Only a rival with the other result changes anything by taking that place.
    rivals_lie_below = (node.op_type in ("GreaterOrEqual", "Less")) == (decision.slot == 0)
    gap = add("Sub", limit, scores) if rivals_lie_below else add("Sub", scores, limit)
    is_equal = add("Equal", gap, 0.0, dtype=_BOOL)
    is_near = add("Less", gap, add("Mul", add("Abs", width), 2.0), dtype=_BOOL)
    is_rival = add("And", is_near, add("Greater", gap, 0.0, dtype=_BOOL), dtype=_BOOL)
    # Scores share a limit along the axes that it is broadcast over.
    ones = add("Expand", 1, add("Shape", add("Shape", gap, dtype=_INT64), dtype=_INT64), dtype=_INT64)
    is_shared = add("Equal", add("Shape", add("Expand", limit, ones), dtype=_INT64), 1, dtype=_BOOL)
    axes = add("Reshape", add("NonZero", is_shared, dtype=_INT64), [-1], dtype=_INT64)
    rivals = add("ReduceSum", add("Cast", is_rival, to=_FP32.value), axes, noop_with_empty_axes=1)
    return add("And", is_equal, add("Equal", rivals, 0.0, dtype=_BOOL), dtype=_BOOL)


def _nudge_peaks(add: _Nodes, decision: Decision, width: ir.Value) -> None:
    """A positive width makes peaks of a peak's close rivals. A negative one lets them take its place."""
    node, scores = decision.node, decision.scores
    finds_minima = any(step.op_type == "ReduceMin" for step in decision.extremum)
    # Either of two scores may be off by a width.
    reach = add("Mul", add("Relu", width), 2.0)
    penalty = add("Mul", add("Min", width, 0.0), -2.0 if finds_minima else 2.0)
    is_peak = add("Equal", *node.inputs, dtype=_BOOL)
    held_back = add("Where", is_peak, add("Add", scores, penalty), scores)
    best = add.copies(decision.extremum, held_back, inputs_of(node)[1 - decision.slot])
    is_near = add("Less", add("Abs", add("Sub", best, scores)), reach, dtype=_BOOL)
    node.replace_input_with(decision.slot, add("Where", is_near, best, held_back))
    node.replace_input_with(1 - decision.slot, best)


def _nudge_suppression(
    add: _Nodes, decision: Decision, width: ir.Value, overlap: ir.Value, second_round: ir.Value
) -> None:
    """Move an NMS's limits. In the second round only the kept boxes' scores move, so that a close rival wins."""
    node, scores = decision.node, decision.scores
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    kept = add("NonMaxSuppression", *node.inputs, dtype=_INT64, **attributes)
    twos = add("Expand", 2.0, add("Gather", add("Shape", kept, dtype=_INT64), [0], dtype=_INT64))
    of_winners = add("ScatterND", add("Expand", 0.0, add("Shape", scores, dtype=_INT64)), kept, twos)
    steps = add("Add", add("Sub", 1.0, second_round), add("Mul", second_round, of_winners))
    node.replace_input_with(decision.slot, add("Add", scores, add("Mul", width, steps)))
    if iou_limit := input_at(node, 3):
        node.replace_input_with(3, add("Clip", add("Add", iou_limit, overlap), 0.0, 1.0))


def _nudge_ranking(add: _Nodes, decision: Decision, width: ir.Value, second_round: ir.Value) -> None:
    node, scores = decision.node, decision.scores
    count = node.inputs[1] if node.op_type == "TopK" else [1]
    largest = 0 if node.op_type == "ArgMin" else node.attributes.get_int("largest", 1)
    # Either of two scores may be off by a width.
    penalty = add("Mul", width, -2.0 if largest else 2.0)

    def is_picked(ranked: ir.Value) -> ir.Value:
        indices = add.top_indices(ranked, count, decision.axis, largest)
        zeros = add("Expand", 0.0, add("Shape", scores, dtype=_INT64))
        ones = add("Expand", 1.0, add("Shape", indices, dtype=_INT64))
        return add("ScatterElements", zeros, indices, ones, axis=decision.axis)

    winners = is_picked(scores)
    runners_up = is_picked(add("Add", scores, add("Mul", penalty, winners)))
    held_back = add("Max", winners, add("Mul", runners_up, second_round))
    node.replace_input_with(0, add("Add", scores, add("Mul", penalty, held_back)))


def _make_reversible(editor: Editor, node: ir.Node, reverse: ir.Value, decision: Decision | None) -> None:
    """Let `reverse` flip a node's indices. A TopK's values are gathered anew, from the scores that were not nudged."""
    axis = ROW_AXES.get(node.op_type, node.attributes.get_int("axis", -1))
    readers = {output: output.uses() for output in node.outputs}
    end = editor.node("Identity", [node.outputs[-1]], "nudge", _INT64)
    node.append(end)
    add = _Nodes(editor, end)
    indices = node.outputs[-1]
    flipped = add("Slice", indices, [-1], [np.iinfo(np.int64).min], [axis], [-1], dtype=_INT64)
    replacements = {indices: add("Where", reverse, flipped, indices, dtype=_INT64)}
    if decision is not None and node.op_type == "TopK":
        replacements[node.outputs[0]] = add("GatherElements", decision.scores, replacements[indices], axis=axis)
    for old, new in replacements.items():
        for reader, slot in readers[old]:
            reader.replace_input_with(slot, new)
        if old.is_graph_output():
            assert node.graph is not None
            node.graph.outputs[list(node.graph.outputs).index(old)] = new
            swap_names(old, new)
