"""Finds the nodes whose values may be too large or too small for a 16-bit type.

A risk starts at an operator that can overflow, or at a constant that the type cannot hold. It follows the values until
something brings them back to their usual size. In an RMSNorm it starts at the Pow and ends at the Mul:

    Pow -> ReduceMean -> Sqrt -> Reciprocal -> Mul

With data, a node is also at risk if its values were measured near the type's limits.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from modelgym_cli.graph.analysis.dataflow import PRODUCTS, precedes_layer
from modelgym_cli.graph.analysis.folding import FP16_LARGEST, FP16_SMALLEST_NORMAL, vanishes
from modelgym_cli.graph.analysis.magnitudes import BOUNDED, Magnitudes, fill_value
from modelgym_cli.graph.editing import MATMULS_AND_CONVS, MOVES_VALUES, constant_array, inputs_of, op_of, users_of
from modelgym_cli.graph.precision.patterns import bias_after, is_square
from modelgym_cli.graph.precision.summary import FLOAT_LABELS

_SMALLEST_NORMAL = {ir.DataType.FLOAT16: FP16_SMALLEST_NORMAL, ir.DataType.BFLOAT16: 2.0**-126}
_LARGEST = {ir.DataType.FLOAT16: FP16_LARGEST, ir.DataType.BFLOAT16: 3.389e38}
# Samples never show the worst case, so a measured amax must leave this much room.
_HEADROOM = 2

_CAN_OVERFLOW = {
    "CumSum": "a long sum can overflow",
    "Exp": "an exponential can overflow",
    "Pow": "a power can overflow",
    "ReduceL1": "a long sum can overflow",
    "ReduceL2": "a sum of squares can overflow",
    "ReduceProd": "a long product can overflow",
    "ReduceSum": "a long sum can overflow",
    "ReduceSumSquare": "a sum of squares can overflow",
}
_KEEPS_INVERSE = MOVES_VALUES | {"Cast", "Sqrt"}


@dataclass(frozen=True, kw_only=True)
class _Risk:
    """Why a tensor may not fit."""

    cause: str
    is_certain: bool = False
    """A constant is known to put it out of range, where a pattern only may."""
    is_inverse: bool = False
    """The tensor is one over the value at risk, so multiplying by it normalizes."""


def find_out_of_range(
    operands: Mapping[ir.Node, Sequence[ir.Value]],
    target: ir.DataType,
    magnitudes: Magnitudes,
    amax: Mapping[str, float],
    masked_scores: Collection[ir.Value],
) -> dict[ir.Node, str]:
    """Return the nodes whose values may not fit `target`, each with the reason.

    Args:
        operands: The nodes to look at, in graph order, each with the float inputs that count.
        target: fp16 or bf16.
        magnitudes: What is known about the graph's constants.
        amax: The measured amax of tensors, by name.
        masked_scores: Tensors whose measured amax is that of a mask, and so does not count.
    """
    tracker = _RiskTracker(target, magnitudes)
    reasons = {}
    for node, inputs in operands.items():
        measured = [amax.get(value.name or "") for value in [*inputs, *node.outputs] if value not in masked_scores]
        if reason := tracker.visit(node, inputs) or _measured_reason(measured, target):
            reasons[node] = reason
    return reasons


def _measured_reason(measured: Sequence[float | None], target: ir.DataType) -> str | None:
    for amax in measured:
        if not amax:
            continue
        if amax * _HEADROOM > _LARGEST[target]:
            return f"measured values reach {amax:.3g}"
        if amax < _SMALLEST_NORMAL[target]:
            return f"measured values stay under {amax:.3g}"
    return None


class _RiskTracker:
    """Carries risks from each node's inputs to its outputs. Nodes must be visited in graph order."""

    def __init__(self, target: ir.DataType, magnitudes: Magnitudes) -> None:
        self._target = target
        self._magnitudes = magnitudes
        self._risks: dict[ir.Value, _Risk] = {}

    def visit(self, node: ir.Node, operands: Sequence[ir.Value]) -> str | None:
        """Return why the node is at risk, if it is, and pass that risk on."""
        incoming = self._incoming_risks(node, operands)
        own = self._own_risk(node, operands)
        risks = [own, *incoming] if own else incoming
        if not risks:
            return None
        risk = next((each for each in risks if each.is_certain), risks[0])
        if not _ends_risk(node, risk, incoming):
            is_inverse = _inverts(node) or (risk.is_inverse and op_of(node) in _KEEPS_INVERSE)
            self._risks |= dict.fromkeys(node.outputs, replace(risk, is_inverse=is_inverse))
        return risk.cause if risk is own else f"follows a node where {risk.cause}"

    def _incoming_risks(self, node: ir.Node, operands: Sequence[ir.Value]) -> list[_Risk]:
        risks = [self._risks[value] for value in operands if value in self._risks]
        # A mere suspicion stops at a MatMul or Conv, or one Exp would leave the whole network in fp32.
        if op_of(node) in MATMULS_AND_CONVS:
            return [risk for risk in risks if risk.is_certain]
        return risks

    def _own_risk(self, node: ir.Node, operands: Sequence[ir.Value]) -> _Risk | None:
        fill = fill_value(node)
        if math.isfinite(fill) and abs(fill) > _LARGEST[self._target]:
            return _Risk(cause=self._describe(fill, "large"), is_certain=True)
        for value in operands:
            if risk := self._constant_risk(node, value):
                return risk
        if op_of(node) in _CAN_OVERFLOW:
            return _Risk(cause=_CAN_OVERFLOW[op_of(node)])
        if is_square(node):
            return _Risk(cause="a square can overflow")
        return self._layer_risk(node) if op_of(node) in MATMULS_AND_CONVS else None

    def _layer_risk(self, layer: ir.Node) -> _Risk | None:
        """Return what a layer's weights, and the factors on its result, say about the size of that result."""
        alpha = abs(layer.attributes.get_float("alpha", 1.0))
        if alpha > _LARGEST[self._target]:
            return _Risk(cause=self._describe(alpha, "large"), is_certain=True)
        weights = [facts.amax for value in inputs_of(layer)[:2] if (facts := self._magnitudes.constant(value))]
        for factor in (alpha, *weights):
            if 0 < factor < _SMALLEST_NORMAL[self._target]:
                return _Risk(cause=self._describe(factor, "small"))
        users = users_of((bias_after(layer) or layer).outputs[0])
        if any(self._shrinks(user) and not _is_layer_scale(user, layer) for user in users):
            return _Risk(cause="a result that is scaled far down may be large")
        if any(map(self._magnifies, users)):
            return _Risk(cause="a result that is scaled far up may be tiny")
        return None

    def _magnifies(self, node: ir.Node) -> bool:
        """Return whether the node has a factor too large for the type, or a divisor too small."""
        if op_of(node) == "Div":
            return self._is_tiny_factor(node, inputs_of(node)[1])
        factors = map(self._magnitudes.constant, inputs_of(node)) if op_of(node) == "Mul" else ()
        return any(factor is not None and factor.amax > _LARGEST[self._target] for factor in factors)

    def _shrinks(self, node: ir.Node) -> bool:
        """Return whether the node has a factor too small for the type, or a divisor or a variance too large."""
        op = op_of(node)
        if op in ("BatchNormalization", "Div"):
            divisor = self._magnitudes.constant(inputs_of(node)[-1])
            if divisor is not None and divisor.amax > _LARGEST[self._target]:
                return True
        return op != "Div" and any(self._is_tiny_factor(node, value) for value in inputs_of(node))

    def _is_tiny_factor(self, node: ir.Node, operand: ir.Value) -> bool:
        op = op_of(node)
        is_factor = op in ("Div", "Mul") or (op == "BatchNormalization" and operand is node.inputs[1])
        factors = constant_array(operand) if is_factor else None
        return factors is not None and vanishes(factors, _SMALLEST_NORMAL[self._target])

    def _constant_risk(self, node: ir.Node, operand: ir.Value) -> _Risk | None:
        constant = self._magnitudes.constant(operand)
        if constant is None:
            return None
        op = op_of(node)
        is_divisor = op == "Div" and operand is node.inputs[1]
        if constant.amax > _LARGEST[self._target]:
            # A bound, a divisor or a statistic does not make the result large.
            is_statistic = op == "BatchNormalization" and operand in node.inputs[3:]
            is_harmless = is_divisor or is_statistic or op in ("Clip", "Max", "Min")
            return _Risk(cause=self._describe(constant.amax, "large"), is_certain=not is_harmless)
        # A tiny bias is harmless. A tiny epsilon or factor is not.
        is_tiny = 0 < constant.amax < _SMALLEST_NORMAL[self._target]
        if is_tiny and (constant.is_single_value or op in ("Mul", "Div")):
            return _Risk(cause=self._describe(constant.amax, "small"), is_certain=is_divisor)
        if self._is_tiny_factor(node, operand):
            return _Risk(cause=f"some factors are too small for {FLOAT_LABELS[self._target]}", is_certain=is_divisor)
        return None

    def _describe(self, constant: float, fault: str) -> str:
        return f"the constant {constant:.3g} is too {fault} for {FLOAT_LABELS[self._target]}"


def _ends_risk(node: ir.Node, risk: _Risk, incoming: Sequence[_Risk]) -> bool:
    """Return whether the node's outputs are back to their usual size."""
    op = op_of(node)
    if op in BOUNDED:
        return True
    if risk.is_certain:
        return False
    # Dividing by a norm or a count normalizes, and so does multiplying by its inverse.
    if op == "Div":
        return not _inverts(node)
    if op == "Mul":
        return any(each.is_inverse for each in incoming)
    return op == "BatchNormalization"


def _is_layer_scale(node: ir.Node, layer: ir.Node) -> bool:
    """Return whether the node is a transformer block's gain for each channel, which starts training at 1e-6."""
    if op_of(node) != "Mul" or op_of(layer) not in PRODUCTS:
        return False
    has_gains = any(value.const_value is not None and value.const_value.size > 1 for value in inputs_of(node))
    return has_gains and precedes_layer(node.outputs[0])


def _inverts(node: ir.Node) -> bool:
    """Return whether the node is `1 / x`, `c / x` or `x ** -c`, for a constant `c`."""
    op = op_of(node)
    if op == "Div":
        numerator = node.inputs[0]
        return numerator is not None and numerator.const_value is not None
    if op == "Pow":
        exponent = node.inputs[1]
        if exponent is None or exponent.const_value is None:
            return False
        return bool((exponent.const_value.numpy() < 0).all())
    return op == "Reciprocal"
