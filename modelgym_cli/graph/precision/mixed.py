"""Decides which nodes of an fp32 graph can run in 16 bits, and converts them.

Without data it goes by patterns known to overflow or to lose accuracy. With measured peaks it also
keeps every node whose values were seen to come near the type's limits.
"""

import fnmatch
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.formats.rewrite_report import KeptNode
from modelgym_cli.graph.analysis.magnitudes import BOUNDED, Magnitudes, is_float
from modelgym_cli.graph.editing import (
    MATMULS_AND_CONVS,
    MOVES_VALUES,
    READS_SHAPE_ONLY,
    inputs_of,
    op_of,
    opset_of,
    users_of,
)
from modelgym_cli.graph.precision.cast import apply_types, float_slots
from modelgym_cli.graph.precision.masks import MASK_MAGNITUDE, find_masks, soften_masks
from modelgym_cli.graph.precision.summary import FLOAT_LABELS

_FP32 = ir.DataType.FLOAT
_NORMAL_RANGE = {ir.DataType.FLOAT16: (2.0**-14, 65504.0), ir.DataType.BFLOAT16: (2.0**-126, 3.389e38)}
# Samples never show the worst case, so a measured peak must leave this much room.
_HEADROOM = 2

_GROWS = {
    "Pow": "a power can overflow",
    "Exp": "an exponential can overflow",
    "ReduceProd": "a long product can overflow",
    **dict.fromkeys(("ReduceL2", "ReduceSumSquare"), "a sum of squares can overflow"),
    **dict.fromkeys(("CumSum", "ReduceL1", "ReduceSum"), "a long sum can overflow"),
}
_NEEDS_ACCURACY = {
    **dict.fromkeys(("AffineGrid", "GridSample", "Range", "RoiAlign"), "works on coordinates"),
    **dict.fromkeys(("DFT", "STFT"), "a Fourier transform needs fp32's range and accuracy"),
    "CumSum": "a running sum stalls in 16 bits",
}
# A rounded input would flip their result outright.
_DISCRETE = frozenset(
    {
        *(
            "ArgMax",
            "ArgMin",
            "Cast",
            "Ceil",
            "Equal",
            "Floor",
            "Greater",
            "GreaterOrEqual",
            "IsInf",
            "IsNaN",
        ),
        *("Less", "LessOrEqual", "Mod", "NonZero", "Round", "Sign", "TopK"),
    }
)


@dataclass(frozen=True)
class _Wide:
    """Why a tensor may not fit, as that follows it through the graph."""

    cause: str
    certain: bool = False
    """A constant is known to be out of range, where otherwise a pattern only may be."""
    inverse: bool = False


@dataclass(frozen=True)
class _Verdict:
    reason: str
    range_only: bool = False
    """bf16, which has fp32's range, would do."""


def matching_nodes(model: ir.Model, globs: Sequence[str]) -> dict[ir.Node, str]:
    """The nodes that `--keep-fp32` names, each with its glob."""
    nodes = list(model.graph.all_nodes())
    matched: dict[ir.Node, str] = {}
    for glob in globs:
        found = [
            node
            for node in nodes
            if glob == node.name or any(fnmatch.fnmatchcase(text, glob) for text in (node.name or "", node.op_type))
        ]
        if not found:
            names = sorted({node.op_type for node in nodes}) + [node.name or "" for node in nodes]
            raise InputError(
                f"--keep-fp32 {glob} matches no node name and no operator type.",
                choices_hint(glob, names, "The graph has") + " See them all with: mgym inspect --layers",
            )
        matched |= dict.fromkeys(found, glob)
    return matched


def convert_floats(
    model: ir.Model,
    target: ir.DataType,
    *,
    overflow_type: ir.DataType = _FP32,
    keep: Mapping[str, str],
    peaks: Mapping[str, float],
) -> list[KeptNode]:
    """Convert to `target`, and return the nodes left wider. `keep` maps node names to reasons."""
    planner = _Planner(model, target, peaks)
    opset = opset_of(model)
    types: dict[ir.Node, ir.DataType] = {}
    kept = []
    for node in model.graph.all_nodes():
        if op_of(node) in READS_SHAPE_ONLY or not any(map(is_float, [*inputs_of(node), *node.outputs])):
            continue
        verdict = planner.judge(node, types)
        if node.name in keep:
            verdict = _Verdict(keep[node.name or ""])
        dtype = target if verdict is None else overflow_type if verdict.range_only else _FP32
        if dtype != _FP32 and float_slots(node, opset, dtype) is None:
            verdict, dtype = verdict or _Verdict(_why_unconvertible(node, target, opset)), _FP32
        if dtype != _FP32:
            types[node] = dtype
        # TensorRT works out a constant expression once, at build time.
        if verdict is not None and not planner.sizes.folded.issuperset(node.outputs):
            kept.append(KeptNode(node.name or "", node.op_type, FLOAT_LABELS[dtype], verdict.reason))
    soften_masks(model, planner.masking, MASK_MAGNITUDE[target])
    apply_types(model, types)
    return kept


def _why_unconvertible(node: ir.Node, target: ir.DataType, opset: int) -> str:
    if op_of(node) in ("If", "Loop", "Scan"):
        return "a subgraph's inputs and outputs keep their types"
    if node.domain or any(value.type is None for value in [*inputs_of(node), *node.outputs]):
        return "its types are not known"
    return f"{node.op_type} has no {FLOAT_LABELS[target]} form at opset {opset}"


class _Planner:
    """Judges nodes in graph order, since what is out of range flows from one to the next."""

    def __init__(self, model: ir.Model, target: ir.DataType, peaks: Mapping[str, float]) -> None:
        self._smallest, self._largest = _NORMAL_RANGE[target]
        self._label = FLOAT_LABELS[target]
        self._peaks = peaks
        self._wide: dict[ir.Value, _Wide] = {}
        self._loop_state = {value for graph in model.graph.subgraphs() for value in graph.inputs}
        self.sizes = Magnitudes(model)
        self.masking = find_masks(model, self.sizes, MASK_MAGNITUDE[target], peaks)
        self._mask_operands = set(self.masking.operands)
        self._centering = _centering_nodes(model)
        self._logged = _logged_probabilities(model)

    def judge(self, node: ir.Node, narrowed: Collection[ir.Node]) -> _Verdict | None:
        op = op_of(node)
        operands = [
            value
            for index, value in enumerate(node.inputs)
            if value is not None and is_float(value) and (node, index) not in self._mask_operands
        ]
        out_of_range = self._follow_range(node, operands) or self._measured(node, operands)
        if not any(value in self.sizes.activations for value in [*operands, *node.outputs]):
            return _Verdict("mask, position or shape arithmetic, which must be exact")
        if op in _NEEDS_ACCURACY:
            return _Verdict(_NEEDS_ACCURACY[op])
        if node in self._centering:
            return _Verdict("centres values for a written-out normalization")
        if node in self._logged:
            return _Verdict("takes the log of a probability, which could round to 0 or 1")
        if self._loop_state.intersection(operands) and op in ("Add", "Sub", "Mul", "Identity"):
            return _Verdict("updates a loop's state, where rounding would add up")
        if out_of_range:
            return _Verdict(out_of_range, range_only=True)
        sources = [value.producer() for value in operands if value.const_value is None]
        if op in _DISCRETE and any(source not in narrowed for source in sources):
            return _Verdict("rounding its fp32 input could flip the result")
        return None

    def _follow_range(self, node: ir.Node, operands: list[ir.Value]) -> str | None:
        op = op_of(node)
        own = self._own_cause(node, operands)
        incoming = [self._wide[value] for value in operands if value in self._wide]
        # A mere suspicion stops at a product, or one Exp would leave the whole network in fp32.
        if op in MATMULS_AND_CONVS:
            incoming = [wide for wide in incoming if wide.certain]
        causes = sorted([own, *incoming] if own else incoming, key=lambda wide: not wide.certain)
        if not causes:
            return None
        wide = causes[0]
        # Dividing by a norm or a count brings values back to their usual size.
        normalizes = (op == "Div" and not wide.certain) or (
            op == "Mul" and not wide.certain and any(each.inverse for each in incoming)
        )
        inverts = op == "Reciprocal" or (op in ("Div", "Pow") and _inverts(node))
        if op not in BOUNDED and (inverts or not normalizes) and (wide.certain or op not in MATMULS_AND_CONVS):
            inverse = inverts or (wide.inverse and op in MOVES_VALUES | {"Cast", "Sqrt"})
            self._wide |= dict.fromkeys(node.outputs, replace(wide, inverse=inverse))
        return wide.cause if wide is own else f"follows a node where {wide.cause}"

    def _own_cause(self, node: ir.Node, operands: list[ir.Value]) -> _Wide | None:
        op = op_of(node)
        fill = node.attributes.get_tensor("value") if op == "ConstantOfShape" else None
        if fill is not None and self._largest < abs(float(fill.numpy().item())) < float("inf"):
            return _Wide(f"the constant {fill.numpy().item():.3g} is too large for {self._label}", certain=True)
        for value in operands:
            facts = self.sizes.constant(value)
            if facts is None:
                continue
            if facts.peak > self._largest:
                # A bound or a divisor does not make the result large.
                harmless = op in ("Clip", "Max", "Min") or (op == "Div" and value is node.inputs[1])
                return _Wide(f"the constant {facts.peak:.3g} is too large for {self._label}", not harmless)
            # A tiny bias is harmless. A tiny epsilon or factor is not.
            if 0 < facts.peak < self._smallest and (facts.is_single_value or op in ("Mul", "Div")):
                certain = op == "Div" and value is node.inputs[1]
                return _Wide(f"the constant {facts.peak:.3g} is too small for {self._label}", certain)
        if op in _GROWS:
            return _Wide(_GROWS[op])
        return _Wide("a square can overflow") if _is_square(node) else None

    def _measured(self, node: ir.Node, operands: list[ir.Value]) -> str | None:
        for value in [*operands, *node.outputs]:
            peak = self._peaks.get(value.name or "")
            if not peak or value in self.masking.masked_scores:
                continue
            if peak * _HEADROOM > self._largest:
                return f"measured values reach {peak:.3g}"
            if peak < self._smallest:
                return f"measured values stay under {peak:.3g}"
        return None


def _is_square(node: ir.Node) -> bool:
    return op_of(node) == "Mul" and node.inputs[0] is node.inputs[1]


def _inverts(node: ir.Node) -> bool:
    """`c / x` or `x ** -c`."""
    constant = node.inputs[0 if op_of(node) == "Div" else 1]
    if constant is None or constant.const_value is None:
        return False
    return op_of(node) == "Div" or bool((constant.const_value.numpy() < 0).all())


def _centering_nodes(model: ir.Model) -> set[ir.Node]:
    """`x - mean(x)` on its way to being squared: a large mean would swallow the differences."""
    found = set()
    for node in model.graph.all_nodes():
        if op_of(node) != "Sub" or node.inputs[1] is None:
            continue
        mean = node.inputs[1].producer()
        users = users_of(node.outputs[0])
        users += [user for cast in users if op_of(cast) == "Cast" for user in users_of(cast.outputs[0])]
        if mean and op_of(mean) == "ReduceMean" and any(op_of(u) == "Pow" or _is_square(u) for u in users):
            found |= {node, mean}
    return found


def _logged_probabilities(model: ir.Model) -> set[ir.Node]:
    """Each Log of a Softmax or a Sigmoid, with the arithmetic between them."""
    carriers = MOVES_VALUES | {"Add", "Clip", "Div", "Max", "Mul", "ReduceMean", "ReduceSum", "Sub"}
    since_probability: dict[ir.Value, frozenset[ir.Node]] = {}
    found: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        op = op_of(node)
        earlier = frozenset().union(*(since_probability.get(value, ()) for value in inputs_of(node)))
        if op in ("Sigmoid", "Softmax"):
            since_probability[node.outputs[0]] = frozenset({node})
        elif op == "Log" and earlier:
            found |= earlier | {node}
        # A longer chain is a network's own, such as a gated residual stream.
        elif op in carriers and 0 < len(earlier) < 8:
            since_probability |= dict.fromkeys(node.outputs, earlier | {node})
    return found
