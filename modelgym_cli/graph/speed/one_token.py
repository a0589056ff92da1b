"""Where only one token of the last layer is read, runs what follows attention on that token alone."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of, op_of
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.graph.speed.rowwise import row_inputs

# With a single row, at batch 1, TensorRT-RTX 1.6 takes kernels that are slower than those for the whole sequence.
COPIES = 4


def pick_token_early(context: RewriteContext) -> None:
    for pick, axis, feeding in find_picks(context):
        index = inputs_of(pick)[1]
        assert index.const_value is not None
        copies = context.editor.constant("token", np.full(COPIES, index.const_value.numpy(), np.int64))
        picked = {value: value for node in feeding for value in node.outputs}
        for node, slots in reversed(feeding.items()):
            for slot in slots:
                if (value := node.inputs[slot]) is not None:
                    if value not in picked:
                        picked[value] = context.add(
                            node, "Gather", [value, copies], f"{value.name}.token", {"axis": axis}
                        )
                    node.replace_input_with(slot, picked[value])
            context.sizes.visit(node)
            for value in node.outputs:
                value.shape = None
                context.rename(value, "token")
        pick.replace_input_with(1, context.integers("first", 0))
        context.applied += 1


def find_picks(context: RewriteContext) -> Iterator[tuple[ir.Node, int, dict[ir.Node, list[int]]]]:
    """Each Gather of one token, its axis, and the nodes that work for it alone."""
    for pick in context.nodes("Gather"):
        data, index = inputs_of(pick)
        rank = len(context.dims(data) or ())
        if rank < 3 or index.const_value is None or context.dims(index) != () or not context.may_change(pick):
            continue
        axis = pick.attributes.get_int("axis", 0) % rank
        feeding = _feeding_only(context, pick) if axis < rank - 1 else {}
        if any(op_of(node) == "MatMul" for node in feeding):
            yield pick, axis, feeding


def _feeding_only(context: RewriteContext, pick: ir.Node) -> dict[ir.Node, list[int]]:
    """The row-wise nodes whose results reach nothing but `pick`, last first, with their row inputs."""
    found: dict[ir.Node, list[int]] = {}
    pending = {pick.inputs[0]}
    for node in reversed(list(context.graph)) if _is_unshared(pick, found, inputs_of(pick)[0]) else ():
        if pending.isdisjoint(node.outputs):
            continue
        pending.difference_update(node.outputs)
        if all(_is_unshared(pick, found, value) for value in node.outputs) and (slots := row_inputs(context, node)):
            found[node] = slots
            pending.update(node.inputs[slot] for slot in slots)
        if not pending:
            break
    return found


def _is_unshared(pick: ir.Node, found: dict[ir.Node, list[int]], value: ir.Value) -> bool:
    uses = value.uses()
    return not value.is_graph_output() and all(user is pick or slot in found.get(user, ()) for user, slot in uses)
