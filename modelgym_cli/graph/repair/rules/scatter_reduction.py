"""Writes a ScatterND or a ScatterElements that adds, multiplies or takes extremes, without the scatter's reduction.

before:  y = ScatterElements<reduction = "add">(x, indices, updates)
after:   y = x + ReduceSum(Where(indices == positions, updates, 0))

That compares every index with every position. Two cases cost less. With constant indices, a table gathers the updates
of each position, and a plain ScatterND writes their totals. Wide rows of floats are added by a product with the
comparison's result, in which an update that is not finite spoils its whole column.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.transforms import mark_as_transform
from modelgym_cli.graph.editing import inputs_of, op_of
from modelgym_cli.graph.repair.known import (
    MOST_ELEMENTS,
    Sizes,
    folded,
    known_to,
    least_elements,
    reduce,
    size_of,
    vector_of,
)
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer
from modelgym_cli.tensors.feeds import Array

# Up to here the comparison is cheap, and it is exact where a product is rounded to TF32.
_FEW_ELEMENTS = 2**22


@dataclass(frozen=True, kw_only=True)
class _Reduction:
    combine: str
    reduce: str
    neutral: int | None
    """What changes no result. For an extreme it is None, since a value that is there already does that."""


_REDUCTIONS = {
    "add": _Reduction(combine="Add", reduce="ReduceSum", neutral=0),
    "mul": _Reduction(combine="Mul", reduce="ReduceProd", neutral=1),
    "max": _Reduction(combine="Max", reduce="ReduceMax", neutral=None),
    "min": _Reduction(combine="Min", reduce="ReduceMin", neutral=None),
}


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    name = node.attributes.get_string("reduction", "none")
    if name == "none":
        return None
    data = inputs_of(node)[0]
    if name not in _REDUCTIONS or data.dtype in (None, ir.DataType.BOOL):
        raise Declined(f"it reduces {str(data.dtype).lower()} values by {name}")
    scatter = _Scatter(node, writer, _REDUCTIONS[name])
    return [scatter.of_slices() if op_of(node) == "ScatterND" else scatter.of_elements()]


class _Scatter:
    """Writes the nodes for one scatter."""

    def __init__(self, node: ir.Node, writer: Writer, reduction: _Reduction) -> None:
        self._node, self._writer, self._reduction = node, writer, reduction
        self._known = known_to(writer)
        self._data, self._indices, self._updates = inputs_of(node)
        self._sizes = self._known.sizes(self._data)
        assert self._data.dtype is not None
        self._dtype = self._data.dtype

    def of_slices(self) -> ir.Value:
        """Write a ScatterND, as a scatter of rows into the data with its indexed axes merged."""
        writer, add = self._writer, self._writer.add
        *counts, depth = self._known.sizes(self._indices)
        if depth is None:
            raise Declined("the last axis of its indices is dynamic")
        lengths = [size_of(writer, self._data, axis) for axis in range(len(self._sizes))]
        places = self._from_start(add("Reshape", self._indices, [-1, depth]), vector_of(writer, *lengths[:depth]))
        updates = add("Reshape", self._updates, vector_of(writer, -1, *lengths[depth:]))
        constant = self._known.array(self._indices)
        if constant is not None and constant.min(initial=0) < 0:
            constant = self._known.array(places)
        if constant is not None:
            return self._by_table(constant.reshape(-1, depth), updates)

        row, rows = add("Gather", places, 0, axis=1), lengths[0]
        for axis in range(1, depth):
            row = add("Add", add("Mul", row, lengths[axis]), add("Gather", places, axis, axis=1))
            rows = add("Mul", rows, lengths[axis])
        data = add("Reshape", self._data, vector_of(writer, rows, -1))
        updates = add("Reshape", updates, [0, -1])
        pairs, width = (*self._sizes[:depth], *counts), self._sizes[depth:]
        if self._suits_product(pairs, width):
            result = add("Add", data, self._by_product(row, rows, updates, "kw,nk->nw"))
        else:
            _check_memory((*pairs, *width))
            result = self._by_comparison(data, add("Unsqueeze", row, [1]), updates, rows, axis=0, rank=2)
        return add("Reshape", result, vector_of(writer, *lengths))

    def of_elements(self) -> ir.Value:
        """Write a ScatterElements."""
        writer, add, rank = self._writer, self._writer.add, len(self._sizes)
        axis = self._node.attributes.get_int("axis", 0) % rank
        length, update_sizes = size_of(writer, self._data, axis), self._known.sizes(self._updates)
        pairs, width = (self._sizes[axis], update_sizes[axis]), self._sizes[:axis] + self._sizes[axis + 1 :]
        updates = self._padded(self._updates, axis, None)
        if self._suits_product(pairs, width) and (vector := self._expanded_vector(axis)) is not None:
            row = add("Expand", add("Reshape", vector, [-1]), vector_of(writer, size_of(writer, self._updates, axis)))
            left, right = "abcdefgh"[:axis], "abcdefgh"[axis + 1 : rank]
            equation = f"{left}k{right},nk->{left}n{right}"
            return add("Add", self._data, self._by_product(self._from_start(row, length), length, updates, equation))
        _check_memory((*pairs, *width))
        indices = self._padded(self._from_start(self._indices, length), axis, -1)
        return self._by_comparison(self._data, indices, updates, length, axis=axis, rank=rank)

    def _from_start(self, indices: ir.Value, length: ir.Value) -> ir.Value:
        """Return int64 indices, of which none counts from the end."""
        add = self._writer.add
        indices = add("Cast", indices, to=ir.DataType.INT64)
        return add("Where", add("Less", indices, 0), add("Add", indices, length), indices)

    def _padded(self, value: ir.Value, axis: int, fill: int | None) -> ir.Value:
        """Pad indices or updates to the data's size on the other axes, where they may be smaller."""
        writer, rank = self._writer, len(self._sizes)
        missing = [
            0
            if each == axis or self._known.is_same_size(self._data, self._updates, each)
            else writer.add("Sub", size_of(writer, self._data, each), size_of(writer, self._updates, each))
            for each in range(rank)
        ]
        if not any(isinstance(each, ir.Value) for each in missing):
            return value
        return writer.add("Pad", value, vector_of(writer, *[0] * rank, *missing), fill)

    def _expanded_vector(self, axis: int) -> ir.Value | None:
        """Return the tensor that the indices repeat, if it varies only along the axis, as a graph's edges do."""
        producer = self._indices.producer()
        source = inputs_of(producer)[0] if producer is not None and op_of(producer) == "Expand" else self._indices
        sizes = self._known.sizes(source)
        first = len(self._sizes) - len(sizes)
        return source if all(size == 1 or each == axis for each, size in enumerate(sizes, first)) else None

    def _suits_product(self, pairs: Sizes, width: Sizes) -> bool:
        may_be_large = None in pairs or least_elements((*pairs, *width)) > _FEW_ELEMENTS
        is_float_sum = self._reduction.combine == "Add" and self._dtype.is_floating_point()
        return is_float_sum and may_be_large and least_elements(width) > 1 and least_elements(pairs) <= MOST_ELEMENTS

    def _by_product(self, row: ir.Value, rows: ir.Value, updates: ir.Value, equation: str) -> ir.Value:
        add = self._writer.add
        hits = add("Equal", add("Unsqueeze", add("Range", 0, rows, 1), [1]), row)
        return mark_as_transform(add("Einsum", updates, add("Cast", hits, to=self._dtype), equation=equation))

    def _by_comparison(
        self, data: ir.Value, indices: ir.Value, updates: ir.Value, length: ir.Value, axis: int, rank: int
    ) -> ir.Value:
        """Put an axis of positions before the axis of updates, and reduce the latter away."""
        add, reduction = self._writer.add, self._reduction
        positions = add("Reshape", add("Range", 0, length, 1), [-1, *[1] * (rank - axis)])
        hits = add("Equal", add("Unsqueeze", indices, [axis]), folded(self._writer, positions))
        others = add("Unsqueeze", data, [axis + 1]) if reduction.neutral is None else self._neutral()
        chosen = add("Where", hits, add("Unsqueeze", updates, [axis]), others)
        return add(reduction.combine, data, reduce(self._writer, reduction.reduce, chosen, axis + 1))

    def _by_table(self, places: Array, updates: ir.Value) -> ir.Value:
        add, reduction = self._writer.add, self._reduction
        if not places.size:
            return self._data
        targets, groups, counts = np.unique(places, axis=0, return_inverse=True, return_counts=True)
        width = self._sizes[places.shape[1] :]
        _check_memory((len(targets), int(counts.max()), *width))
        order = np.argsort(groups.ravel(), kind="stable")
        turns = np.arange(counts.max())
        # A row that has too few updates repeats its last, which an extreme does not notice.
        table = order[(np.cumsum(counts) - counts)[:, None] + np.minimum(turns, counts[:, None] - 1)]
        chosen = add("Gather", updates, table.astype(np.int64))
        if reduction.neutral is not None and counts.min() < counts.max():
            is_used = (turns < counts[:, None]).reshape(*table.shape, *[1] * len(width))
            chosen = add("Where", is_used, chosen, self._neutral())
        totals = reduce(self._writer, reduction.reduce, chosen, 1)
        indices = self._writer.constant(targets)
        return add(
            "ScatterND", self._data, indices, add(reduction.combine, add("GatherND", self._data, indices), totals)
        )

    def _neutral(self) -> Array:
        return np.array(self._reduction.neutral, self._dtype.numpy())


def _check_memory(sizes: Sizes) -> None:
    if (elements := least_elements(sizes)) > MOST_ELEMENTS:
        raise Declined(f"matching its updates to their places would take {elements:,} values")


ND = Rule(name="scatter-nd-reduction", operators=frozenset({"ScatterND"}), rewrite=_rewrite, needs_shapes=True)
ELEMENTS = Rule(
    name="scatter-elements-reduction", operators=frozenset({"ScatterElements"}), rewrite=_rewrite, needs_shapes=True
)
