"""Where only one token of the last layer is read, runs what follows attention on that token alone.

Before:  y = feed_forward(attended + x)[:, token]
After:   y = feed_forward(attended[:, [token] * 4] + x[:, [token] * 4])[:, 0]
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of, op_of
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.rowwise import row_inputs

# With a single row, at batch 1, TensorRT-RTX 1.6 takes kernels that are slower than those for the whole sequence.
_COPIES = 4

# Row-wise nodes, last first, each with the indices of its row inputs.
_RowwiseNodes = Mapping[ir.Node, list[int]]


@dataclass(frozen=True, kw_only=True)
class TokenPick:
    """A Gather of one token, and the nodes that can run on that token alone."""

    gather: ir.Node
    axis: int
    token: int
    nodes: _RowwiseNodes


def pick_token_early(context: RewriteContext) -> None:
    """Move each Gather of one token ahead of the row-wise nodes that work for it alone."""
    for pick in find_token_picks(context):
        _move_pick(context, pick)
        context.applied += 1


def find_token_picks(context: RewriteContext) -> Iterator[TokenPick]:
    """Yield each Gather of one token that can move ahead of a linear layer, and decline those that cannot."""
    for gather in context.nodes("Gather"):
        data, index = inputs_of(gather)
        rank = context.rank(data)
        if rank < 3 or index.const_value is None or context.dims(index) != ():
            continue
        axis = gather.attributes.get_int("axis", 0) % rank
        if axis == rank - 1:
            continue
        upstream = _rowwise_upstream(context, data)
        if not _has_layer(upstream):
            continue
        unprotected = {node: indices for node, indices in upstream.items() if context.may_change(node)}
        movable = _feeding_only(gather, unprotected)
        if not _has_layer(_feeding_only(gather, upstream)):
            context.decline("other tokens of the last layer are read too")
        elif not _has_layer(movable) or not context.may_change(gather):
            context.decline(PROTECTED)
        else:
            yield TokenPick(gather=gather, axis=axis, token=int(index.const_value.numpy()), nodes=movable)


def _has_layer(nodes: _RowwiseNodes) -> bool:
    return any(op_of(node) == "MatMul" for node in nodes)


def _rowwise_upstream(context: RewriteContext, value: ir.Value) -> _RowwiseNodes:
    """Return the nodes from which row-wise nodes alone lead to `value`."""
    found = {}
    pending: set[ir.Value | None] = {value}
    for node in reversed(context.graph):
        if not pending:
            break
        if pending.isdisjoint(node.outputs):
            continue
        pending.difference_update(node.outputs)
        if indices := row_inputs(context, node):
            found[node] = indices
            pending.update(node.inputs[index] for index in indices)
    return found


def _feeding_only(gather: ir.Node, candidates: _RowwiseNodes) -> _RowwiseNodes:
    """Return those of the candidates whose results reach nothing but `gather`."""
    found: dict[ir.Node, list[int]] = {}

    def is_unshared(value: ir.Value) -> bool:
        if value.is_graph_output():
            return False
        return all(user is gather or index in found.get(user, ()) for user, index in value.uses())

    for node, indices in candidates.items():
        if all(is_unshared(value) for value in node.outputs):
            found[node] = indices
    return found


def _move_pick(context: RewriteContext, pick: TokenPick) -> None:
    tokens = context.editor.constant("token", np.full(_COPIES, pick.token, np.int64))
    # For a tensor, the one that holds only the token's rows.
    picked: dict[ir.Value, ir.Value] = {}
    for node in reversed(list(pick.nodes)):
        for index in pick.nodes[node]:
            value = node.inputs[index]
            assert value is not None
            if value not in picked:
                picked[value] = context.add(node, "Gather", [value, tokens], f"{value.name}.token", {"axis": pick.axis})
            node.replace_input_with(index, picked[value])
        context.shapes.infer(node)
        for output in node.outputs:
            picked[output] = output
            output.shape = None
            context.rename(output, "token")
    pick.gather.replace_input_with(1, context.integers("first", 0))
