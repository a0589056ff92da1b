"""Gives each node the float type chosen for it, with casts wherever two types meet.

With fp16 chosen for the MatMul alone:

    before:  Exp(MatMul(x, w))
    after:   Exp(Cast<fp32>(MatMul(Cast<fp16>(x), w_in_fp16)))
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from modelgym_cli.graph.editing import (
    CONTROL_FLOW,
    QDQ,
    READS_SHAPE_ONLY,
    Editor,
    all_values,
    inputs_of,
    lazy_tensor,
    op_of,
    opset_of,
)

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_WINDOWS = {"BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"}
# Their output's type comes from an attribute or a subgraph, not from their inputs.
_SELF_TYPED = QDQ | CONTROL_FLOW | _RANDOM | _WINDOWS | {"Constant", "ConstantOfShape", "EyeLike"}
# These mean something else in another type.
_KEEPS_TYPES = _SELF_TYPED | {"BitCast"}
_TAKES_ANY_TYPE = READS_SHAPE_ONLY | {"Cast"}
# A region of interest may be any float type, but it holds coordinates.
_COORDINATE_INPUTS = {("Resize", 1)}


@dataclass(frozen=True, kw_only=True)
class Slots:
    """The positions of a node's inputs and outputs that change type together."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def float_slots(node: ir.Node, opset: int, dtype: ir.DataType) -> Slots | None:
    """Return which fp32 tensors of a node may become `dtype`, or None if the node cannot run in that type."""
    op = op_of(node)
    named_outputs = [value for value in node.outputs if value.name]
    if op in _KEEPS_TYPES or not all(isinstance(each.type, ir.TensorType) for each in inputs_of(node) + named_outputs):
        return None
    allowed = _allowed_types(op, opset)
    if allowed is None:
        return None
    inputs = _convertible(op, node.inputs, allowed[0])
    outputs = _convertible(op, node.outputs, allowed[1])
    choices = [*inputs.values(), *outputs.values()]
    if not choices or any(f"tensor({dtype.name.lower()})" not in types for types in choices):
        return None
    return Slots(inputs=tuple(inputs), outputs=tuple(outputs))


@functools.cache
def _allowed_types(op: str, opset: int) -> tuple[list[set[str]], list[set[str]]] | None:
    """Return the types that ONNX allows for each of an operator's inputs, and for each of its outputs."""
    if not onnx.defs.has(op, opset):
        return None
    schema = onnx.defs.get_schema(op, opset)
    return [set(each.types) for each in schema.inputs], [set(each.types) for each in schema.outputs]


def _convertible(op: str, values: Sequence[ir.Value | None], allowed: Sequence[set[str]]) -> dict[int, set[str]]:
    """Return the positions of the fp32 tensors whose type is not fixed, each with the types allowed there."""
    found = {}
    for index, value in enumerate(values):
        if value is None or value.dtype != ir.DataType.FLOAT or (op, index) in _COORDINATE_INPUTS:
            continue
        # The last parameter stands for all further ones.
        types = allowed[min(index, len(allowed) - 1)]
        # One that has no fp16 is fixed, like Resize's scales.
        if "tensor(float16)" in types:
            found[index] = types
    return found


def apply_types(model: ir.Model, types: Mapping[ir.Node, ir.DataType]) -> None:
    """Make each node in `types` compute in its type.

    Other nodes, and the inputs and outputs of every scope, keep the types they had.
    """
    opset = opset_of(model)
    slots = {node: float_slots(node, opset, dtype) for node, dtype in types.items()}
    caster = _Caster(model)
    for node in list(model.graph.all_nodes()):
        changing = slots.get(node)
        if changing is None:
            caster.cast_inputs(node, new_types={})
        else:
            caster.cast_inputs(node, dict.fromkeys(changing.inputs, types[node]))
            _retype_outputs(node, changing.outputs, types[node])
    for graph in model.graphs():
        caster.restore_outputs(graph)


def _retype_outputs(node: ir.Node, positions: Sequence[int], dtype: ir.DataType) -> None:
    for index in positions:
        node.outputs[index].type = ir.TensorType(dtype)
        if op_of(node) == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", dtype.value)


class _Caster:
    """Remembers the types that tensors started with, and makes each cast once."""

    def __init__(self, model: ir.Model) -> None:
        self._editor = Editor(model)
        self._original = {value: value.dtype for value in all_values(model)}
        self._casts: dict[tuple[ir.Value, ir.DataType, ir.Graph | None], ir.Value] = {}
        self._constants: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def cast_inputs(self, node: ir.Node, new_types: Mapping[int, ir.DataType]) -> None:
        """Give the node each input in its new type, or else in the type that it started with."""
        if op_of(node) in _TAKES_ANY_TYPE:
            return
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            wanted = new_types.get(index, self._original.get(value))
            if wanted is not None and wanted != value.dtype:
                node.replace_input_with(index, self._as_type(value, wanted, node))

    def restore_outputs(self, graph: ir.Graph) -> None:
        """Cast the graph's outputs back to the types that they started with."""
        for index, value in enumerate(list(graph.outputs)):
            dtype = self._original.get(value)
            if dtype is not None and dtype != value.dtype:
                self._editor.cast_output(graph, index, dtype)

    def _as_type(self, value: ir.Value, dtype: ir.DataType, user: ir.Node) -> ir.Value:
        tensor = value.const_value
        if tensor is not None:
            if (value, dtype) not in self._constants:
                converted = lazy_tensor(tensor.numpy, dtype, tensor.shape.numpy())
                self._constants[value, dtype] = self._editor.constant(f"{value.name}.{dtype.short_name()}", converted)
            return self._constants[value, dtype]
        # A cast made inside one scope cannot be read from another.
        key = (value, dtype, user.graph)
        if key not in self._casts:
            cast = self._editor.cast(value, dtype)
            user.prepend(cast)
            self._casts[key] = cast.outputs[0]
        return self._casts[key]
