"""Follows every tensor's shape through a graph, symbolically.

ONNX's own inference loses track at the first computed Reshape, and a rewrite must know that two
tensors have the same rows. So the operators that compute or take shapes have rules here, and ONNX
is asked about the rest, one node at a time.
"""

from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir as ir

from modelgym_cli.graph.analysis.shape_values import MAX_ENTRIES, Entries, evaluate
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.analysis.symbolic_sizes import (
    Dims,
    Size,
    Symbols,
    exact_quotient,
    fixed_sizes,
    is_non_negative,
    product,
)
from modelgym_cli.graph.editing import input_at, inputs_of, op_of, opset_of

ELEMENTWISE = frozenset(
    {
        *("Abs", "Add", "And", "Cast", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Gelu", "Greater"),
        *("GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "IsNaN", "LeakyRelu", "Less", "LessOrEqual"),
        *("Log", "Max", "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "Relu", "Sigmoid", "Sin"),
        *("Softplus", "Sqrt", "Sub", "Tanh", "Where"),
    }
)
# TensorRT holds a size in 32 bits, so a Slice that ends here ends at the axis's end.
_PAST_ANY_END = 2**31 - 1


class SymbolicShapes:
    """The shapes of the main graph's tensors, and the entries of those that hold shapes themselves."""

    def __init__(self, model: ir.Model) -> None:
        self.symbols = Symbols()
        self.origins: dict[Size, tuple[ir.Value, int]] = {}
        """The first tensor and axis to have each size."""
        self._opset = opset_of(model)
        self._dims: dict[ir.Value, Dims | None] = {}
        self._entries: dict[ir.Value, Entries | None] = {}
        self._record_inputs(model)
        for node in model.graph:
            self.infer(node)

    def dims(self, value: ir.Value | None) -> Dims | None:
        """Return a tensor's shape, or None if not even its rank is known."""
        if value is None:
            return None
        if value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        return self._dims.get(value)

    def entries(self, value: ir.Value | None) -> Entries | None:
        """Return the entries of a short integer or bool vector, or of such a scalar."""
        if value is None:
            return None
        tensor = value.const_value
        if tensor is None:
            return self._entries.get(value)
        is_integral = tensor.dtype.is_integer() or tensor.dtype == ir.DataType.BOOL
        is_short = len(tensor.shape) < 2 and tensor.size <= MAX_ENTRIES
        return tuple(map(int, tensor.numpy().ravel())) if is_integral and is_short else None

    def integers(self, value: ir.Value | None) -> list[int] | None:
        """Return those entries if they are the same in every run."""
        return fixed_sizes(self.entries(value))

    def infer(self, node: ir.Node) -> None:
        """Work out the outputs of a new or changed node."""
        own = self._infer_with_own_rule(node)
        outputs = [own] if own is not None else self._infer_with_onnx(node)
        for value, dims in zip(node.outputs, outputs, strict=True):
            self._record(value, dims)
        if outputs[0] is not None and len(outputs[0]) < 2:
            operands = [self.entries(value) for value in node.inputs]
            self._entries[node.outputs[0]] = evaluate(node, operands, self.dims(input_at(node, 0)), self.symbols)

    def _record_inputs(self, model: ir.Model) -> None:
        """Give each dynamic axis a symbol, which the axes of the same name share."""
        specs = {spec.name: spec for spec in read_signature(model).inputs}
        for value in model.graph.inputs:
            spec = specs.get(value.name or "")
            if spec is None or spec.shape is None:
                continue
            names = spec.dynamic_axes()
            dims = tuple(
                axis if isinstance(axis, int) else self.symbols.named(names[index])
                for index, axis in enumerate(spec.axes)
            )
            self._record(value, dims)

    def _record(self, value: ir.Value, dims: Dims | None) -> None:
        self._dims[value] = dims
        for axis, size in enumerate(dims or ()):
            self.origins.setdefault(size, (value, axis))

    def _input_dims(self, node: ir.Node) -> list[Dims] | None:
        """Return the shapes of a node's inputs, if all are known."""
        shapes = []
        for value in inputs_of(node):
            dims = self.dims(value)
            if dims is None:
                return None
            shapes.append(dims)
        return shapes

    def _infer_with_own_rule(self, node: ir.Node) -> Dims | None:
        inputs = self._input_dims(node)
        if not inputs:
            return None
        if op_of(node) in ELEMENTWISE:
            return self.symbols.broadcast(inputs)
        rule = _RULES.get(op_of(node))
        return None if rule is None else rule(self, node, inputs)

    def _infer_with_onnx(self, node: ir.Node) -> Sequence[Dims | None]:
        """Apply ONNX's rule to this one node, with our symbols standing in as axis names."""
        unknown = [None] * len(node.outputs)
        shapes = self._input_dims(node)
        if shapes is None or not self._has_onnx_rule(node):
            return unknown
        sizes_by_name: dict[str, Size] = {}
        types = {}
        for value, dims in zip(inputs_of(node), shapes, strict=True):
            if not isinstance(value.type, ir.TensorType):
                return unknown
            sizes_by_name |= {repr(size): size for size in dims}
            axes = [size if isinstance(size, int) else repr(size) for size in dims]
            types[value.name or ""] = onnx.helper.make_tensor_type_proto(value.type.dtype.value, axes)
        constants = self._known_int64_inputs(node)
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            inferred = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, constants)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return unknown
        return [self._read_type(inferred.get(value.name or ""), sizes_by_name) for value in node.outputs]

    def _known_int64_inputs(self, node: ir.Node) -> dict[str, onnx.TensorProto]:
        """Return the inputs, such as axes, whose values ONNX's rule may need."""
        tensors = {}
        for value in inputs_of(node):
            if value.dtype == ir.DataType.INT64 and (known := self.integers(value)) is not None:
                name = value.name or ""
                shape = [len(known)] if self.dims(value) else []
                tensors[name] = onnx.helper.make_tensor(name, onnx.TensorProto.INT64, shape, known)
        return tensors

    def _has_onnx_rule(self, node: ir.Node) -> bool:
        has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        return not node.domain and not has_subgraph and onnx.defs.has(node.op_type, self._opset)

    def _read_type(self, inferred: onnx.TypeProto | None, sizes_by_name: Mapping[str, Size]) -> Dims | None:
        if inferred is None or not inferred.tensor_type.HasField("shape"):
            return None
        dims: list[Size] = []
        for axis in inferred.tensor_type.shape.dim:
            if axis.HasField("dim_value"):
                dims.append(axis.dim_value)
            else:
                dims.append(sizes_by_name.get(axis.dim_param) or self.symbols.fresh())
        return tuple(dims)


# A rule gets the shapes of the node's inputs. It returns the output's, or None to leave the node to ONNX.


def _matmul(shapes: SymbolicShapes, _: ir.Node, inputs: Sequence[Dims]) -> Dims | None:
    left, right = inputs
    if len(left) < 2 or len(right) < 2:
        return None
    return (*shapes.symbols.broadcast([left[:-2], right[:-2]]), left[-2], right[-1])


def _flatten(_: SymbolicShapes, node: ir.Node, inputs: Sequence[Dims]) -> Dims:
    axis = node.attributes.get_int("axis", 1)
    return product(inputs[0][:axis]), product(inputs[0][axis:])


def _concat(shapes: SymbolicShapes, node: ir.Node, inputs: Sequence[Dims]) -> Dims:
    first = inputs[0]
    axis = node.attributes.get_int("axis", 0) % len(first)
    return (*first[:axis], shapes.symbols.total([dims[axis] for dims in inputs]), *first[axis + 1 :])


def _range(shapes: SymbolicShapes, node: ir.Node, _: Sequence[Dims]) -> Dims | None:
    start, limit, step = (shapes.entries(value) for value in node.inputs)
    if not limit or start != (0,) or step != (1,):
        return None
    return _as_dims(shapes.symbols, limit)


def _expand(shapes: SymbolicShapes, node: ir.Node, inputs: Sequence[Dims]) -> Dims | None:
    """Infer an Expand, or a ConstantOfShape, which is one with no data."""
    target = _target_shape(shapes, node, inputs)
    if target is None:
        return None
    return shapes.symbols.broadcast([*inputs[:-1], _as_dims(shapes.symbols, target)])


def _reshape(shapes: SymbolicShapes, node: ir.Node, inputs: Sequence[Dims]) -> Dims | None:
    target = _target_shape(shapes, node, inputs)
    if target is None:
        return None
    source, sizes = inputs[0], list(target)
    if not node.attributes.get_int("allowzero", 0):
        # A 0 copies the input's size.
        for axis, size in enumerate(target[: len(source)]):
            if size == 0:
                sizes[axis] = source[axis]
    # A single size that is -1 or unknown follows from the others.
    stated = [size for size in sizes if is_non_negative(size)]
    rest = exact_quotient(product(source), product(stated)) if len(stated) == len(sizes) - 1 else None
    return _as_dims(shapes.symbols, tuple(size if is_non_negative(size) else rest for size in sizes))


def _target_shape(shapes: SymbolicShapes, node: ir.Node, inputs: Sequence[Dims]) -> Entries | None:
    """Return the entries of the node's last input. Where they are unknown, their number still gives the rank."""
    entries = shapes.entries(node.inputs[-1])
    if entries is not None:
        return entries
    if len(inputs[-1]) == 1 and isinstance(rank := inputs[-1][0], int):
        return (None,) * min(rank, MAX_ENTRIES)
    return None


def _as_dims(symbols: Symbols, entries: Entries) -> Dims:
    return tuple(entry if is_non_negative(entry) else symbols.fresh() for entry in entries)


def _slice(shapes: SymbolicShapes, node: ir.Node, inputs: Sequence[Dims]) -> Dims | None:
    starts, ends = shapes.entries(node.inputs[1]), shapes.entries(node.inputs[2])
    if starts is None or ends is None:
        return None
    axes = list(range(len(starts))) if input_at(node, 3) is None else shapes.integers(node.inputs[3])
    steps = [1] * len(starts) if input_at(node, 4) is None else shapes.integers(node.inputs[4])
    if axes is None or steps is None:
        return None
    dims = list(inputs[0])
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        dims[axis] = _sliced_size(shapes.symbols, inputs[0][axis], start, end, step)
    return tuple(dims)


def _sliced_size(symbols: Symbols, size: Size, start: Size | None, end: Size | None, step: int) -> Size:
    if start is None or end is None:
        return symbols.fresh()
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and step > 0:
        return len(range(size)[start:end:step])
    if start != 0 or step != 1 or not is_non_negative(end):
        return symbols.named("slice", size, start, end, step)
    if isinstance(end, int) and end >= _PAST_ANY_END:
        return size
    return symbols.minimum(size, end)


_RULES: dict[str, Callable[[SymbolicShapes, ir.Node, Sequence[Dims]], Dims | None]] = {
    "Concat": _concat,
    "ConstantOfShape": _expand,
    "Expand": _expand,
    "Flatten": _flatten,
    "MatMul": _matmul,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
}
