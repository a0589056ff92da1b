"""Turns every tensor of some float types into fp32."""

from collections.abc import Collection

import onnx_ir as ir

from modelgym_cli.graph.editing import HALF_TYPES, MOVES_VALUES, Editor, all_values, lazy_tensor, op_of

_FP32 = ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def to_fp32(model: ir.Model, types: Collection[ir.DataType]) -> list[ir.Value]:
    """Retype in every scope, inputs and outputs included. Returns the tensors that changed."""
    changed = [value for value in all_values(model) if value.dtype in types]
    for value in changed:
        value.dtype = _FP32
        if value.const_value is not None:
            value.const_value = _as_fp32(value.const_value)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in types:
                node.attributes[name] = ir.AttrTensor(name, _as_fp32(attribute.value))
            elif name in _TYPE_ATTRIBUTES and not node.domain and attribute.value in types:
                node.attributes[name] = ir.AttrInt64(name, _FP32.value)
    return changed


def _as_fp32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return lazy_tensor(tensor.numpy, _FP32, tensor.shape.numpy())


def widen_inside(model: ir.Model) -> None:
    """Compute in fp32 what the file computes in 16 bits. Inputs and outputs keep their types."""
    graph = model.graph
    inputs = {value: value.dtype for value in graph.inputs}
    outputs = [value.dtype for value in graph.outputs]
    to_fp32(model, HALF_TYPES)
    editor = Editor(model)
    for value, dtype in inputs.items():
        if dtype is not None and dtype in HALF_TYPES:
            uses = value.uses()
            cast = editor.cast(value, _FP32)
            graph[0].prepend(cast)
            value.dtype = dtype
            for node, index in uses:
                node.replace_input_with(index, cast.outputs[0])
    for index, dtype in enumerate(outputs):
        if dtype is not None and dtype != graph.outputs[index].dtype:
            editor.cast_output(graph, index, dtype)


def simulate_rounding(model: ir.Model) -> None:
    """An fp32 graph that rounds and overflows wherever this one holds 16 bits.

    ONNX Runtime on a CPU runs fp16 operators in fp32 and drops the casts between them, so it
    would show neither.
    """
    narrow = {
        value: dtype
        for node in model.graph.all_nodes()
        for value in node.outputs
        if (dtype := value.dtype) is not None and dtype in HALF_TYPES and op_of(node) not in MOVES_VALUES
    }
    to_fp32(model, HALF_TYPES)
    editor = Editor(model)
    for exact, dtype in narrow.items():
        producer = exact.producer()
        assert producer is not None
        down = editor.cast(exact, dtype)
        up = editor.cast(down.outputs[0], _FP32)
        rounded = up.outputs[0]
        exact.replace_all_uses_with(rounded, replace_graph_outputs=True)
        down.replace_input_with(0, exact)
        producer.append([down, up])
        exact.name, rounded.name = rounded.name, exact.name
