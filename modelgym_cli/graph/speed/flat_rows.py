"""Keeps activations as [batch * sequence, hidden] between attention blocks, where TensorRT then copies less."""

import onnx_ir as ir

from modelgym_cli.graph.analysis.symbolic_sizes import Dims
from modelgym_cli.graph.editing import inputs_of, op_of
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.graph.speed.rowwise import ALONG_AXIS, REDUCTIONS, row_inputs


def flatten_rows(context: RewriteContext) -> None:
    flat: dict[ir.Value, ir.Value] = {}
    for node in list(context.graph):
        if op_of(node) == "Reshape" and context.may_change(node):
            before, after = context.dims(node.inputs[0]), context.dims(node.outputs[0])
            if before and after and len(before) == 2 and before[-1] == after[-1]:
                flat[node.outputs[0]] = inputs_of(node)[0]
        slots = row_inputs(context, node) or ()
        rows = {slot: value for slot in slots if (value := node.inputs[slot]) is not None}
        if not rows or (op_of(node) != "MatMul" and flat.keys().isdisjoint(rows.values())):
            continue
        shapes = [dims for value in [*rows.values(), *node.outputs] if (dims := context.dims(value))]
        if len(shapes) < len(rows) + len(node.outputs) or not all(isinstance(d[-1], int) and d[-1] for d in shapes):
            continue
        for value, dims in zip(rows.values(), shapes, strict=False):
            if value not in flat:
                flat[value] = context.reshape(node, value, (-1, dims[-1]), f"{value.name}.rows")
        stated = [value.shape for value in node.outputs]
        _regroup(context, node, {slot: flat[value] for slot, value in rows.items()})
        for value, dims, shape in zip(node.outputs, shapes[len(rows) :], stated, strict=True):
            flat[_restored(context, node, value, dims, shape)] = value
        context.applied += op_of(node) == "MatMul"


def _restored(context: RewriteContext, node: ir.Node, value: ir.Value, dims: Dims, stated: ir.Shape | None) -> ir.Value:
    """Its readers get the shape they had. Those that are flattened in turn leave this unused."""
    restored = context.reshape(node, value, dims, f"{value.name}.unflattened")
    reshape = restored.producer()
    assert reshape is not None
    context.graph.remove(reshape)
    node.append(reshape)
    restored.shape = stated
    if value.is_graph_output():
        restored.name, value.name = value.name, restored.name
    value.replace_all_uses_with(restored, replace_graph_outputs=True)
    reshape.replace_input_with(0, value)
    return restored


def _regroup(context: RewriteContext, node: ir.Node, rows: dict[int, ir.Value]) -> None:
    """Run a row-wise node on these inputs, which have another rank than the ones it had."""
    op = op_of(node)
    for index, value in enumerate(node.inputs):
        if index in rows:
            node.replace_input_with(index, rows[index])
        elif (
            op != "MatMul" and value is not None and (tensor := value.const_value) is not None and len(tensor.shape) > 1
        ):
            node.replace_input_with(index, context.editor.constant(f"{value.name}.row", tensor.numpy().ravel()))
    if op in ALONG_AXIS:
        node.attributes["axis"] = ir.AttrInt64("axis", -1)
    elif op in REDUCTIONS and "axes" in node.attributes:
        node.attributes["axes"] = ir.AttrInt64s("axes", [-1])
    elif op in REDUCTIONS:
        node.replace_input_with(1, context.integers("last_axis", [-1]))
    for value in node.outputs:
        value.shape = None
    context.sizes.visit(node)
