"""Reads a model's signature: its inputs and outputs, and the sizes and values they may take."""

from collections.abc import Iterator

import onnx_ir as ir

from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.editing import (
    MOVES_VALUES,
    READS_SHAPE_ONLY,
    constant_array,
    constant_scalar,
    constant_tensor,
    input_at,
    op_of,
)
from modelgym_cli.tensors.signature import AxisLimit, Signature, TensorSpec, ValueRange, axis_named

# The inputs, by position, whose values decide an operator's output shape.
_SHAPE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
_INTEGER_ARITHMETIC = frozenset(
    {"Add", "Cast", "Concat", "Div", "Max", "Min", "Mod", "Mul", "Neg", "ReduceProd", "Sub"}
)
_KEEPS_VALUES = MOVES_VALUES | {"Cast"}


def read_signature(model: ir.Model) -> Signature:
    """What the export recorded wins over what the graph shows."""
    values = [value for value in model.graph.inputs if value.name not in model.graph.initializers]
    inputs = tuple(_spec(value, holds_shape=_decides_shapes(value)) for value in values)
    ranges = {value.name or "": found for value in values if (found := _value_range(value))}
    limits = _position_limits(model, dict(zip(values, inputs, strict=True)))
    if recorded := ExportMetadata.from_properties(model.metadata_props):
        ranges |= recorded.value_ranges
        limits |= recorded.axis_limits
    return Signature(inputs, tuple(map(_spec, model.graph.outputs)), limits, ranges)


def dtype_name(dtype: ir.DataType | None) -> str:
    if dtype is None or dtype == ir.DataType.UNDEFINED:
        return "unknown"
    return "str" if dtype == ir.DataType.STRING else dtype.numpy().name


def _spec(value: ir.Value, holds_shape: bool = False) -> TensorSpec:
    shape = None
    if value.shape is not None:
        shape = tuple(axis_named(axis if isinstance(axis, int) else axis.value) for axis in value.shape)
    dtype = dtype_name(value.dtype) if isinstance(value.type, ir.TensorType | None) else "sequence"
    return TensorSpec(value.name or "", dtype, shape, holds_shape)


def _uses_through(start: ir.Value, carriers: frozenset[str]) -> Iterator[tuple[ir.Node, int]]:
    """Every use of a tensor, and of what these operators make of its values."""
    pending, seen = [start], {start}
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            if op_of(node) in carriers and (index == 0 or op_of(node) not in MOVES_VALUES):
                fresh = [output for output in node.outputs if output not in seen]
                seen.update(fresh)
                pending += fresh


def _decides_shapes(value: ir.Value) -> bool:
    return value.dtype in (ir.DataType.INT32, ir.DataType.INT64) and any(
        index in _SHAPE_OPERANDS.get(op_of(node), ())
        for node, index in _uses_through(value, MOVES_VALUES | _INTEGER_ARITHMETIC)
    )


def _value_range(value: ir.Value) -> ValueRange | None:
    if value.dtype is None or value.dtype == ir.DataType.STRING:
        return None
    uses = [use for use in _uses_through(value, _KEEPS_VALUES) if op_of(use[0]) not in READS_SHAPE_ONLY]
    rows = [size for node, index in uses if index == 1 and (size := _table_rows(node))]
    if rows:
        return ValueRange(0, min(rows) - 1)
    name = (value.name or "").lower()
    is_flat = value.shape is not None and len(value.shape) == 2
    used_as_mask = is_flat and value.dtype.is_integer() and any(_reads_as_mask(node) for node, _ in uses)
    # A float mask of higher rank is added to the scores, and has no two values in particular.
    if used_as_mask or ("mask" in name and (is_flat or not value.dtype.is_floating_point())):
        # PyTorch's key padding masks are the other way round: True marks padding.
        return ValueRange(0, 1, is_mask="padding" not in name)
    return None


def _table_rows(node: ir.Node) -> int | None:
    if op_of(node) not in ("Gather", "GatherElements") or node.inputs[0] is None:
        return None
    table = constant_tensor(node.inputs[0])
    shape = node.inputs[0].shape if table is None else table.shape
    size = None if shape is None else shape[node.attributes.get_int("axis", 0)]
    return size if isinstance(size, int) else None


def _reads_as_mask(node: ir.Node) -> bool:
    to_bool = op_of(node) == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL
    return to_bool or (op_of(node) == "Sub" and constant_scalar(node.inputs[0]) == 1)


def _position_limits(model: ir.Model, inputs: dict[ir.Value, TensorSpec]) -> dict[str, AxisLimit]:
    """A table that is sliced to an axis's size, or indexed by a range of it, limits that axis."""
    longest: dict[str, int] = {}
    for node in model.graph:
        for size, rows in _tables_by_position(node):
            if axis := _axis_measured(size, inputs):
                longest[axis] = min(rows, longest.get(axis, rows))
    return {axis: AxisLimit(max=rows) for axis, rows in longest.items()}


def _tables_by_position(node: ir.Node) -> Iterator[tuple[ir.Value | None, int]]:
    if op_of(node) == "Slice" and (table := constant_tensor(node.inputs[0])) is not None:
        axis = constant_scalar(input_at(node, 3))
        if axis is not None and constant_scalar(input_at(node, 1)) == 0:
            yield node.inputs[2], table.shape.numpy()[int(axis)]
    elif op_of(node) == "Range" and [constant_scalar(node.inputs[index]) for index in (0, 2)] == [0, 1]:
        for user, index in _uses_through(node.outputs[0], _KEEPS_VALUES):
            if index == 1 and constant_tensor(user.inputs[0]) is not None and (rows := _table_rows(user)):
                yield node.inputs[1], rows


def _axis_measured(size: ir.Value | None, inputs: dict[ir.Value, TensorSpec]) -> str | None:
    """The dynamic input axis whose size this one-element tensor holds."""
    picked: int | None = None
    while size is not None and (node := size.producer()) is not None:
        op, size = op_of(node), input_at(node, 0)
        if op == "Gather" and picked is None and (index := constant_array(node.inputs[1])) is not None:
            if index.size != 1:
                return None
            picked = int(index.item())
        elif op == "Shape" and size in inputs:
            spec = inputs[size]
            axes = range(len(spec.axes))[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
            if picked is None and len(axes) != 1:
                return None
            return spec.dynamic_axes().get(axes[picked or 0])
        elif op not in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze") and not (
            op == "Add" and constant_scalar(node.inputs[1]) == 0
        ):
            return None
    return None
