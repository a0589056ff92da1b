"""Finds attention masks, and follows the scores from where they meet one to the Softmax."""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.magnitudes import BOUNDED, Magnitudes, fill_value, is_float
from modelgym_cli.graph.analysis.shape_inference import ELEMENTWISE
from modelgym_cli.graph.editing import CONTROL_FLOW, MOVES_VALUES, inputs_of, op_of

# 16 bits can add a smaller number to a score and keep most of the score.
_SMALLEST_FILLER = 256

_APPLIES_MASK = frozenset({"Add", "Max", "Min", "Sub", "Sum", "Where"})
_KEEPS_MASK = (ELEMENTWISE | MOVES_VALUES | {"Concat", "Pad", "ReduceMax", "ScatterND", "Sum", "Trilu"}) - BOUNDED


class MaskedScores:
    """Tells masks from scores, in every scope of a model."""

    def __init__(self, model: ir.Model, magnitudes: Magnitudes) -> None:
        self._magnitudes = magnitudes
        # What no layer has made, and may hold a filler: large constants, tensors from outside, and what they make.
        self._may_be_mask: set[ir.Value] = set()
        self._masked: set[ir.Value] = set()
        for graph in model.graphs():
            self._may_be_mask.update(filter(is_float, graph.inputs))
            self._may_be_mask.update(filter(self._has_filler, graph.initializers.values()))
        for node in model.graph.all_nodes():
            self._classify_outputs(node)

    def _has_filler(self, value: ir.Value) -> bool:
        constant = self._magnitudes.constant(value)
        if constant is None or value.const_value is None:
            return False
        if constant.amax >= _SMALLEST_FILLER:
            return True
        return not constant.is_weight and bool(np.isinf(value.const_value.numpy()).any())

    def _classify_outputs(self, node: ir.Node) -> None:
        outputs = [value for value in node.outputs if is_float(value)]
        if op_of(node) in CONTROL_FLOW or abs(fill_value(node)) >= _SMALLEST_FILLER:
            self._may_be_mask.update(outputs)
        if op_of(node) not in _KEEPS_MASK:
            return
        if not self._may_be_mask.isdisjoint(node.inputs) and not self._reads_a_layer(node):
            self._may_be_mask.update(outputs)
        if self.masks_at(node) or not self._masked.isdisjoint(node.inputs):
            self._masked.update(outputs)

    def _reads_a_layer(self, node: ir.Node) -> bool:
        activations = self._magnitudes.activations
        return any(value in activations and value not in self._may_be_mask for value in node.inputs)

    def masks_at(self, node: ir.Node) -> list[ir.Value]:
        """Return the masks that this node applies to scores."""
        activations = self._magnitudes.activations
        if op_of(node) not in _APPLIES_MASK or activations.isdisjoint(node.inputs):
            return []
        masks = [value for value in inputs_of(node) if value in self._may_be_mask]
        # Where no operand comes from a layer, the scores are themselves an input of the model.
        return masks if self._reads_a_layer(node) else [value for value in masks if value not in activations]

    def scores_at(self, node: ir.Node) -> list[ir.Value]:
        """Return the node's other float inputs, which are scores and biases."""
        masks = self.masks_at(node)
        return [value for value in inputs_of(node) if is_float(value) and value not in masks]

    def steps_to(self, scores: ir.Value) -> set[ir.Node]:
        """Return the nodes that mask these scores, and those from there on. There are none if they are not masked."""
        steps: set[ir.Node] = set()
        pending = [scores]
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is not None and value in self._masked and node not in steps:
                steps.add(node)
                pending += self.scores_at(node)
        return steps

    def before_softmax(self) -> set[ir.Value]:
        """Return every tensor of masked scores on its way to a Softmax."""
        found: set[ir.Value] = set()
        for value in self._masked:
            if any(op_of(user) == "Softmax" for user in value.consumers()):
                found.update(step.outputs[0] for step in self.steps_to(value))
        return found

    def makers_of(self, mask: ir.Value) -> set[ir.Node]:
        """Return the nodes that the filler passes through on its way to this mask."""
        makers: set[ir.Node] = set()
        pending = [mask]
        while pending:
            node = pending.pop().producer()
            if node is not None and op_of(node) in _KEEPS_MASK and node not in makers:
                makers.add(node)
                pending += self._may_be_mask.intersection(inputs_of(node))
        return makers
