"""Nodes that treat each vector along the last axis alone, so that those vectors may be picked or regrouped."""

import onnx_ir as ir

from modelgym_cli.graph.analysis.shape_inference import ELEMENTWISE
from modelgym_cli.graph.editing import input_at, op_of
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.graph.speed.linear import as_linear

ALONG_AXIS = {"LayerNormalization": -1, "RMSNormalization": -1, "Split": 0}
REDUCTIONS = ("ReduceMean", "ReduceSum")


def row_inputs(context: RewriteContext, node: ir.Node) -> list[int] | None:
    """The inputs that have one row for each of the output's. None unless the rest are the same for every row."""
    op, dims = op_of(node), context.dims(node.outputs[0])
    if dims is None or len(dims) < 3 or not context.may_change(node):
        return None
    last = ([-1], [len(dims) - 1])
    if op == "MatMul":
        return [0] if as_linear(node) else None
    if op in REDUCTIONS:
        axes = node.attributes.get_ints("axes") or context.sizes.integers(input_at(node, 1)) or ()
        return [0] if list(axes) in last and node.attributes.get_int("keepdims", 1) == 1 else None
    if op not in ELEMENTWISE and (
        op not in ALONG_AXIS or [node.attributes.get_int("axis", ALONG_AXIS[op])] not in last
    ):
        return None
    rows = []
    for index, value in enumerate(node.inputs):
        own = () if value is None else context.dims(value)
        if value is not None and own is not None and own[:-1] == dims[:-1] and value.const_value is None:
            rows.append(index)
        elif own is None or set(own[:-1]) - {1} or (len(own) > 1 and value is not None and value.const_value is None):
            return None
    return rows or None
