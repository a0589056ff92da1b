"""Brings attention masks into a 16-bit type's range.

A mask of -3.4e38 becomes -inf when narrowed, and a row masked throughout then gives NaN. Even
-65504 overflows once a score is added to it. Softmax cannot tell either from a milder value.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.magnitudes import BOUNDED, Magnitudes, is_float
from modelgym_cli.graph.editing import MOVES_VALUES, Editor, inputs_of, lazy_tensor, op_of, users_of

# A quarter of fp16's range, so that three masks and a score can be summed. In bf16, far enough
# from the limit to survive the scaling inside fused attention.
MASK_MAGNITUDE = {ir.DataType.FLOAT16: 2.0**14, ir.DataType.BFLOAT16: 2.0**100}

_APPLIES_MASK = frozenset({"Add", "Max", "Sub", "Sum", "Where"})
_KEEPS_MASK = _APPLIES_MASK | MOVES_VALUES | {"Cast"}


@dataclass
class Masking:
    operands: list[tuple[ir.Node, int]] = field(default_factory=list)
    """Where a mask meets the scores."""
    masked_scores: set[ir.Value] = field(default_factory=set)
    """The tensors from there to the Softmax."""


def find_masks(model: ir.Model, sizes: Magnitudes, limit: float, peaks: Mapping[str, float]) -> Masking:
    """Masks that may exceed `limit`, and that only ever reach a Softmax."""
    nodes = list(model.graph.all_nodes())
    softmax_only = _softmax_only(nodes)
    large = dict.fromkeys(sizes.mask_inputs, math.inf)
    found = Masking()

    def magnitude(value: ir.Value) -> float:
        facts = sizes.constant(value)
        return facts.peak if facts else large.get(value, 0.0)

    for node in nodes:
        floats = [value for value in inputs_of(node) if is_float(value)]
        scores = [value for value in floats if value in sizes.activations]
        if not scores:
            if op_of(node) not in BOUNDED:
                large |= dict.fromkeys(node.outputs, max(map(magnitude, floats), default=_fill_value(node)))
            continue
        # Scores that rival the milder mask would show through it, so the real one must stay.
        if node not in softmax_only or any(
            peaks.get(value.name or "", 0) > limit / 4 and value not in found.masked_scores for value in scores
        ):
            continue
        operands = [
            (node, index)
            for index, value in enumerate(node.inputs)
            if op_of(node) in _APPLIES_MASK
            and value is not None
            and value in floats
            and value not in scores
            and magnitude(value) > limit
            and _has_one_large_value(value, limit)
        ]
        found.operands += operands
        if operands or found.masked_scores.intersection(scores):
            found.masked_scores.update(node.outputs)
    return found


def _softmax_only(nodes: list[ir.Node]) -> set[ir.Node]:
    reaching: set[ir.Node] = set()
    for node in reversed(nodes):
        if op_of(node) in _KEEPS_MASK and all(
            not value.is_graph_output()
            and all(op_of(user) == "Softmax" or user in reaching for user in users_of(value))
            for value in node.outputs
        ):
            reaching.add(node)
    return reaching


def _fill_value(node: ir.Node) -> float:
    fill = node.attributes.get_tensor("value") if op_of(node) == "ConstantOfShape" else None
    size = 0.0 if fill is None else abs(float(fill.numpy().item()))
    return size if math.isfinite(size) else 0.0


def _has_one_large_value(value: ir.Value, limit: float) -> bool:
    """A constant with several is a bias whose differences matter, not a mask."""
    if value.const_value is None:
        return True
    array = value.const_value.numpy()
    return np.unique(array[np.isfinite(array) & (np.abs(array) > limit)]).size == 1


def soften_masks(model: ir.Model, masking: Masking, limit: float) -> None:
    editor = Editor(model)
    softened: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
    for node, index in masking.operands:
        mask = node.inputs[index]
        assert mask is not None
        if (mask, node.graph) not in softened:
            softened[mask, node.graph] = _soften(editor, node, mask, limit)
        node.replace_input_with(index, softened[mask, node.graph])


def _soften(editor: Editor, user: ir.Node, mask: ir.Value, limit: float) -> ir.Value:
    stem = f"{mask.name}.softened"
    if (tensor := mask.const_value) is not None:
        clipped = lazy_tensor(
            lambda: np.where(np.isinf(array := tensor.numpy()), array, array.clip(-limit, limit)),
            ir.DataType.FLOAT,
            tensor.shape.numpy(),
        )
        return editor.constant(stem, clipped)
    bounds = [editor.constant(f"{stem}.bound", np.array(bound, np.float32)) for bound in (-limit, limit)]
    return editor.before(user, "Clip", [mask, *bounds], stem, ir.DataType.FLOAT)
