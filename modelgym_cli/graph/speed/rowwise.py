"""Finds the nodes that treat each row alone, so that their rows may be picked or regrouped.

A row is a vector along a tensor's last axis, such as one token's hidden state.
"""

import onnx_ir as ir

from modelgym_cli.graph.analysis.shape_inference import ELEMENTWISE
from modelgym_cli.graph.analysis.symbolic_sizes import Dims
from modelgym_cli.graph.editing import input_at, op_of
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.graph.speed.linear import as_linear

# The operators that work along the axis that their `axis` attribute names, with its default.
DEFAULT_AXES = {"LayerNormalization": -1, "RMSNormalization": -1, "Split": 0}
REDUCTIONS = ("ReduceMean", "ReduceSum")


def row_inputs(context: RewriteContext, node: ir.Node) -> list[int]:
    """Return the indices of the inputs that have one row for each of the output's.

    There are none unless the node is row-wise, its output has at least three axes, and its other
    inputs are the same for every row.
    """
    dims = context.dims(node.outputs[0])
    if dims is None or len(dims) < 3:
        return []
    op = op_of(node)
    if op == "MatMul":
        return [0] if as_linear(node) else []
    if op in REDUCTIONS:
        return [0] if reduces_last_axis(context, node) else []
    if op in ELEMENTWISE or works_along_last_axis(context, node):
        return _inputs_with_same_rows(context, node, dims)
    return []


def _inputs_with_same_rows(context: RewriteContext, node: ir.Node, dims: Dims) -> list[int]:
    indices = []
    for index, value in enumerate(node.inputs):
        if value is None or _is_same_for_every_row(context, value):
            continue
        if value.const_value is not None or (context.dims(value) or ())[:-1] != dims[:-1]:
            return []
        indices.append(index)
    return indices


def reduces_last_axis(context: RewriteContext, node: ir.Node) -> bool:
    """Return whether a reduction is over the last axis alone, and keeps that axis."""
    # The axes became an input in opset 18, or in 13 for ReduceSum.
    axes = node.attributes.get_ints("axes") or context.shapes.integers(input_at(node, 1)) or ()
    last = context.rank(node.outputs[0]) - 1
    return list(axes) in ([-1], [last]) and node.attributes.get_int("keepdims", 1) == 1


def works_along_last_axis(context: RewriteContext, node: ir.Node) -> bool:
    """Return whether a node is a normalization or a Split along the last axis."""
    if op_of(node) not in DEFAULT_AXES:
        return False
    axis = node.attributes.get_int("axis", DEFAULT_AXES[op_of(node)])
    return axis in (-1, context.rank(node.outputs[0]) - 1)


def _is_same_for_every_row(context: RewriteContext, value: ir.Value) -> bool:
    """Return whether a tensor is a scalar, a vector, or a constant that holds a single row."""
    dims = context.dims(value)
    if dims is None:
        return False
    return len(dims) < 2 or (value.const_value is not None and all(size == 1 for size in dims[:-1]))
