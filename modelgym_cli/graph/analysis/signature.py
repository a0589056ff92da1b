"""Reads a model's signature: its inputs and outputs, and the sizes and values they may take."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.editing import (
    MOVES_VALUES,
    constant_array,
    constant_scalar,
    constant_tensor,
    input_at,
    inputs_of,
    is_one_minus,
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
_KEEPS_WAVEFORM = _KEEPS_VALUES | {"Add", "Concat", "Div", "Mul", "Pad", "Sub"}
_KEEPS_SIZE = frozenset({"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# ONNX Runtime's fused embedding. For its words, segments and positions: where it takes the indices, and the table.
_EMBEDDING = "com.microsoft::EmbedLayerNormalization"
_POSITION_IDS = 8
_EMBEDDING_TABLES = {0: 2, 1: 4, _POSITION_IDS: 3}


def read_signature(model: ir.Model) -> Signature:
    """Return the model's signature. What the export recorded wins over what the graph shows."""
    inputs = {}
    ranges = {}
    for value in model.graph.inputs:
        if value.name in model.graph.initializers:
            continue
        inputs[value] = _spec(value, holds_shape=_decides_shapes(value))
        if value_range := _value_range(value):
            ranges[value.name or ""] = value_range
    limits = _position_limits(model, inputs)
    if recorded := ExportMetadata.from_properties(model.metadata_props):
        ranges |= recorded.value_ranges
        limits |= recorded.axis_limits
    outputs = tuple(_spec(value) for value in model.graph.outputs)
    return Signature(tuple(inputs.values()), outputs, limits, ranges, _audio_axes(inputs), _axis_aliases(inputs))


def dtype_name(dtype: ir.DataType | None) -> str:
    """Return NumPy's name for an ONNX type, or "unknown"."""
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
    """Yield every use of a tensor, and of what these operators make of its values, as a node and an input position."""
    pending = [start]
    seen = {start}
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            # Only the first input of a Gather or a Reshape reaches its output.
            passes_values = index == 0 or op_of(node) not in MOVES_VALUES
            if op_of(node) in carriers and passes_values:
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def _decides_shapes(value: ir.Value) -> bool:
    """Return whether the input is a shape tensor: its values, not just its size, decide some tensor's shape."""
    if value.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return False
    uses = _uses_through(value, MOVES_VALUES | _INTEGER_ARITHMETIC)
    return any(index in _SHAPE_OPERANDS.get(op_of(node), ()) for node, index in uses)


def _axis_aliases(inputs: Mapping[ir.Value, TensorSpec]) -> dict[str, str]:
    aliases = {}
    for value, spec in inputs.items():
        for index, axis in enumerate(value.shape or ()):
            if not isinstance(axis, int) and axis.value and spec.axes[index] is None:
                aliases[spec.axis_name(index)] = axis.value
    return aliases


def _audio_axes(inputs: Mapping[ir.Value, TensorSpec]) -> frozenset[str]:
    """Return the last axis of each float input that has one channel and is cut into frames."""
    axes = set()
    for value, spec in inputs.items():
        last = spec.dynamic_axes().get(len(spec.axes) - 1)
        has_one_channel = len(spec.axes) <= 2 or spec.axes[1:-1] == (1,)
        if last and spec.is_float and has_one_channel:
            uses = _uses_through(value, _KEEPS_WAVEFORM)
            if any(index == 0 and _cuts_into_frames(node) for node, index in uses):
                axes.add(last)
    return frozenset(axes)


def _cuts_into_frames(node: ir.Node) -> bool:
    strides = node.attributes.get_ints("strides", (1,)) if op_of(node) == "Conv" else (1,)
    return op_of(node) == "STFT" or (len(strides) == 1 and strides[0] > 1)


def _value_range(value: ir.Value) -> ValueRange | None:
    """Return the values that an input may take, if it indexes a table, is a mask or is a setting."""
    if value.dtype is None or value.dtype == ir.DataType.STRING:
        return None
    readers = []
    table_sizes = []
    for node, index in _uses_through(value, _KEEPS_VALUES):
        readers.append(node)
        if rows := _rows_indexed_by(node, index):
            table_sizes.append(rows)
    if table_sizes:
        return ValueRange(0, min(table_sizes) - 1)
    if (setting := _compared_with(value, readers)) is not None:
        return ValueRange(setting, setting)
    if _is_binary_mask(value, value.dtype, readers):
        # PyTorch's key padding masks are the other way round: True marks padding.
        return ValueRange(0, 1, is_mask="padding" not in (value.name or "").lower())
    return None


def _compared_with(value: ir.Value, readers: Sequence[ir.Node]) -> int | None:
    """Return the number that an integer setting, such as a sample rate, is tested for. Flags of 0 or 1 have none."""
    is_one_number = value.shape is not None and all(size == 1 for size in value.shape)
    if not is_one_number or value.dtype is None or not value.dtype.is_integer():
        return None
    for node in readers:
        if op_of(node) == "Equal":
            for operand in node.inputs:
                if (number := constant_scalar(operand)) not in (None, 0, 1):
                    return int(number or 0)
    return None


def _is_binary_mask(value: ir.Value, dtype: ir.DataType, readers: Sequence[ir.Node]) -> bool:
    is_2d = value.shape is not None and len(value.shape) == 2
    if "mask" in (value.name or "").lower():
        # A float mask of higher rank is added to the scores, and has no two values in particular.
        return is_2d or not dtype.is_floating_point()
    return is_2d and dtype.is_integer() and any(_reads_as_mask(node) for node in readers)


def _reads_as_mask(node: ir.Node) -> bool:
    casts_to_bool = op_of(node) == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL
    return casts_to_bool or is_one_minus(node)


def _rows_indexed_by(node: ir.Node, index: int) -> int | None:
    """Return the size of the table in which a node looks up its input at this position."""
    if op_of(node) != _EMBEDDING:
        return _table_rows(node) if index == 1 else None
    table = constant_tensor(input_at(node, _EMBEDDING_TABLES[index])) if index in _EMBEDDING_TABLES else None
    return None if table is None else table.shape.numpy()[0]


def _table_rows(node: ir.Node) -> int | None:
    """Return how many entries a Gather can choose from, if that is static."""
    if op_of(node) not in ("Gather", "GatherElements") or node.inputs[0] is None:
        return None
    table = constant_tensor(node.inputs[0])
    shape = node.inputs[0].shape if table is None else table.shape
    if shape is None:
        return None
    size = shape[node.attributes.get_int("axis", 0)]
    return size if isinstance(size, int) else None


def _position_limits(model: ir.Model, inputs: Mapping[ir.Value, TensorSpec]) -> dict[str, AxisLimit]:
    """Return the largest size of each axis that is limited by a table of positions."""
    longest: dict[str, int] = {}
    for node in model.graph:
        for length, rows in _position_tables(node):
            if axis := _axis_held_by(length, inputs):
                longest[axis] = min(rows, longest.get(axis, rows))
    for value, spec in inputs.items():
        axis = spec.dynamic_axes().get(1)
        for node, index in _uses_through(value, frozenset({"Cast", "Identity"})):
            counts_its_ids = op_of(node) == _EMBEDDING and index == 0 and input_at(node, _POSITION_IDS) is None
            if axis and counts_its_ids and (positions := _rows_indexed_by(node, _POSITION_IDS)):
                longest[axis] = min(positions, longest.get(axis, positions))
    return {axis: AxisLimit(max=rows) for axis, rows in longest.items()}


def _position_tables(node: ir.Node) -> Iterator[tuple[ir.Value | None, int]]:
    """Yield `length` and the table's size, for each constant table read as `table[:length]` or by `range(length)`."""
    if op_of(node) == "Slice":
        table = constant_tensor(node.inputs[0])
        axis = constant_scalar(input_at(node, 3))
        if table is not None and axis is not None and constant_scalar(input_at(node, 1)) == 0:
            yield node.inputs[2], table.shape.numpy()[int(axis)]
    elif _counts_from_zero(node):
        for user, index in _uses_through(node.outputs[0], _KEEPS_VALUES):
            is_constant_table = op_of(user) == _EMBEDDING or constant_tensor(user.inputs[0]) is not None
            if is_constant_table and (rows := _rows_indexed_by(user, index)):
                yield node.inputs[1], rows


def _counts_from_zero(node: ir.Node) -> bool:
    return op_of(node) == "Range" and constant_scalar(node.inputs[0]) == 0 and constant_scalar(node.inputs[2]) == 1


def _axis_held_by(size: ir.Value | None, inputs: Mapping[ir.Value, TensorSpec]) -> str | None:
    """Return the dynamic input axis whose size this one-element tensor holds.

    It is `Gather(Shape(input), index)`, or a Shape of one axis.
    """
    node = _size_producer(size)
    index = None
    if node is not None and op_of(node) == "Gather":
        indices = constant_array(node.inputs[1])
        if indices is None or indices.size != 1:
            return None
        index = int(indices.item())
        node = _size_producer(node.inputs[0])
    if node is None or op_of(node) != "Shape":
        return None
    spec = inputs.get(inputs_of(node)[0])
    if spec is None:
        return None
    axes = range(len(spec.axes))[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    if index is None and len(axes) != 1:
        return None
    return spec.dynamic_axes().get(axes[index or 0])


def _size_producer(size: ir.Value | None) -> ir.Node | None:
    """Return the node that makes a size, looking through casts, reshapes and `+ 0`."""
    while size is not None and (node := size.producer()) is not None:
        adds_zero = op_of(node) == "Add" and constant_scalar(node.inputs[1]) == 0
        if op_of(node) not in _KEEPS_SIZE and not adds_zero:
            return node
        size = input_at(node, 0)
    return None
