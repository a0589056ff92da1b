"""Applies the masks of ONNX Runtime's attention operators to scores of [batch, heads, queries, keys].

    [batch]                      how many keys each row has
    [2 * batch]                  where each row's keys end, and then where they start
    [3 * batch + 2]              how many keys each row has, and then offsets that only packed kernels read
    [batch, keys]                0 for a hidden key
    [batch, queries, keys]       the same, for each query
    [batch, 1, most, most]       the same, of which the top left corner counts

A hidden score is lowered by `mask_filter_value`. One that lies ahead of a causal query is lowered by the lowest float.
"""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import Editor
from modelgym_cli.graph.precision.masks import ABSORBING_FILLER, MASK_MAGNITUDE
from modelgym_cli.graph.repair.inference import float_type_of, rank_of, shape_of
from modelgym_cli.graph.repair.rule import Declined, Writer

_DEFAULT_FILLER = -10000.0
_AXES_AS_INPUT_OPSET = 18
_ZERO, _LOWEST = np.float32(0), np.finfo(np.float32).min
# What each run of the rule has written. The layers of a model share one mask, as they did before they were fused.
_WRITTEN: WeakKeyDictionary[Editor, dict[Hashable, ir.Value]] = WeakKeyDictionary()

# A tensor, and its axis that counts something.
Axis = tuple[ir.Value, int]


class Mask:
    """What one attention node hides."""

    def __init__(self, node: ir.Node, given: ir.Value | None, queries: Axis, keys: Axis, writer: Writer) -> None:
        self._node = node
        self._given = given
        self._queries, self._keys = queries, keys
        self._writer = writer
        self._is_causal = bool(node.attributes.get_int("unidirectional", 0))
        self._filler = node.attributes.get_float("mask_filter_value", _DEFAULT_FILLER)

    def apply(self, scores: ir.Value) -> ir.Value:
        """Return the masked scores."""
        if self._given is None and not self._is_causal:
            return scores
        dtype = float_type_of(self._queries[0])
        sizes = (self._identity(self._queries), self._identity(self._keys))
        key = (self._node.graph, self._given, self._is_causal, self._filler, dtype, sizes)
        # A 16-bit file is never converted, so it gets here the forms that `precision/masks.py` gives the others.
        is_ceiling = dtype in MASK_MAGNITUDE and self._filler <= ABSORBING_FILLER
        written = _WRITTEN.setdefault(self._writer.editor, {})
        if key not in written:
            written[key] = self._as_ceiling(dtype) if is_ceiling else self._as_term(dtype)
        return self._writer.add("Min" if is_ceiling else "Add", scores, written[key])

    def _as_ceiling(self, dtype: ir.DataType) -> ir.Value:
        add = self._writer.add
        bounds = (np.array(bound, dtype.numpy()) for bound in (-MASK_MAGNITUDE[dtype], dtype.max))
        return add("Where", add("Less", self._additive(), _ZERO), *bounds)

    def _as_term(self, dtype: ir.DataType) -> ir.Value:
        add, mask = self._writer.add, self._additive()
        if dtype not in MASK_MAGNITUDE:
            return mask
        if self._writer.opset >= _AXES_AS_INPUT_OPSET:
            largest = add("ReduceMax", mask, [-1])
        else:
            largest = add("ReduceMax", mask, axes=[-1])
        return add("Cast", add("Max", add("Sub", mask, largest), np.float32(-MASK_MAGNITUDE[dtype])), to=dtype)

    def _additive(self) -> ir.Value:
        """Return what is added to the scores, in fp32."""
        add = self._writer.add
        if self._given is None:
            return add("Where", self._not_ahead(), _ZERO, _LOWEST)
        mask = add("Where", self._seen(self._given), _ZERO, np.float32(self._filler))
        return add("Where", self._not_ahead(), mask, _LOWEST) if self._is_causal else mask

    def _not_ahead(self) -> ir.Value:
        add = self._writer.add
        rows = add("Unsqueeze", self._positions(self._queries), [0, 1, 3])
        not_ahead = add("LessOrEqual", self._positions(self._keys), rows)
        if self._identity(self._queries) == self._identity(self._keys):
            return not_ahead
        # Where there are more keys than queries, ONNX Runtime lets the last query see them all.
        return add("Or", not_ahead, add("Equal", rows, add("Sub", self._size(self._queries), 1)))

    def _seen(self, given: ir.Value) -> ir.Value:
        add, rank = self._writer.add, rank_of(given, self._writer)
        if rank not in (1, 2, 3, 4):
            raise Declined(f"its mask has {rank} axes")
        if rank == 1:
            return self._within_bounds(given)
        if rank == 4:
            ends = [add("Unsqueeze", self._size(axis), [0]) for axis in (self._queries, self._keys)]
            given = add("Slice", given, [0, 0], add("Concat", *ends, axis=0), [2, 3])
        else:
            given = add("Unsqueeze", given, [1, 2] if rank == 2 else [1])
        return add("Greater", given, np.int32(0))

    def _within_bounds(self, given: ir.Value) -> ir.Value:
        add = self._writer.add
        bounds, columns = add("Cast", given, to=ir.DataType.INT64), self._positions(self._keys)
        batch = (self._queries[0], 0)
        if self._identity((given, 0)) == self._identity(batch):
            return add("Less", columns, add("Unsqueeze", bounds, [1, 2, 3]))
        # Only a run shows which of the three forms it has. Without starts, the ends are read twice.
        rows, count = add("Unsqueeze", self._positions(batch), [1, 2, 3]), self._size(batch)
        has_starts = add("Cast", add("Equal", self._size((given, 0)), add("Mul", count, 2)), to=ir.DataType.INT64)
        starts = add("Mul", add("Gather", bounds, add("Add", rows, add("Mul", count, has_starts))), has_starts)
        return add("And", add("Less", columns, add("Gather", bounds, rows)), add("GreaterOrEqual", columns, starts))

    def _identity(self, axis: Axis) -> Hashable:
        """Return something that two axes share only if they have the same size in every run."""
        value, index = axis
        shape = shape_of(value, self._writer)
        return axis if shape is None or shape.is_unknown_dim(index) else shape[index]

    def _size(self, axis: Axis) -> ir.Value:
        return self._writer.add("Gather", self._writer.add("Shape", axis[0]), axis[1])

    def _positions(self, axis: Axis) -> ir.Value:
        return self._writer.add("Range", 0, self._size(axis), 1)
