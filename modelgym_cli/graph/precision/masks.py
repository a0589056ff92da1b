"""Rewrites masked attention so that 16 bits give fp32's result, even on a row whose keys are all masked.

An additive mask holds 0 for a visible key, and a large negative number, the filler, for a masked one. The filler
decides the rewrite, which is shown for fp16:

    before:               Softmax(scores + mask)
    after, for -3.4e38:   Softmax(Min(scores, Where(mask < 0, -16384, 65504)))
    after, for -10000:    Softmax(scores + Max(mask - ReduceMax(mask), -16384))
    after, for the rest:  Softmax(scores + mask - ReduceMax(mask)), with that sum in fp32

In fp32, -3.4e38 absorbs any score, so a fully masked row is uniform. With -10000 it keeps its scores, with -1e9 they
are rounded to multiples of 64, and with -inf it is NaN. A plain sum in 16 bits matches only the last case.

What is computed from the mask alone is shared by the layers. TensorRT fuses the rest into its attention kernel.
"""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.magnitudes import Magnitudes
from modelgym_cli.graph.analysis.mask_values import MaskValues
from modelgym_cli.graph.analysis.masked_scores import MaskedScores
from modelgym_cli.graph.analysis.shape_inference import SymbolicShapes
from modelgym_cli.graph.editing import Editor, constant_scalar, inputs_of, op_of, opset_of, users_of
from modelgym_cli.graph.repair.normalize import remove_unused

_FP32 = ir.DataType.FLOAT
# How far below 0 a masked score is put. It is a quarter of fp16's range, and in bf16 far enough from the limit to
# survive the scaling inside fused attention.
MASK_MAGNITUDE = {ir.DataType.FLOAT16: 2.0**14, ir.DataType.BFLOAT16: 2.0**100}
# A larger score could show through a mask.
_LARGEST_SCORE = 2.0**12
# At or below this, `score + filler == filler` in fp32, for any score up to that size.
ABSORBING_FILLER = -(2.0**37)
# At or above this, `score + filler` keeps the score to within 0.01 in fp32.
_MILD_FILLER = -(2.0**17)
_AXES_AS_INPUT_OPSET = 18

_SOFTMAXES = frozenset({"LogSoftmax", "Softmax"})
_ADDS = frozenset({"Add", "Sub", "Sum"})
_PASS_THROUGH = frozenset({"Cast", "Identity"})
_NEEDS_FP32 = "a fully masked row would come out otherwise in 16 bits"


@dataclass(frozen=True, kw_only=True)
class Masking:
    """What the mixed-precision conversion must know about a graph's masks."""

    kept: dict[str, str] = field(default_factory=dict)
    """The names of the nodes that must stay in fp32, each with the reason."""
    safe_operands: set[tuple[ir.Node, int]] = field(default_factory=set)
    """Each node and input position that holds a mask which cannot make the node overflow."""
    masked_scores: set[ir.Value] = field(default_factory=set)
    """The tensors between a mask and its Softmax, whose measured amax is the mask's."""


def rewrite_masks(model: ir.Model, target: ir.DataType, amax: Mapping[str, float], keep: Collection[str]) -> Masking:
    """Rewrite the masks of an fp32 model, in place, for a conversion to `target`.

    `amax` holds the measured amax of tensors, and `keep` the nodes that will stay in fp32, both by name.
    """
    if not any(op_of(node) in _SOFTMAXES for node in model.graph.all_nodes()):
        return Masking()
    masking = _Rewriter(model, target, amax, keep).run()
    remove_unused(model)
    return masking


@dataclass(frozen=True, kw_only=True)
class _Block:
    """One Softmax of masked scores."""

    steps: list[ir.Node]
    """The nodes that mask the scores and add biases, in order."""
    tail: list[ir.Node]
    """The casts and reshapes that follow, and the Softmax."""

    @property
    def result(self) -> ir.Value:
        """The scores with every mask applied."""
        return self.steps[-1].outputs[0]


class _Rewriter:
    """Gives each block one of the forms in the module's docstring, or keeps it in fp32."""

    def __init__(self, model: ir.Model, target: ir.DataType, amax: Mapping[str, float], keep: Collection[str]) -> None:
        magnitudes = Magnitudes(model)
        self._model = model
        self._target = target
        self._amax = amax
        self._keep = keep
        self._scores = MaskedScores(model, magnitudes)
        self._values = MaskValues(magnitudes)
        self._nodes = _SharedNodes(model)
        self._order = {node: position for position, node in enumerate(model.graph.all_nodes())}
        self._masking = Masking()

    @functools.cached_property
    def _shapes(self) -> SymbolicShapes:
        return SymbolicShapes(self._model)

    def run(self) -> Masking:
        blocks = []
        for node in self._order:
            if op_of(node) in _SOFTMAXES and (block := self._find_block(node)):
                blocks.append(block)
        next_node: dict[ir.Node, ir.Node] = {}
        for graph in self._model.graphs():
            next_node.update(itertools.pairwise(graph))
        # In graph order, so that what blocks share comes before all of them.
        for block in sorted(blocks, key=lambda block: self._order[block.steps[-1]]):
            self._nodes.anchor = next_node[block.steps[-1]]
            self._rewrite(block)
        return self._masking

    def _find_block(self, softmax: ir.Node) -> _Block | None:
        steps = sorted(self._scores.steps_to(inputs_of(softmax)[0]), key=self._order.__getitem__)
        if not steps:
            return None
        tail = [softmax]
        while op_of(steps[-1]) in (*_PASS_THROUGH, "Flatten", "Reshape") and _has_one_reader(steps[-1]):
            tail.insert(0, steps.pop())
        return _Block(steps=steps, tail=tail)

    def _rewrite(self, block: _Block) -> None:
        self._masking.masked_scores.update(node.outputs[0] for node in [*block.steps, *block.tail[:-1]])
        if not all(map(self._is_plain_step, block.steps)):
            self._keep_block_in_fp32(block)
            return
        mask = self._combined_mask(block)
        if self._is_zero_or_minus_infinity(mask):
            # Both are exact in 16 bits.
            return
        masking_node = self._mask_in_16_bits(block, mask) if self._allows_16_bits(block) else None
        if masking_node is not None:
            self._masking.safe_operands.add((masking_node, 1))
            masking_node.name, block.steps[-1].name = block.steps[-1].name, masking_node.name
            block.result.replace_all_uses_with(masking_node.outputs[0])
            self._connect_to_tail(block, masking_node.outputs[0])
            return
        if any(map(self._may_be_huge, self._masks_of(block.steps))) and self._softmax_is_on_last_axis(block):
            self._sum_in_fp32(block, mask)
        else:
            self._keep_block_in_fp32(block)

    # What a block allows

    def _is_plain_step(self, step: ir.Node) -> bool:
        """Return whether the step only adds to scores or overwrites some, so that its mask can be taken apart."""
        op, masks, scores = op_of(step), self._scores.masks_at(step), self._scores.scores_at(step)
        if step.outputs[0].dtype != _FP32:
            return False
        if not masks:
            return op in _PASS_THROUGH or op in ("Add", "Sum")
        if len(scores) != 1:
            return False
        if op == "Sub":
            return step.inputs[1] in masks
        return op in ("Add", "Max", "Sum", "Where")

    def _is_zero_or_minus_infinity(self, mask: ir.Value) -> bool:
        values = self._values.of(mask)
        return values is not None and values <= {0, -math.inf}

    def _may_be_huge(self, mask: ir.Value) -> bool:
        values = self._values.of(mask) if mask.const_value is None else mask.const_value.numpy().flat
        return values is None or any(abs(value) > -_MILD_FILLER for value in values)

    def _allows_16_bits(self, block: _Block) -> bool:
        """Return whether only the Softmax reads the masked scores, no node is kept in fp32, and no score is huge."""
        if op_of(block.tail[-1]) != "Softmax" or not all(map(_has_one_reader, block.steps)):
            return False
        if any(node.name in self._keep for node in [*block.steps, *block.tail]):
            return False
        scores = {value for step in block.steps for value in self._scores.scores_at(step)}
        largest = max(self._amax.get(value.name or "", 0) for value in scores - self._masking.masked_scores)
        return largest <= MASK_MAGNITUDE[self._target] / 4

    def _softmax_is_on_last_axis(self, block: _Block) -> bool:
        """Return whether the Softmax runs along the last axis of the scores, as they are when they are masked."""
        softmax = block.tail[-1]
        axis = softmax.attributes.get_int("axis", -1)
        if axis == -1 and all(op_of(node) in _PASS_THROUGH for node in block.tail[:-1]):
            return True
        before, after = (self._shapes.dims(value) or value.shape for value in (block.result, inputs_of(softmax)[0]))
        if not before or not after:
            return False
        return before[-1] == after[-1] and axis in (-1, len(after) - 1)

    # The forms

    def _mask_in_16_bits(self, block: _Block, mask: ir.Value) -> ir.Node | None:
        """Return a node that masks the scores in 16 bits, if the mask's values allow one."""
        values = self._values.of(mask)
        if values is None or max(values) > 0:
            return None
        fillers = values - {0}
        on_last_axis = self._softmax_is_on_last_axis(block)
        if self._erases_scores(block, fillers) and (on_last_axis or len(fillers) == 1):
            masked = self._nodes.add("Min", self._unmasked(block), self._ceiling(mask, fillers))
        elif on_last_axis and min(fillers) >= _MILD_FILLER and self._operators_applying_masks(block) <= _ADDS:
            masked = self._nodes.add("Add", self._unmasked(block), self._relative_mask(mask))
        else:
            return None
        # Forget the new nodes, or a later `_sum_in_fp32` would keep them in fp32.
        self._nodes.take_new()
        return masked.producer()

    def _sum_in_fp32(self, block: _Block, mask: ir.Value) -> None:
        """Mask the scores in fp32, then subtract the mask's row maximum so that each row's top score fits 16 bits."""
        self._keep_in_fp32(block.steps, self._masks_of(block.steps))
        if self._allows_16_bits(block):
            # TensorRT fuses a Softmax that is followed by `Where(IsNaN(p), 0, p)` only if it is in 16 bits.
            self._masking.safe_operands.add((block.tail[0], 0))
        else:
            self._keep_in_fp32(block.tail)
        self._connect_to_tail(block, self._nodes.add("Sub", block.result, self._finite_row_max(mask)))
        self._keep_in_fp32(self._nodes.take_new())

    def _operators_applying_masks(self, block: _Block) -> set[str]:
        return {op_of(step) for step in block.steps if self._scores.masks_at(step)}

    def _erases_scores(self, block: _Block, fillers: Collection[float]) -> bool:
        """Return whether nothing is left of a masked score, because the filler absorbs it or takes its place."""
        only_overwrites = self._operators_applying_masks(block) == {"Where"}
        threshold = -2 * _LARGEST_SCORE if only_overwrites else ABSORBING_FILLER
        written = list(fillers)
        for mask in self._masks_of(step for step in block.steps if op_of(step) not in _ADDS):
            written += self._values.of(mask) or [0]
        return max(written) <= threshold

    def _ceiling(self, mask: ir.Value, fillers: Collection[float]) -> ir.Value:
        """Return what each score is limited to: far below any score where it is masked, and no limit elsewhere."""
        add, masked_score = self._nodes.add, -MASK_MAGNITUDE[self._target]
        lowered: ir.Value | float = masked_score
        if len(fillers) > 1:
            # In a fully masked row, the keys with the highest filler share the attention.
            lowered = add("Where", add("Less", mask, self._nodes.row_max(mask)), 2 * masked_score, lowered)
        if -math.inf in fillers:
            lowered = add("Where", add("IsInf", self._nodes.row_max(mask)), -math.inf, lowered)
        # TensorRT may compute the mask inside each attention kernel, where every node costs.
        if (is_unmasked := _unmasked_condition(mask)) is not None:
            return add("Where", is_unmasked, float(self._target.max), lowered)
        return add("Where", add("Less", mask, 0.0), lowered, float(self._target.max))

    def _relative_mask(self, mask: ir.Value) -> ir.Value:
        """Return the mask less each row's largest value, which makes that of a fully masked row 0."""
        add = self._nodes.add
        return add("Max", add("Sub", mask, self._nodes.row_max(mask)), -MASK_MAGNITUDE[self._target])

    def _finite_row_max(self, mask: ir.Value) -> ir.Value:
        row_max = self._nodes.row_max(mask)
        return self._nodes.add("Where", self._nodes.add("IsInf", row_max), 0.0, row_max)

    # Taking a block apart, and putting it together

    def _combined_mask(self, block: _Block) -> ir.Value:
        """Return all of a block's masks as one, which is what its steps make of scores of 0."""
        on_zeros: dict[ir.Value, ir.Value] = {}
        for step in block.steps:
            scores = self._scores.scores_at(step)
            inputs = [on_zeros.get(value, 0.0) if value in scores else value for value in inputs_of(step)]
            op = "Identity" if op_of(step) in _PASS_THROUGH else op_of(step)
            on_zeros[step.outputs[0]] = self._nodes.add(op, *inputs)
        return on_zeros[block.result]

    def _unmasked(self, block: _Block) -> ir.Value:
        """Return the scores with their biases, and without their masks."""
        unmasked: dict[ir.Value, ir.Value] = {}
        for step in block.steps:
            scores = [unmasked.get(value, value) for value in self._scores.scores_at(step)]
            unmasked[step.outputs[0]] = functools.reduce(functools.partial(self._nodes.add, "Add"), scores)
        return unmasked[block.result]

    def _connect_to_tail(self, block: _Block, scores: ir.Value) -> None:
        scores.shape = block.result.shape
        block.tail[0].replace_input_with(0, scores)
        for node in block.tail[:-1]:
            self._nodes.rename(node.outputs[0])

    def _keep_block_in_fp32(self, block: _Block) -> None:
        self._keep_in_fp32([*block.steps, *block.tail], self._masks_of(block.steps))

    def _keep_in_fp32(self, nodes: Collection[ir.Node], masks: Collection[ir.Value] = ()) -> None:
        """Keep these nodes, and those that make these masks."""
        for node in itertools.chain(nodes, *map(self._scores.makers_of, masks)):
            self._masking.kept[node.name or ""] = _NEEDS_FP32

    def _masks_of(self, steps: Iterable[ir.Node]) -> list[ir.Value]:
        return [mask for step in steps for mask in self._scores.masks_at(step)]


def _unmasked_condition(mask: ir.Value) -> ir.Value | None:
    """For a mask that is `0 + Where(condition, 0, filler)`, return the condition."""
    total = mask.producer()
    if total is None or op_of(total) != "Add":
        return None
    for zero, term in itertools.permutations(inputs_of(total)):
        where = term.producer()
        if constant_scalar(zero) == 0 and where is not None and op_of(where) == "Where":
            condition, *numbers = inputs_of(where)
            if constant_scalar(numbers[0]) == 0 and all(_is_number(number) for number in numbers):
                return condition
    return None


def _is_number(value: ir.Value) -> bool:
    return value.const_value is not None and len(value.const_value.shape) == 0


def _has_one_reader(node: ir.Node) -> bool:
    return not node.outputs[0].is_graph_output() and len(users_of(node.outputs[0])) == 1


class _SharedNodes:
    """Adds fp32 nodes before `anchor`. One that its scope already has is not made again, so layers share them."""

    anchor: ir.Node

    def __init__(self, model: ir.Model) -> None:
        self._editor = Editor(model)
        self._opset = opset_of(model)
        self._made: dict[tuple[object, ...], ir.Value] = {}
        self._new: list[ir.Node] = []
        # With one axis, a constant gives any mask an axis to reduce.
        self._number = functools.cache(lambda number: self._editor.constant("filler", np.array([number], np.float32)))
        self._last_axis = functools.cache(lambda: self._editor.constant("last_axis", np.array([-1], np.int64)))

    def add(self, op: str, *operands: ir.Value | float, **attributes: Sequence[int]) -> ir.Value:
        """Return the result of this operator. Numbers become constants."""
        inputs = [each if isinstance(each, ir.Value) else self._number(each) for each in operands]
        key = (self.anchor.graph, op, *inputs)
        if key not in self._made:
            dtype = ir.DataType.BOOL if op in ("IsInf", "Less") else _FP32
            node = self._editor.node(op, inputs, f"{self.anchor.name}.mask", dtype, attributes)
            self.anchor.prepend(node)
            self._new.append(node)
            self._made[key] = node.outputs[0]
        return self._made[key]

    def row_max(self, mask: ir.Value) -> ir.Value:
        """Return the largest value along the last axis, which is kept."""
        if self._opset >= _AXES_AS_INPUT_OPSET:
            return self.add("ReduceMax", mask, self._last_axis())
        return self.add("ReduceMax", mask, axes=[-1])

    def take_new(self) -> list[ir.Node]:
        """Return the nodes made since the last call."""
        new, self._new = self._new, []
        return new

    def rename(self, value: ir.Value) -> None:
        """Give a new name to a tensor whose values have changed."""
        value.name = self._editor.fresh(f"{value.name}.remasked")
