"""Brings attention masks into a 16-bit type's range.

    before:  Softmax(scores + mask)
    after:   Softmax(scores + Clip(mask, -limit, limit))

A mask of -3.4e38 becomes -inf when narrowed, and a row masked throughout then gives NaN. Even
-65504 overflows once a score is added to it. Softmax cannot tell either from a milder value.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.magnitudes import BOUNDED, Magnitudes, fill_value, is_float
from modelgym_cli.graph.editing import MOVES_VALUES, Editor, inputs_of, lazy_tensor, op_of, users_of
from modelgym_cli.tensors.feeds import Array

# A quarter of fp16's range, so that three masks and a score can be summed. In bf16, far enough
# from the limit to survive the scaling inside fused attention.
MASK_MAGNITUDE = {ir.DataType.FLOAT16: 2.0**14, ir.DataType.BFLOAT16: 2.0**100}

_APPLIES_MASK = frozenset({"Add", "Max", "Sub", "Sum", "Where"})
_KEEPS_MASK = _APPLIES_MASK | MOVES_VALUES | {"Cast"}


@dataclass(frozen=True, kw_only=True)
class Masking:
    """Where a graph's attention masks are applied."""

    operands: list[tuple[ir.Node, int]]
    """Each node at which a mask meets the scores, with the mask's position among its inputs."""
    masked_scores: set[ir.Value]
    """The tensors from there to the Softmax."""


def find_masks(model: ir.Model, magnitudes: Magnitudes, limit: float, amax: Mapping[str, float]) -> Masking:
    """Find the masks that may exceed `limit`, and that only ever reach a Softmax.

    `amax` holds the measured amax of tensors, by name.
    """
    nodes = list(model.graph.all_nodes())
    candidates = _large_non_activations(nodes, magnitudes, limit)
    operands: list[tuple[ir.Node, int]] = []
    masked_scores: set[ir.Value] = set()
    for node in _nodes_reaching_only_softmax(nodes):
        scores = magnitudes.activations.intersection(inputs_of(node))
        # Scores that rival the milder mask would show through it, so the real one must stay.
        has_large_scores = any(amax.get(value.name or "", 0) > limit / 4 for value in scores - masked_scores)
        if not scores or has_large_scores:
            continue
        slots = _mask_slots(node, candidates, limit)
        operands += [(node, slot) for slot in slots]
        if slots or scores & masked_scores:
            masked_scores.update(node.outputs)
    return Masking(operands=operands, masked_scores=masked_scores)


def _large_non_activations(nodes: Sequence[ir.Node], magnitudes: Magnitudes, limit: float) -> set[ir.Value]:
    """Return the float tensors that may exceed `limit` and carry no signal: large constants, and what they make."""
    large = set(magnitudes.mask_inputs)
    for node in nodes:
        floats = [value for value in inputs_of(node) if is_float(value)]
        large.update(value for value in floats if _is_large_constant(value, magnitudes, limit))
        if op_of(node) in BOUNDED or magnitudes.activations.intersection(floats):
            continue
        if large.intersection(floats) or limit < abs(fill_value(node)) < math.inf:
            large.update(node.outputs)
    return {value for value in large - magnitudes.activations if is_float(value)}


def _is_large_constant(value: ir.Value, magnitudes: Magnitudes, limit: float) -> bool:
    constant = magnitudes.constant(value)
    return constant is not None and constant.amax > limit


def _nodes_reaching_only_softmax(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Return, in graph order, the nodes that keep a mask as it is and pass it to nothing but a Softmax."""
    found: set[ir.Node] = set()

    def ends_in_softmax(value: ir.Value) -> bool:
        if value.is_graph_output():
            return False
        return all(op_of(user) == "Softmax" or user in found for user in users_of(value))

    for node in reversed(nodes):
        if op_of(node) in _KEEPS_MASK and all(ends_in_softmax(value) for value in node.outputs):
            found.add(node)
    return [node for node in nodes if node in found]


def _mask_slots(node: ir.Node, candidates: set[ir.Value], limit: float) -> list[int]:
    if op_of(node) not in _APPLIES_MASK:
        return []
    return [slot for slot, value in enumerate(node.inputs) if value in candidates and not _is_bias(value, limit)]


def _is_bias(value: ir.Value, limit: float) -> bool:
    """Return whether this is a constant with several large values, whose differences matter. A mask has one."""
    if value.const_value is None:
        return False
    array = value.const_value.numpy()
    large_values = array[np.isfinite(array) & (np.abs(array) > limit)]
    return np.unique(large_values).size != 1


def soften_masks(model: ir.Model, masking: Masking, limit: float) -> None:
    """Clip each mask to `limit` where it meets the scores. Its other readers still get the original."""
    editor = Editor(model)
    softened: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
    for node, slot in masking.operands:
        mask = node.inputs[slot]
        assert mask is not None
        if (mask, node.graph) not in softened:
            softened[mask, node.graph] = _soften(editor, node, mask, limit)
        node.replace_input_with(slot, softened[mask, node.graph])


def _soften(editor: Editor, user: ir.Node, mask: ir.Value, limit: float) -> ir.Value:
    stem = f"{mask.name}.softened"
    tensor = mask.const_value
    if tensor is not None:
        clipped = lazy_tensor(lambda: _clip_finite(tensor.numpy(), limit), ir.DataType.FLOAT, tensor.shape.numpy())
        return editor.constant(stem, clipped)
    bounds = [editor.constant(f"{stem}.bound", np.array(bound, np.float32)) for bound in (-limit, limit)]
    return editor.before(user, "Clip", [mask, *bounds], stem, ir.DataType.FLOAT)


def _clip_finite(array: Array, limit: float) -> Array:
    return np.where(np.isinf(array), array, array.clip(-limit, limit))
