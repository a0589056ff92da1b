"""Tells what it can about the size of a graph's values without running it."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import CONTROL_FLOW, MOVES_VALUES, inputs_of, is_one_minus, op_of, users_of

# A longer vector is a bias or a table. Rotary frequencies, which must stay exact, are shorter.
_LONGEST_CONTROL_VECTOR = 256
# A constant that reaches this and has no positive value is an attention mask.
_STORED_MASK_VALUE = -1e4

NORMALIZATIONS = {
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "LpNormalization",
    "MeanVarianceNormalization",
    "RMSNormalization",
}
_SATURATING = {"Atan", "Erf", "HardSigmoid", "Hardmax", "Sigmoid", "Sign", "Softmax", "Softsign", "Tanh"}
# Their results are of modest size whatever goes in.
BOUNDED = frozenset(NORMALIZATIONS | _SATURATING | {"Cos", "Log", "Sin"})


@dataclass(frozen=True, kw_only=True)
class ConstantFacts:
    """What a float constant's values show."""

    amax: float
    """The largest finite magnitude."""
    is_weight: bool
    """It looks learned, unlike a scalar, a short vector or a mask."""
    is_single_value: bool
    """All its elements are equal."""


class Magnitudes:
    """Sorts a graph's tensors by where their values come from."""

    def __init__(self, model: ir.Model) -> None:
        self.constant = functools.cache(_constant_facts)
        """Return the facts about a float constant, or None for any other tensor. Each is read once."""
        self.mask_inputs = {value for value in model.graph.inputs if _is_float_mask(value)}
        """The model's float inputs that are masks."""
        self.activations: set[ir.Value] = set()
        """Floats that carry the model's signal. The rest come from masks, positions, shapes and scalars."""
        self.folded: set[ir.Value] = set()
        """Tensors that depend on constants alone."""
        for graph in model.graphs():
            self.activations |= {value for value in graph.inputs if is_float(value)} - self.mask_inputs
            self.folded.update(graph.initializers.values())
        for node in model.graph.all_nodes():
            self._classify_outputs(node)

    def _classify_outputs(self, node: ir.Node) -> None:
        inputs = inputs_of(node)
        has_subgraph = op_of(node) in CONTROL_FLOW
        if inputs and not has_subgraph and self.folded.issuperset(inputs):
            self.folded.update(node.outputs)
        is_opaque = has_subgraph or bool(node.domain) or node.op_type == "DequantizeLinear"
        if is_opaque or any(self._carries_signal(value) for value in inputs):
            self.activations.update(value for value in node.outputs if is_float(value))

    def _carries_signal(self, value: ir.Value) -> bool:
        if value in self.activations:
            return True
        constant = self.constant(value)
        return constant is not None and constant.is_weight


def is_float(value: ir.Value) -> bool:
    """Return whether the tensor is known to have a float type."""
    return value.dtype is not None and value.dtype.is_floating_point()


def fill_value(node: ir.Node) -> float:
    """Return the value that a ConstantOfShape fills its output with, or 0 for any other node."""
    if op_of(node) != "ConstantOfShape":
        return 0.0
    fill = node.attributes.get_tensor("value")
    return 0.0 if fill is None else float(fill.numpy().item())


def _constant_facts(value: ir.Value) -> ConstantFacts | None:
    if value.const_value is None or not is_float(value) or value.const_value.size == 0:
        return None
    array = value.const_value.numpy().astype(np.float32, copy=False)
    low, high = float(array.min()), float(array.max())
    amax = max(-low, high)
    if not np.isfinite(amax):
        amax = float(np.abs(array[np.isfinite(array)]).max(initial=0))
    is_table = array.size > _LONGEST_CONTROL_VECTOR or array.squeeze().ndim > 1
    is_stored_mask = high <= 0 and low <= _STORED_MASK_VALUE
    return ConstantFacts(amax=amax, is_weight=is_table and not is_stored_mask, is_single_value=low == high)


def _is_float_mask(value: ir.Value) -> bool:
    return is_float(value) and ("mask" in (value.name or "").lower() or _is_only_inverted(value))


def _is_only_inverted(value: ir.Value) -> bool:
    """Return whether the tensor is only ever read as `1 - x`, perhaps after reshapes and casts."""
    for node in users_of(value):
        keeps_values = op_of(node) in MOVES_VALUES or op_of(node) == "Cast"
        if keeps_values and not node.outputs[0].is_graph_output():
            if not _is_only_inverted(node.outputs[0]):
                return False
        elif not is_one_minus(node):
            return False
    return True
