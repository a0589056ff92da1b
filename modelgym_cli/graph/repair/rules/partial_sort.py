"""Shortens a sort of which only the first places are read, since TensorRT's TopK gives 3,840 at most.

before:  values, order = TopK(x, 8400)     y = Slice(values, 0, 100)     z = Slice(Gather(boxes, order), 0, 50)
after:   values, order = TopK(x, 100)      and the same readers
"""

from collections.abc import Callable

import onnx_ir as ir

from modelgym_cli.graph.analysis.shape_inference import ELEMENTWISE
from modelgym_cli.graph.editing import input_at, inputs_of, op_of
from modelgym_cli.graph.repair.known import Known, known_to
from modelgym_cli.graph.repair.limits import LARGEST_TOP_K
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

_READS_ALL = f"more than its first {LARGEST_TOP_K} places are read"


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    known, (data, count) = known_to(writer), inputs_of(node)
    stated = known.integers(count)
    if stated is not None and stated[0] <= LARGEST_TOP_K:
        return None
    readers = _Readers(known)
    try:
        axis = node.attributes.get_int("axis", -1) % known.rank(data)
        needed = max(1, *(readers.places_read(value, axis) for value in node.outputs))
        if needed > LARGEST_TOP_K:
            raise Declined(_READS_ALL)
    except Declined:
        # A count that is not known may well be within the limit.
        if stated is None:
            return None
        raise
    for value in readers.shortened:
        value.shape = value.shape and ir.Shape([None] * len(value.shape))
        value.name = writer.editor.fresh(f"{value.name}.first")
    shorter = writer.add("Min", count, [needed]) if stated is None else [needed]
    return writer.add_several("TopK", 2, data, shorter, **node.attributes)


class _Readers:
    """Follows a sort's results to the nodes that cut them."""

    def __init__(self, known: Known) -> None:
        self._known = known
        self.shortened: dict[ir.Value, int] = {}
        """The tensors on the way, each with the axis that is sorted."""

    def places_read(self, value: ir.Value, axis: int) -> int:
        """Return how many of the first places along the axis are read, or decline."""
        if value.is_graph_output() or self.shortened.get(value, axis) != axis:
            raise Declined(_READS_ALL)
        if value in self.shortened:
            return 0
        self.shortened[value] = axis
        return max((self._read_by(node, index, axis) for node, index in value.uses()), default=0)

    def _read_by(self, node: ir.Node, index: int, axis: int) -> int:
        op, known = op_of(node), self._known
        if op == "Slice" and index == 0:
            return self._sliced(node, axis)
        if op == "Gather" and index == 0 and _axis_of(node, known) == axis:
            places = known.integers(node.inputs[1])
            if not places or min(places) < 0:
                raise Declined(_READS_ALL)
            return max(places) + 1
        follow = _elementwise if op in ELEMENTWISE | {"Mod"} else _FOLLOWERS.get((op, index))
        moved = None if follow is None else follow(node, known, index, axis)
        if moved is None:
            raise Declined(f"{op} '{node.name}' reads all of its places")
        return self.places_read(node.outputs[0], moved)

    def _sliced(self, node: ir.Node, axis: int) -> int:
        known = self._known
        count = known.sizes(inputs_of(node)[1])[0] or 0
        axes = list(range(count)) if input_at(node, 3) is None else known.integers(node.inputs[3])
        if not axes:
            raise Declined(_READS_ALL)
        axes = [each % known.rank(inputs_of(node)[0]) for each in axes]
        if axis not in axes:
            return self.places_read(node.outputs[0], axis)
        steps = [1] * len(axes) if input_at(node, 4) is None else known.integers(node.inputs[4])
        bounds = (known.integers(node.inputs[1]), known.integers(node.inputs[2]), steps)
        start, end, step = (-1 if each is None else each[axes.index(axis)] for each in bounds)
        if min(start, end, step) < 0:
            raise Declined("its slice is not constant, or counts from the end")
        return end


def _axis_of(node: ir.Node, known: Known) -> int:
    return node.attributes.get_int("axis", 0) % known.rank(inputs_of(node)[0])


# Each of these returns where the sorted axis of one input is in the node's result, or None if its places are mixed.


def _elementwise(node: ir.Node, known: Known, index: int, axis: int) -> int | None:
    from_end = axis - known.rank(inputs_of(node)[index])
    others = [known.sizes(value) for value in inputs_of(node) if value is not node.inputs[index]]
    if any(len(sizes) >= -from_end and sizes[from_end] != 1 for sizes in others):
        return None
    return from_end + known.rank(node.outputs[0])


def _unsqueezed(node: ir.Node, known: Known, _: int, axis: int) -> int | None:
    added, rank = known.integers(node.inputs[1]), known.rank(node.outputs[0])
    return None if added is None else [each for each in range(rank) if not {each, each - rank} & {*added}][axis]


def _gathered_across(node: ir.Node, known: Known, _: int, axis: int) -> int:
    return axis if axis < _axis_of(node, known) else axis + known.rank(inputs_of(node)[1]) - 1


def _as_coordinates(node: ir.Node, known: Known, _: int, axis: int) -> int | None:
    return axis if node.attributes.get_int("batch_dims", 0) <= axis < known.rank(inputs_of(node)[1]) - 1 else None


_FOLLOWERS: dict[tuple[str, int], Callable[[ir.Node, Known, int, int], int | None]] = {
    ("Gather", 0): _gathered_across,
    ("Gather", 1): lambda node, known, _, axis: _axis_of(node, known) + axis,
    ("GatherElements", 1): lambda node, known, _, axis: axis if axis == _axis_of(node, known) else None,
    ("GatherND", 1): _as_coordinates,
    ("Unsqueeze", 0): _unsqueezed,
}

RULE = Rule(name="partial-sort", operators=frozenset({"TopK"}), rewrite=_rewrite, needs_shapes=True)
