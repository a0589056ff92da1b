"""Makes the trunk right for rows that hold several texts.

    a table by position:   x + table[:length]       ->  x + table[positions]
    a bias by distance:    scores + bias(length)    ->  scores + bias(L), a constant
    the padding mask:      scores + hide(padding)   ->  scores + hide(other segments), with any window
    an index by distance:  GatherElements(x, index)  stays as it is
    a running count:       CumSum(x)                ->  CumSum(x) - what it had reached before the text

A side tensor is judged by its values and not by its nodes, since each exporter writes these in its own way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import Editor, inputs_of, op_of
from modelgym_cli.graph.packing.probing import MORE_TEXTS, PADDED_TEXT, TEXTS, TOKENS, Survey, cannot_pack
from modelgym_cli.graph.packing.trunk import BROADCASTS, Split, counts_tokens
from modelgym_cli.tensors.feeds import Array

# A score that is lowered by this much has no weight in fp32, so a lower filler gives the same result.
_HIDING_FILLER = -1e4
_LOWEST = np.finfo(np.float32).min
# Kernels may round a sine differently at the end of a vector than in its middle.
_ROUNDING = 1e-6
_TAKES_A_SHAPE = frozenset({"Expand", "Reshape", "Slice"})
_UNKNOWN_SIDE = "reads '{}', which is not a padding mask, a table by position or a bias by distance"


@dataclass(frozen=True, kw_only=True)
class Rows:
    """The inputs that say where the texts lie in the rows, and a row's length."""

    segments: ir.Value
    positions: ir.Value
    length: int


def pack_trunk(editor: Editor, survey: Survey, split: Split, nodes: Sequence[ir.Node], rows: Rows) -> None:
    """Rewrite these nodes of the trunk, in place."""
    uses = [
        (node, index, value)
        for node in nodes
        for index, value in enumerate(node.inputs)
        if value in survey.varying and value not in survey.content
    ]
    (full_row,) = survey.probe([value for _, _, value in uses], [[rows.length]])
    rewriter = _Rewriter(editor, survey, rows, full_row)
    for node, index, value in uses:
        rewriter.replace_side(node, index, value)
    for block in split.attention:
        if rewriter.masking.isdisjoint(block.steps):
            raise cannot_pack(block.softmax, "is attention that the padding mask does not reach")
    for node in nodes:
        if counts_tokens(node, survey):
            rewriter.restart_count(node)


class _Rewriter:
    """Adds nodes at the graph's end, to be sorted later. What is asked for twice is made once, so layers share it."""

    def __init__(self, editor: Editor, survey: Survey, rows: Rows, full_row: Mapping[ir.Value, Array]) -> None:
        self._editor = editor
        self._survey = survey
        self._rows = rows
        # Each side tensor, for one text that fills a row.
        self._full_row = full_row
        self._made: dict[tuple[object, ...], ir.Value] = {}
        self.masking: set[ir.Node] = set()
        """The nodes that now keep texts from seeing each other."""

    def replace_side(self, node: ir.Node, index: int, side: ir.Value) -> None:
        """Give the node the packed form of a side tensor, if the one that it has would not do."""
        survey = self._survey
        if not survey.token_axes(side):
            is_shape = index > 0 and op_of(node) in _TAKES_A_SHAPE
            is_steady = survey.keeps_its_values(side, self._full_row[side])
            if side in survey.from_mask or not survey.is_regular(side) or not (is_shape or is_steady):
                raise cannot_pack(node, f"reads '{side.name}', which depends on the length of the text")
            return
        if op_of(node) == "GatherElements" and index == 1 and self._is_index_by_distance(side):
            return
        axes = survey.axes(node.outputs[0])
        is_plain = axes.count(TEXTS) == 1 and all(axis.is_fixed or axis in (TEXTS, TOKENS) for axis in axes)
        packed = None
        if op_of(node) in BROADCASTS and is_plain:
            is_scores = axes[0] == TEXTS and axes[-2:] == (TOKENS, TOKENS)
            packed = self._for_scores(node, side) if is_scores else self._by_position(node, side)
        if packed is None:
            raise cannot_pack(node, _UNKNOWN_SIDE.format(side.name))
        node.replace_input_with(index, packed)

    def restart_count(self, node: ir.Node) -> None:
        """Make a CumSum along the row start anew at each text."""
        total = node.outputs[0]
        readers = list(total.uses())
        starts = self._add("Sub", np.arange(self._rows.length, dtype=np.int32)[None], self._rows.positions)
        before = self._add("GatherElements", self._add("Sub", total, inputs_of(node)[0]), starts, axis=1)
        restarted = self._add("Sub", total, before)
        for reader, index in readers:
            reader.replace_input_with(index, restarted)

    def _is_index_by_distance(self, side: ir.Value) -> bool:
        """Return whether the side tensor picks by the distance between two tokens alone, as DeBERTa's does."""
        if side in self._survey.from_mask or self._survey.axes(side)[-2:] != (TOKENS, TOKENS):
            return False
        full, sample = self._full_row[side], self._survey.samples[side]
        corner = full[(0,) * (full.ndim - 2)][: sample.shape[-1], : sample.shape[-1]]
        return _is_by_distance(full) and _is_close(sample, corner)

    def _by_position(self, node: ir.Node, side: ir.Value) -> ir.Value | None:
        """Return a lookup by each token's position, or None if the side tensor depends on more than that."""
        axes = self._survey.axes(node.outputs[0])
        if axes.count(TOKENS) != 1:
            return None
        leading = (axes.index(TEXTS), axes.index(TOKENS))
        full, sample = (
            np.moveaxis(_with_rank(array, len(axes)), leading, (0, 1))
            for array in (self._full_row[side], self._survey.samples[side])
        )
        table = full[0]
        if not all(_is_close(row[:n], table[:n]) for row, n in zip(_each_text(sample), MORE_TEXTS, strict=True)):
            return None
        gathered = self._add("Gather", table, self._rows.positions)
        if leading == (0, 1):
            return gathered
        order = [*leading, *(index for index in range(len(axes)) if index not in leading)]
        return self._add("Transpose", gathered, perm=tuple(np.argsort(order).tolist()))

    def _for_scores(self, node: ir.Node, side: ir.Value) -> ir.Value | None:
        """Return the packed form of a mask or a bias, or None if it depends on more than distance and padding."""
        rank = len(self._survey.axes(node.outputs[0]))
        full = _square(_with_rank(self._full_row[side], rank), self._rows.length)
        sample = _each_text(_square(_with_rank(self._survey.samples[side], rank), max(MORE_TEXTS)))
        if not _is_by_distance(full):
            return None
        if not all(
            _is_close(row[..., :n, :n], full[0, ..., :n, :n]) for row, n in zip(sample, MORE_TEXTS, strict=True)
        ):
            return None
        # This is what the last token of a padded text has for the padding next to it.
        end = MORE_TEXTS[PADDED_TEXT]
        fillers = sample[PADDED_TEXT][..., end - 1, end]
        # A mask treats that unlike a real next token. A causal one hides both, and shows a token only itself.
        shown = full[0, ..., 0, 0] if side in self._survey.from_mask else fillers
        if _is_close(fillers, full[0, ..., 0, 1]) and _is_close(fillers, shown):
            return self._constant(_without_repeats(full))
        self.masking.add(node)
        return self._segment_mask(node, full, np.asarray(fillers.flat[0]))

    def _segment_mask(self, node: ir.Node, full: Array, filler: Array) -> ir.Value | None:
        """Return a mask that is `full` within a text, and `filler` between texts."""
        segments, rank = self._rows.segments, full.ndim
        queries = self._add("Unsqueeze", segments, np.array([*range(1, rank - 2), rank - 1], np.int64))
        keys = self._add("Unsqueeze", segments, np.arange(1, rank - 1, dtype=np.int64))
        seen = self._add("Equal", queries, keys)
        window = full != filler
        if not window.all():
            seen = self._add("And", seen, _without_repeats(window))
        if full.dtype == bool:
            return self._add("Not", seen) if filler else seen
        is_added = op_of(node) == "Add" and filler <= _HIDING_FILLER
        if is_added:
            # Each token sees itself, so no row is fully masked. This filler has the cheapest form in 16 bits.
            filler = np.asarray(_LOWEST)
        shown = np.unique(full[window])
        if len(shown) == 1:
            return self._add("Where", seen, np.asarray(shown[0]), filler)
        if not is_added:
            return None
        bias = _without_repeats(np.where(window, full, np.float32(0)))
        return self._add("Add", bias, self._add("Where", seen, np.zeros((), np.float32), filler))

    def _constant(self, array: Array) -> ir.Value:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            self._made[key] = self._editor.constant("packing.constant", array.copy())
        return self._made[key]

    def _add(self, op: str, *operands: ir.Value | Array, **attributes: Any) -> ir.Value:
        inputs = [each if isinstance(each, ir.Value) else self._constant(each) for each in operands]
        key = (op, *inputs, *attributes.items())
        if key not in self._made:
            node = self._editor.node(op, inputs, f"packing.{op.lower()}", None, attributes)
            self._editor.model.graph.append(node)
            self._made[key] = node.outputs[0]
        return self._made[key]


def _is_by_distance(square: Array) -> bool:
    """Return whether each diagonal is constant. Such a tensor is the same wherever in the row a text lies."""
    return _is_close(square[..., 1:, 1:], square[..., :-1, :-1])


def _with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _square(array: Array, length: int) -> Array:
    return np.broadcast_to(array, (*array.shape[:-2], length, length))


def _each_text(sample: Array) -> Array:
    return np.broadcast_to(sample, (len(MORE_TEXTS), *sample.shape[1:]))


def _without_repeats(array: Array) -> Array:
    """Leave to broadcasting each axis along which nothing changes."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array


def _is_close(first: Array, second: Array) -> bool:
    return bool(np.allclose(first, second, rtol=_ROUNDING, atol=_ROUNDING))
