"""Follows every tensor's shape through a graph, symbolically.

ONNX's own inference loses track at the first computed Reshape, and a rewrite must know that two
tensors have the same rows.
"""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from modelgym_cli.graph.analysis.shape_values import MOST_ENTRIES, Contents, compute_contents
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.analysis.symbolic_sizes import Dims, Size, Symbols, exact_quotient, is_natural, product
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


class Sizes:
    def __init__(self, model: ir.Model) -> None:
        self.symbols = Symbols()
        self.carriers: dict[Size, tuple[ir.Value, int]] = {}
        """The first tensor and axis to have each size."""
        self._opset = opset_of(model)
        self._dims: dict[ir.Value, Dims | None] = {}
        self._contents: dict[ir.Value, Contents | None] = {}
        specs = {spec.name: spec for spec in read_signature(model).inputs}
        for value in model.graph.inputs:
            if (spec := specs.get(value.name or "")) and spec.shape is not None:
                names = spec.dynamic_axes()
                sizes = [a if isinstance(a, int) else self.symbols.named(names[i]) for i, a in enumerate(spec.axes)]
                self._record(value, tuple(sizes))
        for node in model.graph:
            self.visit(node)

    def dims(self, value: ir.Value | None) -> Dims | None:
        if value is not None and value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        return None if value is None else self._dims.get(value)

    def contents(self, value: ir.Value | None) -> Contents | None:
        """The entries of a short integer or bool vector, or of such a scalar."""
        if value is None or (tensor := value.const_value) is None:
            return None if value is None else self._contents.get(value)
        is_whole = tensor.dtype.is_integer() or tensor.dtype == ir.DataType.BOOL
        is_short = len(tensor.shape) < 2 and tensor.size <= MOST_ENTRIES
        return tuple(map(int, tensor.numpy().ravel())) if is_whole and is_short else None

    def integers(self, value: ir.Value | None) -> list[int] | None:
        entries = self.contents(value)
        known = [entry for entry in entries or () if isinstance(entry, int)]
        return known if entries is not None and len(known) == len(entries) else None

    def visit(self, node: ir.Node) -> None:
        """Work out the outputs of a new or changed node."""
        own = self._own_rule(node)
        for value, dims in zip(node.outputs, [own] if own is not None else self._onnx_rule(node), strict=True):
            self._record(value, dims)
        dims = self._dims[node.outputs[0]]
        if dims is not None and len(dims) < 2:
            operands = [self.contents(value) for value in node.inputs]
            self._contents[node.outputs[0]] = compute_contents(
                node, operands, self.dims(input_at(node, 0)), self.symbols
            )

    def _record(self, value: ir.Value, dims: Dims | None) -> None:
        self._dims[value] = dims
        for axis, size in enumerate(dims or ()):
            self.carriers.setdefault(size, (value, axis))

    def _own_rule(self, node: ir.Node) -> Dims | None:
        op, found = op_of(node), [self.dims(value) for value in inputs_of(node)]
        shapes = [dims for dims in found if dims is not None]
        if not shapes or len(shapes) < len(found):
            return None
        if op in ELEMENTWISE:
            return self.symbols.broadcast(shapes)
        if op == "MatMul" and min(map(len, shapes)) > 1:
            left, right = shapes
            return (*self.symbols.broadcast([left[:-2], right[:-2]]), left[-2], right[-1])
        if op == "Flatten":
            axis = node.attributes.get_int("axis", 1)
            return product(shapes[0][:axis]), product(shapes[0][axis:])
        if op == "Concat":
            axis = node.attributes.get_int("axis", 0) % len(shapes[0])
            return (*shapes[0][:axis], self.symbols.total([each[axis] for each in shapes]), *shapes[0][axis + 1 :])
        if op == "Slice":
            return self._sliced(node, shapes[0])
        if op == "Range":
            start, limit, step = (self.contents(value) for value in node.inputs)
            return self._naturals(limit) if limit and (start, step) == ((0,), (1,)) else None
        if op not in ("ConstantOfShape", "Expand", "Reshape"):
            return None
        wanted = self.contents(node.inputs[-1])
        if wanted is None and len(shapes[-1]) == 1 and isinstance(length := shapes[-1][0], int):
            wanted = (None,) * min(length, MOST_ENTRIES)
        if wanted is None:
            return None
        if op == "Reshape":
            return self._reshaped(shapes[0], wanted, bool(node.attributes.get_int("allowzero", 0)))
        return self.symbols.broadcast([*shapes[:-1], self._naturals(wanted)])

    def _naturals(self, entries: Contents) -> Dims:
        return tuple(entry if entry is not None and is_natural(entry) else self.symbols.fresh() for entry in entries)

    def _reshaped(self, dims: Dims, wanted: Contents, allow_zero: bool) -> Dims:
        copied = [dims[i] if size == 0 and not allow_zero and i < len(dims) else size for i, size in enumerate(wanted)]
        stated = [size for size in copied if size is not None and is_natural(size)]
        rest = exact_quotient(product(dims), product(stated)) if len(stated) == len(copied) - 1 else None
        return self._naturals(tuple(size if is_natural(size) else rest for size in copied))

    def _sliced(self, node: ir.Node, dims: Dims) -> Dims | None:
        starts, ends = self.contents(node.inputs[1]), self.contents(node.inputs[2])
        if starts is None or ends is None:
            return None
        axes = list(range(len(starts))) if input_at(node, 3) is None else self.integers(node.inputs[3])
        steps = [1] * len(starts) if input_at(node, 4) is None else self.integers(node.inputs[4])
        if axes is None or steps is None:
            return None
        result = list(dims)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
            size = dims[axis]
            if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and step > 0:
                result[axis] = len(range(size)[start:end:step])
            elif (start, step) == (0, 1) and end is not None and is_natural(end):
                result[axis] = (
                    size if isinstance(end, int) and end >= _PAST_ANY_END else self.symbols.smaller(size, end)
                )
            elif start is None or end is None:
                result[axis] = self.symbols.fresh()
            else:
                result[axis] = self.symbols.named("slice", size, start, end, step)
        return tuple(result)

    def _onnx_rule(self, node: ir.Node) -> Sequence[Dims | None]:
        """ONNX's rule for this one node, with our symbols standing in as axis names."""
        inputs, lost = inputs_of(node), [None] * len(node.outputs)
        has_scope = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        if node.domain or has_scope or not onnx.defs.has(node.op_type, self._opset):
            return lost
        sizes: dict[str, Size] = {}
        types, constants = {}, {}
        for value in inputs:
            dims, name = self.dims(value), value.name or ""
            if dims is None or value.dtype is None or not isinstance(value.type, ir.TensorType):
                return lost
            sizes |= {repr(size): size for size in dims}
            axes = [size if isinstance(size, int) else repr(size) for size in dims]
            types[name] = onnx.helper.make_tensor_type_proto(value.dtype.value, axes)
            if value.dtype == ir.DataType.INT64 and (known := self.integers(value)) is not None:
                constants[name] = onnx.helper.make_tensor(name, value.dtype.value, [len(known)] * len(dims), known)
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            inferred = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, constants)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return lost

        def dims_of(value: ir.Value) -> Dims | None:
            tensor = inferred.get(value.name or "", onnx.TypeProto()).tensor_type
            if not tensor.HasField("shape"):
                return None
            return tuple(
                axis.dim_value if axis.HasField("dim_value") else sizes.get(axis.dim_param) or self.symbols.fresh()
                for axis in tensor.shape.dim
            )

        return [dims_of(value) for value in node.outputs]
