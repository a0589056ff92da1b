"""Gives each node the float type chosen for it, with casts wherever two types meet."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from modelgym_cli.graph.editing import QDQ, Editor, all_values, inputs_of, lazy_tensor, op_of, opset_of

# Their output's type comes from an attribute or a subgraph, not from their inputs.
_SELF_TYPED = QDQ | {
    *("Bernoulli", "BlackmanWindow", "Constant", "ConstantOfShape", "EyeLike", "HammingWindow", "HannWindow"),
    *("If", "Loop", "MelWeightMatrix", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform"),
    *("RandomUniformLike", "Scan"),
}
# A region of interest may be any float type, but it holds coordinates.
_COORDINATE_INPUTS = {("Resize", 1)}


@dataclass(frozen=True)
class Slots:
    """The inputs and outputs of a node that change type together."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def float_slots(node: ir.Node, opset: int, dtype: ir.DataType) -> Slots | None:
    """Which fp32 tensors of a node may become `dtype`. None if the operator cannot take that type."""
    op = op_of(node)
    tensors = [*inputs_of(node), *(value for value in node.outputs if value.name)]
    if op in _SELF_TYPED or not all(isinstance(value.type, ir.TensorType) for value in tensors):
        return None
    parameters = _allowed_types(op, opset)
    if parameters is None:
        return None
    sides = []
    for values, allowed in zip((node.inputs, node.outputs), parameters, strict=True):
        # The last parameter stands for all further ones. One that has no fp16 is fixed, like Resize's scales.
        free = {
            index: types
            for index, value in enumerate(values)
            if value is not None
            and value.dtype == ir.DataType.FLOAT
            and "tensor(float16)" in (types := allowed[min(index, len(allowed) - 1)])
            and (op, index) not in _COORDINATE_INPUTS
        }
        if any(f"tensor({dtype.name.lower()})" not in types for types in free.values()):
            return None
        sides.append(tuple(free))
    return Slots(*sides) if any(sides) else None


@functools.cache
def _allowed_types(op: str, opset: int) -> tuple[list[set[str]], list[set[str]]] | None:
    if not onnx.defs.has(op, opset):
        return None
    schema = onnx.defs.get_schema(op, opset)
    return [set(each.types) for each in schema.inputs], [set(each.types) for each in schema.outputs]


def apply_types(model: ir.Model, types: Mapping[ir.Node, ir.DataType]) -> None:
    """Nodes not in `types`, and the inputs and outputs of every scope, keep the types they had."""
    opset = opset_of(model)
    slots = {node: float_slots(node, opset, dtype) for node, dtype in types.items()}
    original = {value: value.dtype for value in all_values(model)}
    editor = Editor(model)
    copies: dict[tuple[ir.Value, ir.DataType, ir.Graph | None], ir.Value] = {}

    def as_type(value: ir.Value, dtype: ir.DataType, user: ir.Node) -> ir.Value:
        tensor = value.const_value
        # A cast made inside one scope cannot be read from another.
        key = (value, dtype, user.graph if tensor is None else None)
        if key not in copies:
            if tensor is None:
                cast = editor.cast(value, dtype)
                user.prepend(cast)
                copies[key] = cast.outputs[0]
            else:
                converted = lazy_tensor(tensor.numpy, dtype, tensor.shape.numpy())
                copies[key] = editor.constant(f"{value.name}.{dtype.short_name()}", converted)
        return copies[key]

    for node in list(model.graph.all_nodes()):
        changing = slots.get(node) or Slots((), ())
        for index, value in enumerate(node.inputs):
            if value is None or op_of(node) in ("Cast", "Shape", "Size"):
                continue
            wanted = types[node] if index in changing.inputs else original.get(value)
            if wanted is not None and wanted != value.dtype:
                node.replace_input_with(index, as_type(value, wanted, node))
        for index in changing.outputs:
            node.outputs[index].type = ir.TensorType(types[node])
            if op_of(node) == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", types[node].value)
    for graph in model.graphs():
        for index, value in enumerate(list(graph.outputs)):
            if (dtype := original.get(value)) is not None and dtype != value.dtype:
                editor.cast_output(graph, index, dtype)
