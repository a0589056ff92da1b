"""What can be told about the size of a graph's values without running it."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import MOVES_VALUES, constant_scalar, inputs_of, op_of, users_of

# A longer vector is a bias or a table. Rotary frequencies, which must stay exact, are shorter.
_LONGEST_CONTROL_VECTOR = 256

# Their results are of modest size whatever goes in.
BOUNDED = frozenset(
    {
        *("Atan", "Cos", "Erf", "GroupNormalization", "HardSigmoid", "Hardmax", "InstanceNormalization"),
        *("LayerNormalization", "Log", "LpNormalization", "MeanVarianceNormalization", "RMSNormalization"),
        *("Sigmoid", "Sign", "Sin", "Softmax", "Softsign", "Tanh"),
    }
)


@dataclass(frozen=True)
class ConstantFacts:
    peak: float
    """The largest finite magnitude."""
    is_weight: bool
    is_single_value: bool


class Magnitudes:
    def __init__(self, model: ir.Model) -> None:
        self.constant = functools.cache(_constant_facts)
        self.activations: set[ir.Value] = set()
        """Floats that carry the model's signal. The rest come from masks, positions, shapes and scalars."""
        self.folded: set[ir.Value] = set()
        """Tensors that depend on constants alone."""
        self.mask_inputs = {value for value in model.graph.inputs if _is_float_mask(value)}
        for graph in model.graphs():
            self.activations |= {value for value in graph.inputs if is_float(value)} - self.mask_inputs
            self.folded.update(graph.initializers.values())
        for node in model.graph.all_nodes():
            self._classify(node)

    def _classify(self, node: ir.Node) -> None:
        inputs = inputs_of(node)
        has_scope = op_of(node) in ("If", "Loop", "Scan")
        if inputs and not has_scope and all(value in self.folded for value in inputs):
            self.folded.update(node.outputs)
        opaque = has_scope or bool(node.domain) or node.op_type == "DequantizeLinear"
        if opaque or any(value in self.activations or self._is_weight(value) for value in inputs):
            self.activations.update(value for value in node.outputs if is_float(value))

    def _is_weight(self, value: ir.Value) -> bool:
        facts = self.constant(value)
        return facts is not None and facts.is_weight


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _constant_facts(value: ir.Value) -> ConstantFacts | None:
    if value.const_value is None or not is_float(value) or value.const_value.size == 0:
        return None
    array = value.const_value.numpy()
    if array.dtype != np.float32:
        array = array.astype(np.float32)
    low, high = float(array.min()), float(array.max())
    peak = max(-low, high)
    if not np.isfinite(peak):
        peak = float(np.abs(array[np.isfinite(array)]).max(initial=0))
    is_table = array.size > _LONGEST_CONTROL_VECTOR or sum(size > 1 for size in array.shape) > 1
    is_stored_mask = high <= 0 and low <= -1e4
    return ConstantFacts(peak, is_table and not is_stored_mask, low == high)


def _is_float_mask(value: ir.Value) -> bool:
    """Named as one, or only ever read as `1 - x`."""

    def only_inverted(tensor: ir.Value) -> bool:
        return all(
            only_inverted(node.outputs[0])
            if op_of(node) in MOVES_VALUES | {"Cast"} and not node.outputs[0].is_graph_output()
            else op_of(node) == "Sub" and constant_scalar(node.inputs[0]) == 1
            for node in users_of(tensor)
        )

    return is_float(value) and ("mask" in (value.name or "").lower() or only_inverted(value))
