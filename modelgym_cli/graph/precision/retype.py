"""Turns every tensor of some float types into fp32."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from modelgym_cli.graph.editing import (
    HALF_TYPES,
    MOVES_VALUES,
    Editor,
    all_values,
    lazy_tensor,
    op_of,
    swap_names,
    tensors_of,
)

_FP32 = ir.DataType.FLOAT
_NEVER_ROUNDS = MOVES_VALUES | {"BitCast"}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type")


def to_fp32(model: ir.Model, types: Collection[ir.DataType]) -> list[ir.Value]:
    """Make all tensors of these types fp32, in every scope and with inputs and outputs. Return those that changed.

    Only a BitCast keeps its types, between casts, since its result depends on them.
    """
    fixed = _isolate_bit_casts(model, types)
    changed = [value for value in all_values(model) if value.dtype in types and value not in fixed]
    for value in changed:
        value.dtype = _FP32
        if value.const_value is not None:
            value.const_value = _as_fp32(value.const_value)
    for node in model.graph.all_nodes():
        if fixed.isdisjoint(node.outputs):
            _retype_attributes(node, types)
    return changed


def _isolate_bit_casts(model: ir.Model, types: Collection[ir.DataType]) -> set[ir.Value]:
    """Give each BitCast an input and an output of its own, where they are of these types, and return those.

    before:  x -> BitCast -> y
    after:   x -> Cast -> BitCast -> Cast -> y
    """
    fixed: set[ir.Value] = set()
    bit_casts = [node for node in model.graph.all_nodes() if op_of(node) == "BitCast"]
    if not bit_casts:
        return fixed
    editor = Editor(model)
    for node in bit_casts:
        source, result = tensors_of(node)
        if source.dtype is not None and source.dtype in types:
            cast = editor.cast(source, source.dtype)
            node.prepend(cast)
            node.replace_input_with(0, cast.outputs[0])
            fixed.add(cast.outputs[0])
        if result.dtype is not None and result.dtype in types:
            _pass_through(editor, result, [result.dtype])
            fixed.add(result)
    return fixed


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
            if value.dtype in HALF_TYPES and op_of(node) not in _NEVER_ROUNDS:
                half_results[value] = value.dtype
    to_fp32(model, HALF_TYPES)
    editor = Editor(model)
    for value, dtype in half_results.items():
        _pass_through(editor, value, [dtype, _FP32])


def _pass_through(editor: Editor, value: ir.Value, types: Sequence[ir.DataType]) -> None:
    """Cast a node's output to each type in turn. The last result takes its name and its readers."""
    producer = value.producer()
    assert producer is not None
    casts = [editor.cast(value, types[0])]
    for dtype in types[1:]:
        casts.append(editor.cast(casts[-1].outputs[0], dtype))
    result = casts[-1].outputs[0]
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    # That replaced the first cast's own input too.
    casts[0].replace_input_with(0, value)
    producer.append(casts)
    swap_names(value, result)
