"""Turns every tensor of some float types into fp32."""

from collections.abc import Collection

import onnx_ir as ir

from modelgym_cli.graph.editing import HALF_TYPES, MOVES_VALUES, Editor, all_values, lazy_tensor, op_of, swap_names

_FP32 = ir.DataType.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def to_fp32(model: ir.Model, types: Collection[ir.DataType]) -> list[ir.Value]:
    """Make all tensors of these types fp32, in every scope and with inputs and outputs. Return those that changed."""
    changed = [value for value in all_values(model) if value.dtype in types]
    for value in changed:
        value.dtype = _FP32
        if value.const_value is not None:
            value.const_value = _as_fp32(value.const_value)
    for node in model.graph.all_nodes():
        _retype_attributes(node, types)
    return changed


def _retype_attributes(node: ir.Node, types: Collection[ir.DataType]) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in types:
            node.attributes[name] = ir.AttrTensor(name, _as_fp32(attribute.value))
        elif name in _TYPE_ATTRIBUTES and not node.domain and attribute.value in types:
            node.attributes[name] = ir.AttrInt64(name, _FP32.value)


def _as_fp32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return lazy_tensor(tensor.numpy, _FP32, tensor.shape.numpy())


def widen_inside(model: ir.Model) -> None:
    """Compute in fp32 what the file computes in 16 bits. Inputs and outputs keep their types.

    before:  x (fp16) -> MatMul -> y (fp16)
    after:   x (fp16) -> Cast(fp32) -> MatMul -> Cast(fp16) -> y (fp16)
    """
    graph = model.graph
    half_inputs = {value: value.dtype for value in graph.inputs if value.dtype in HALF_TYPES}
    output_types = [value.dtype for value in graph.outputs]
    to_fp32(model, HALF_TYPES)
    editor = Editor(model)
    for value, input_type in half_inputs.items():
        readers = value.uses()
        cast = editor.cast(value, _FP32)
        graph[0].prepend(cast)
        value.dtype = input_type
        for node, index in readers:
            node.replace_input_with(index, cast.outputs[0])
    for index, output_type in enumerate(output_types):
        if output_type is not None and output_type != graph.outputs[index].dtype:
            editor.cast_output(graph, index, output_type)


def simulate_rounding(model: ir.Model) -> None:
    """Make the graph fp32, but have it round and overflow wherever it held 16 bits.

        before:  MatMul (fp16) -> y
        after:   MatMul (fp32) -> Cast(fp16) -> Cast(fp32) -> y

    ONNX Runtime on a CPU runs fp16 operators in fp32 and drops the casts between them, so it would show neither.
    """
    half_results = {}
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.dtype in HALF_TYPES and op_of(node) not in MOVES_VALUES:
                half_results[value] = value.dtype
    to_fp32(model, HALF_TYPES)
    editor = Editor(model)
    for value, dtype in half_results.items():
        _round_through(editor, value, dtype)


def _round_through(editor: Editor, exact: ir.Value, dtype: ir.DataType) -> None:
    producer = exact.producer()
    assert producer is not None
    down = editor.cast(exact, dtype)
    up = editor.cast(down.outputs[0], _FP32)
    rounded = up.outputs[0]
    exact.replace_all_uses_with(rounded, replace_graph_outputs=True)
    # That replaced the first cast's own input too.
    down.replace_input_with(0, exact)
    producer.append([down, up])
    swap_names(exact, rounded)
