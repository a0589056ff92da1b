"""Learns from a few runs which axes of each tensor count texts or tokens, and what depends on which input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.graph.editing import CONTROL_FLOW, READS_SHAPE_ONLY, constant_tensor, op_of
from modelgym_cli.tensors.feeds import Array

Samples = dict[ir.Value, Array]
# Returns these tensors for each batch of random texts. A batch is given as its texts' lengths, and is padded to the
# longest. A row starts with the same tokens in every batch.
Probe = Callable[[Sequence[ir.Value], Sequence[Sequence[int]]], list[Samples]]

# The two batch sizes and the two widths are four primes, so the ratio of an axis's sizes shows what it counts.
_FEW_TEXTS = (5, 4)
MORE_TEXTS = (7, 4, 1)
# This text is in both batches, with more padding in the second.
PADDED_TEXT = 1
SHORTEST_ROW = max(MORE_TEXTS)
# A change under this share of a tensor's largest value is taken for rounding.
_ROUNDING = 1e-3
UNPACKED_HINT = "Build it without --pack. Engine.run_ragged still saves most of the padding."


def cannot_pack(node: ir.Node, reason: str) -> InputError:
    """Return the error for a node that stands in the way of packing. `reason` follows the node's name."""
    return InputError(f"The model cannot be packed: '{node.name}' ({node.op_type}) {reason}.", UNPACKED_HINT)


@dataclass(frozen=True, kw_only=True)
class Axis:
    """An axis whose size is `factor * texts ** self.texts * tokens ** self.tokens`."""

    factor: int
    texts: int = 0
    tokens: int = 0

    @property
    def is_fixed(self) -> bool:
        """Whether its size is the same for any input."""
        return not self.texts and not self.tokens


TEXTS = Axis(factor=1, texts=1)
TOKENS = Axis(factor=1, tokens=1)


class Survey:
    """What is known of the tensors of a normalized graph, before it is changed."""

    def __init__(self, graph: ir.Graph, mask: ir.Value, probe: Probe) -> None:
        self.probe = probe
        self.mask = mask
        self.varying = set(graph.inputs)
        """The tensors that are not constants."""
        self.content = set(graph.inputs) - {mask}
        """The tensors that depend on what the texts say. The other varying ones are side tensors."""
        self.from_mask = {mask}
        """The side tensors that depend on the mask's values."""
        for node in graph:
            self._follow(node)
        values = list(self.varying)
        few, more = probe(values, [_FEW_TEXTS, MORE_TEXTS])
        self.samples = more
        """Each varying tensor, on texts whose lengths are `MORE_TEXTS`."""
        self._few_samples = few
        self._axes = {value: _axes_of(few[value].shape, more[value].shape) for value in values}

    def _follow(self, node: ir.Node) -> None:
        if op_of(node) in CONTROL_FLOW:
            raise cannot_pack(node, "has a subgraph, in which tokens cannot be followed")
        if self.varying.isdisjoint(node.inputs):
            return
        if not all(isinstance(value.type, ir.TensorType | None) for value in node.outputs):
            raise cannot_pack(node, "gives a sequence, in which tokens cannot be followed")
        outputs = [value for value in node.outputs if value.name]
        self.varying.update(outputs)
        if op_of(node) in READS_SHAPE_ONLY:
            return
        if not self.content.isdisjoint(node.inputs):
            self.content.update(outputs)
        elif not self.from_mask.isdisjoint(node.inputs):
            self.from_mask.update(outputs)

    def is_regular(self, value: ir.Value) -> bool:
        """Return whether each axis's size is a product of the numbers of texts and tokens, and a constant."""
        return self._axes.get(value, ()) is not None

    def axes(self, value: ir.Value) -> tuple[Axis, ...]:
        """Return a tensor's axes. There are none if it is not regular, or is computed from constants alone."""
        if (tensor := constant_tensor(value)) is not None:
            return tuple(Axis(factor=size) for size in tensor.shape.numpy())
        return self._axes.get(value) or ()

    def token_axes(self, value: ir.Value) -> int:
        """Return how often the tokens index a tensor: once for hidden states, and twice for attention's scores."""
        return sum(axis.tokens for axis in self.axes(value))

    def is_per_token(self, value: ir.Value) -> bool:
        """Return whether a tensor is `[texts, tokens, ...]`, with its other axes fixed."""
        axes = self.axes(value)
        return axes[:2] == (TEXTS, TOKENS) and all(axis.is_fixed for axis in axes[2:])

    def is_per_text(self, value: ir.Value) -> bool:
        """Return whether a tensor is `[texts, ...]`, with its other axes fixed."""
        axes = self.axes(value)
        return axes[:1] == (TEXTS,) and all(axis.is_fixed for axis in axes[1:])

    def keeps_its_values(self, value: ir.Value, on_full_row: Array) -> bool:
        """Return whether a tensor holds the same numbers, however often, in both batches and for a full row."""
        numbers = np.unique(on_full_row)
        return all(np.array_equal(np.unique(each[value]), numbers) for each in (self._few_samples, self.samples))

    def changes_with_padding(self, value: ir.Value) -> bool:
        """Return whether more padding is seen to change a result for a text, or for its real tokens."""
        if value not in self.varying or not (self.is_per_text(value) or self.is_per_token(value)):
            return False
        less, more = (each[value][PADDED_TEXT].astype(np.float64) for each in (self._few_samples, self.samples))
        if self.is_per_token(value):
            less, more = (each[: MORE_TEXTS[PADDED_TEXT]] for each in (less, more))
        sizes = np.abs(self.samples[value].astype(np.float64))
        largest = sizes.max(initial=0, where=np.isfinite(sizes))
        return not np.allclose(less, more, rtol=0, atol=_ROUNDING * largest, equal_nan=True)


def _axes_of(few: Sequence[int], more: Sequence[int]) -> tuple[Axis, ...] | None:
    if len(few) != len(more):
        return None
    axes = []
    for sizes in zip(few, more, strict=True):
        if (axis := _axis_of(*sizes)) is None:
            return None
        axes.append(axis)
    return tuple(axes)


def _axis_of(few: int, more: int) -> Axis | None:
    for texts, tokens in product(range(2), range(3)):
        few_units, more_units = (len(run) ** texts * max(run) ** tokens for run in (_FEW_TEXTS, MORE_TEXTS))
        if few % few_units == 0 and few // few_units * more_units == more:
            return Axis(factor=few // few_units, texts=texts, tokens=tokens)
    return None
