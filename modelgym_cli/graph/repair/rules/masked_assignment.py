"""Writes `y[mask] = ...` without NonZero, whose result has a size that depends on the data.

before:  places = Transpose(NonZero(mask))     z = ScatterND(y, places, f(GatherND(x, places)))
after:   z = Where(mask, f(x), y)

`f` must treat each selected row by itself. It now runs on every row, and Where drops what it makes of the others.
Values that are not selected by the mask are broadcast, or dealt out in order, as by `masked_scatter`.
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.magnitudes import is_float
from modelgym_cli.graph.analysis.shape_inference import ELEMENTWISE
from modelgym_cli.graph.editing import constant_array, constant_tensor, input_at, inputs_of, op_of
from modelgym_cli.graph.repair.known import Known, known_to, least_elements, size_of, vector_of
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

_POINTWISE = ELEMENTWISE | {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "CastLike", "Ceil", "Celu", "Cosh", "Floor", "IsInf", "Mod"),
    *("PRelu", "Round", "Selu", "Sign", "Sinh", "Softsign", "Sum", "Tan", "Xor"),
}
# Operators that work along one axis, or from it on, and its default.
_ALONG_AXIS = {"Gather": 0, "LayerNormalization": -1, "LogSoftmax": -1, "Softmax": -1}
# How far back two masks are compared, where the model worked one out twice.
_COMPARED_STEPS = 4


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    data, places, updates = inputs_of(node)
    mask = _mask_of(places)
    if mask is None:
        return None
    known = known_to(writer)
    if known.array(mask) is not None:
        return None
    if node.attributes.get_string("reduction", "none") != "none":
        raise Declined("it has a reduction")
    _check_covers(known, mask, data)

    # Both of PyTorch's exporters spread a mask of rows over the rows' elements, and flatten the values to match.
    source = _before_cut(updates, places, known)
    values, row_mask = source, mask
    if (flatten := _made_by(source, "Reshape")) and known.integers(flatten.inputs[1]) == [-1]:
        values, row_mask = inputs_of(flatten)[0], _before_spreading(mask, known)
    selection = _Selection(node, writer, row_mask, mask)
    if spread := _made_by(values, "Expand"):
        rows = selection.broadcast(spread, is_flattened=values is not source)
    elif fill := _made_by(values, "ConstantOfShape"):
        rows = writer.add("ConstantOfShape", [1], **fill.attributes)
    elif values in selection.dependents:
        rows = selection.whole_rows(values)
    else:
        rows, row_mask = _deal_out(writer, source, mask), mask

    lengths = [size_of(writer, data, axis) for axis in range(known.rank(data))]
    count = writer.add("Size", row_mask)
    rows = writer.add("Expand", rows, vector_of(writer, count, *lengths[known.rank(row_mask) :]))
    chosen = _as_bool(writer, row_mask)
    if added := range(known.rank(row_mask), len(lengths)):
        chosen = writer.add("Unsqueeze", chosen, added)
    return [writer.add("Where", chosen, writer.add("Reshape", rows, vector_of(writer, *lengths)), data)]


def _made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    producer = None if value is None else value.producer()
    return producer if op_of(producer) in ops else None


def _mask_of(places: ir.Value | None) -> ir.Value | None:
    """Return the mask, if the tensor is `Transpose(NonZero(mask))`."""
    transpose = _made_by(places, "Transpose")
    if transpose is None or list(transpose.attributes.get_ints("perm", [1, 0])) != [1, 0]:
        return None
    non_zero = _made_by(transpose.inputs[0], "NonZero")
    return None if non_zero is None else non_zero.inputs[0]


def _as_bool(writer: Writer, mask: ir.Value) -> ir.Value:
    return mask if mask.dtype == ir.DataType.BOOL else writer.add("Cast", mask, to=ir.DataType.BOOL)


def _covers(known: Known, mask: ir.Value, data: ir.Value) -> bool:
    """Return whether the mask has the sizes of the data's first axes, as far as they are known."""
    pairs = zip(known.sizes(mask), known.sizes(data), strict=False)
    return all(None in pair or pair[0] == pair[1] for pair in pairs)


def _check_covers(known: Known, mask: ir.Value, data: ir.Value) -> None:
    if not _covers(known, mask, data):
        raise Declined(f"its mask has another shape than '{data.name}'")


def _before_cut(updates: ir.Value, places: ir.Value, known: Known) -> ir.Value:
    """Look through `updates[:len(places)]`."""
    cut = _made_by(updates, "Slice")
    if cut is None or known.integers(cut.inputs[1]) != [0]:
        return updates
    if any(input_at(cut, index) and known.integers(cut.inputs[index]) != [usual] for index, usual in ((3, 0), (4, 1))):
        return updates
    end = inputs_of(cut)[2]
    while step := _made_by(end, "Gather", "Reshape", "Shape", "Slice", "Unsqueeze"):
        end = inputs_of(step)[0]
    return inputs_of(cut)[0] if end is places else updates


def _before_spreading(mask: ir.Value, known: Known) -> ir.Value:
    """Look through `Expand(mask[..., None])`."""
    spread = _made_by(mask, "Expand")
    if spread is None or known.rank(inputs_of(spread)[0]) != known.rank(mask):
        return mask
    rows = inputs_of(spread)[0]
    while step := _made_by(rows, "Unsqueeze"):
        before, after = known.rank(inputs_of(step)[0]), known.rank(rows)
        if sorted(axis % after for axis in known.integers(step.inputs[1]) or ()) != list(range(before, after)):
            break
        rows = inputs_of(step)[0]
    # A mask that is broadcast in any other way selects elements, not rows.
    return rows if _covers(known, rows, mask) else mask


def _is_same(one: ir.Value | None, other: ir.Value | None, steps: int = _COMPARED_STEPS) -> bool:
    """Return whether two tensors are worked out in the same way from the same tensors."""
    if one is other or one is None or other is None:
        return one is other
    if all((tensor := constant_tensor(each)) is not None and tensor.size == 1 for each in (one, other)):
        return bool(np.array_equal(np.asarray(constant_array(one)), np.asarray(constant_array(other))))
    first, second = (_made_by(each, *_POINTWISE, "Gather", "Slice") for each in (one, other))
    if not steps or first is None or second is None or len(first.inputs) != len(second.inputs):
        return False
    forms = [(node.op_type, {name: each.value for name, each in node.attributes.items()}) for node in (first, second)]
    return forms[0] == forms[1] and all(
        _is_same(*pair, steps - 1) for pair in zip(first.inputs, second.inputs, strict=True)
    )


def _deal_out(writer: Writer, values: ir.Value, mask: ir.Value) -> ir.Value:
    """Return a row for each of the mask's elements, where the nth that is set gets the nth of the values."""
    add, rank = writer.add, known_to(writer).rank(values)
    turns = add("CumSum", add("Cast", add("Reshape", _as_bool(writer, mask), [-1]), to=ir.DataType.INT32), 0)
    # A single row stands for all. The added one is for the elements before the first that is set.
    turns = add("Min", add("Cast", turns, to=ir.DataType.INT64), size_of(writer, values, 0))
    return add("Gather", add("Pad", values, [1, *[0] * (2 * rank - 1)]), turns)


class _Selection:
    """Rewrites tensors that have a row for each set element of a mask, to have one for every element."""

    def __init__(self, scatter: ir.Node, writer: Writer, mask: ir.Value, spread_mask: ir.Value) -> None:
        self._writer, self._known, self._mask = writer, known_to(writer), mask
        self._row_sizes = self._known.sizes(inputs_of(scatter)[0])[self._known.rank(mask) :]
        self.dependents: dict[ir.Value, ir.Node] = {}
        """The tensors that come of the mask's NonZero, in graph order, each with its node."""
        for node in writer.editor.model.graph.all_nodes():
            if node is scatter:
                break
            selects = op_of(node) == "NonZero" and any(_is_same(node.inputs[0], each) for each in (mask, spread_mask))
            if selects or any(value in self.dependents for value in node.inputs):
                self.dependents |= dict.fromkeys(node.outputs, node)

    def whole_rows(self, values: ir.Value) -> ir.Value:
        """Return the rows of a tensor that is assigned as it is."""
        sizes = self._known.sizes(values)[1:]
        if None not in (*sizes, *self._row_sizes) and least_elements(sizes) != least_elements(self._row_sizes):
            raise Declined("the values' rows have another size than those that they replace")
        if len(sizes) != len(self._row_sizes):
            raise Declined("the values have another rank than the rows that they replace")
        return self._rows(values)

    def broadcast(self, spread: ir.Node, is_flattened: bool) -> ir.Value:
        """Return what broadcasts to all the rows, given the Expand that does so to the selected ones."""
        known, values = self._known, inputs_of(spread)[0]
        sizes, rank = known.sizes(values), 1 + len(self._row_sizes)
        if least_elements(sizes) == 1 and None not in sizes and values not in self.dependents:
            return self._writer.add("Reshape", values, [1])
        if is_flattened and not self._is_shape_of_rows(inputs_of(spread)[1]):
            raise Declined("its values are broadcast to another shape than the selected rows'")
        if values in self.dependents:
            if len(sizes) != rank:
                raise Declined("the values have another rank than the rows that they replace")
            return self._rows(values)
        return values if len(sizes) < rank or sizes[0] == 1 else _deal_out(self._writer, values, self._mask)

    def _is_shape_of_rows(self, shape: ir.Value) -> bool:
        """Return whether a shape has the rows' rank, and begins with their number, which no constant can be."""
        if self._known.sizes(shape) != (1 + len(self._row_sizes),):
            return False
        join = _made_by(shape, "Concat")
        return not self._row_sizes or (join is not None and self._known.array(join.inputs[0]) is None)

    def _rows(self, values: ir.Value) -> ir.Value:
        """Copy the nodes between the selections and this tensor."""
        needed = {values}
        for value, node in reversed(self.dependents.items()):
            if value in needed and not self._selects(node):
                self._check_rowwise(node)
                needed.update(inputs_of(node))
        copies: dict[ir.Value | None, ir.Value] = {}
        for value, node in self.dependents.items():
            if value in needed and self._selects(node):
                copies[value] = self._flattened(inputs_of(node)[0])
            elif value in needed:
                operands = [copies.get(each, each) for each in node.inputs]
                copies[value] = self._writer.add(node.op_type, *operands, **node.attributes)
        return copies[values]

    def _selects(self, node: ir.Node) -> bool:
        is_plain = op_of(node) == "GatherND" and node.attributes.get_int("batch_dims", 0) == 0
        if not is_plain or node.inputs[0] in self.dependents:
            return False
        return _is_same(_mask_of(node.inputs[1]), self._mask)

    def _flattened(self, data: ir.Value) -> ir.Value:
        known, writer = self._known, self._writer
        _check_covers(known, self._mask, data)
        lengths = [size_of(writer, data, axis) for axis in range(known.rank(self._mask), known.rank(data))]
        return writer.add("Reshape", data, vector_of(writer, -1, *lengths))

    def _check_rowwise(self, node: ir.Node) -> None:
        op = op_of(node)
        if op in ("Div", "Mod") and node.inputs[1] in self.dependents and not is_float(node.outputs[0]):
            raise Declined(f"{op} '{node.name}' could divide by a zero that the mask leaves out")
        if any(value.uses() for value in node.outputs[1:]) or not self._is_rowwise(node):
            raise Declined(f"{op} '{node.name}' may not treat each selected row by itself")

    def _is_rowwise(self, node: ir.Node) -> bool:
        known, op = self._known, op_of(node)
        selected = [value for value in inputs_of(node) if value in self.dependents]
        others = [known.sizes(value) for value in inputs_of(node) if value not in self.dependents]
        rank = known.rank(node.outputs[0])
        if op in _POINTWISE:
            spans_rows = any(len(sizes) == rank and sizes[0] != 1 for sizes in others)
            return not spans_rows and all(known.rank(value) == rank for value in selected)
        if op == "Concat":
            return not others and node.attributes.get_int("axis", 0) % rank != 0
        if selected != [node.inputs[0]]:
            return False
        if op in ("Gemm", "MatMul"):
            is_plain = len(others[0]) <= 2 and all(len(bias) < 2 or bias[0] == 1 for bias in others[1:])
            return is_plain and known.rank(selected[0]) > 1 and node.attributes.get_int("transA", 0) == 0
        axes = _axes_of(node, known)
        return bool(axes) and all(axis % max(known.rank(selected[0]), rank * (op == "Unsqueeze")) for axis in axes)


def _axes_of(node: ir.Node, known: Known) -> list[int]:
    """Return the axes that a node works along, or none if they are not known."""
    op = op_of(node)
    if op in _ALONG_AXIS:
        return [node.attributes.get_int("axis", _ALONG_AXIS[op])]
    if op == "Slice":
        return known.integers(input_at(node, 3)) or []
    if op in ("Squeeze", "Unsqueeze") or op.startswith("Reduce"):
        return known.integers(input_at(node, 1)) or list(node.attributes.get_ints("axes", []))
    return []


RULE = Rule(name="masked-assignment", operators=frozenset({"ScatterND"}), rewrite=_rewrite, needs_shapes=True)
