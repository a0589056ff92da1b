"""Keeps activations as [batch * sequence, hidden] between attention blocks, where TensorRT then copies less.

Before:  y = Gelu(MatMul(x, weight) + bias)
After:   y = Reshape(Gelu(MatMul(Reshape(x, [-1, hidden]), weight) + bias), [batch, sequence, width])

A row is a vector along the last axis. A flat stretch is a chain of nodes that run in 2-D: it starts at a linear
layer, and goes on through every row-wise node that follows.
"""

from collections.abc import Mapping

import onnx_ir as ir

from modelgym_cli.graph.analysis.shape_inference import ELEMENTWISE
from modelgym_cli.graph.analysis.symbolic_sizes import Dims, Size
from modelgym_cli.graph.editing import inputs_of, op_of
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext, producer_of
from modelgym_cli.graph.speed.rowwise import DEFAULT_AXES, REDUCTIONS, row_inputs

# Maps a tensor to its 2-D form.
_FlatTensors = dict[ir.Value, ir.Value]


def flatten_rows(context: RewriteContext) -> None:
    """Run linear layers, and the row-wise nodes after them, on 2-D tensors. `applied` counts the layers."""
    if not context.allows_zero:
        context.decline("the opset is below 14, where a Reshape cannot restore an empty axis")
        return
    flat: _FlatTensors = {}
    for node in list(context.graph):
        if _is_reshape_from_2d(context, node):
            flat[node.outputs[0]] = inputs_of(node)[0]
        elif _is_blocked_by_unknown_shape(context, node, flat):
            context.decline("two tensors are not known to have the same rows")
        elif rows := _inputs_to_flatten(context, node, flat):
            is_layer = op_of(node) == "MatMul"
            if context.may_change(node):
                _flatten(context, node, rows, flat)
                if is_layer:
                    context.applied += 1
            elif is_layer:
                context.decline(PROTECTED)


def _is_reshape_from_2d(context: RewriteContext, node: ir.Node) -> bool:
    """Return whether a node is a Reshape that only regroups the rows of a 2-D tensor."""
    if op_of(node) != "Reshape" or not context.may_change(node):
        return False
    before, after = context.dims(node.inputs[0]), context.dims(node.outputs[0])
    if not before or not after:
        return False
    return len(before) == 2 and before[-1] == after[-1]


def _inputs_to_flatten(context: RewriteContext, node: ir.Node, flat: _FlatTensors) -> dict[int, ir.Value]:
    """Return the inputs to flatten, by index, if the node starts a flat stretch or continues one."""
    indices = row_inputs(context, node)
    rows = {index: value for index, value in enumerate(node.inputs) if index in indices and value is not None}
    if op_of(node) != "MatMul" and not any(value in flat for value in rows.values()):
        return {}
    if not all(_row_width(context, value) for value in [*rows.values(), *node.outputs]):
        return {}
    return rows


def _row_width(context: RewriteContext, value: ir.Value) -> int:
    """Return the size of a tensor's last axis, or 0 unless it is fixed."""
    dims = context.dims(value)
    return dims[-1] if dims and isinstance(dims[-1], int) else 0


def _is_blocked_by_unknown_shape(context: RewriteContext, node: ir.Node, flat: _FlatTensors) -> bool:
    """Return whether a flat stretch has to end at this node only because too little is known of a shape."""
    if op_of(node) not in ELEMENTWISE:
        return False
    activations = [value for value in inputs_of(node) if value.const_value is None]
    flattened = next((value for value in activations if value in flat), None)
    dims = context.dims(flattened)
    if dims is None or len(dims) < 3:
        return False
    return any(_may_differ_in_rows(dims, context.dims(value)) for value in activations)


def _may_differ_in_rows(dims: Dims, other: Dims | None) -> bool:
    """Return whether only a run can show if two shapes have the same rows. A plain broadcast does not count."""
    if other is None:
        return True
    if len(other) != len(dims):
        return False
    differing: set[Size] = set()
    for size, other_size in zip(dims[:-1], other[:-1], strict=True):
        if size != other_size:
            differing |= {size, other_size}
    return bool(differing) and 1 not in differing


def _flatten(context: RewriteContext, node: ir.Node, rows: Mapping[int, ir.Value], flat: _FlatTensors) -> None:
    """Make a node run on the 2-D forms of `rows`, and add its outputs to `flat`."""
    for value in rows.values():
        if value not in flat:
            flat[value] = context.reshape(node, value, (-1, _row_width(context, value)), f"{value.name}.rows")
    old_dims = {value: context.dims(value) or () for value in node.outputs}
    _adapt_to_two_axes(context, node)
    for index, value in rows.items():
        node.replace_input_with(index, flat[value])
    context.shapes.infer(node)
    for value, dims in old_dims.items():
        restored = _unflatten_for_readers(context, node, value, dims)
        flat[restored] = value


def _adapt_to_two_axes(context: RewriteContext, node: ir.Node) -> None:
    """Rewrite the constants and the axes of a node that depend on the rank of its inputs."""
    op = op_of(node)
    if op == "MatMul":
        return
    for index, value in enumerate(node.inputs):
        if value is not None and value.const_value is not None and context.rank(value) > 1:
            row = value.const_value.numpy().ravel()
            node.replace_input_with(index, context.editor.constant(f"{value.name}.row", row))
    if op in DEFAULT_AXES:
        node.attributes["axis"] = ir.AttrInt64("axis", -1)
    elif op in REDUCTIONS and "axes" in node.attributes:
        node.attributes["axes"] = ir.AttrInt64s("axes", [-1])
    elif op in REDUCTIONS:
        node.replace_input_with(1, context.integers("last_axis", [-1]))


def _unflatten_for_readers(context: RewriteContext, node: ir.Node, output: ir.Value, dims: Dims) -> ir.Value:
    """Reshape a 2-D output back to `dims` for its readers. The Reshape ends up unused if they are all flattened."""
    restored = context.reshape(node, output, dims, f"{output.name}.unflattened")
    # `context.reshape` inserts before the node, but the Reshape reads its output and must follow it.
    reshape = producer_of(restored)
    context.graph.remove(reshape)
    node.append(reshape)
    restored.shape = output.shape
    output.shape = None
    if output.is_graph_output():
        restored.name, output.name = output.name, restored.name
    output.replace_all_uses_with(restored, replace_graph_outputs=True)
    # That also pointed the Reshape at its own output.
    reshape.replace_input_with(0, output)
    return restored
