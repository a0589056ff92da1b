"""Drops steps that move nothing, and joins chains of reshapes and transposes."""

import onnx_ir as ir

from modelgym_cli.graph.editing import constant_scalar, input_at, inputs_of, op_of
from modelgym_cli.graph.speed.context import RewriteContext

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def simplify_layout(context: RewriteContext) -> None:
    for node in list(context.graph):
        if not context.may_change(node) or not node.inputs or node.outputs[0].is_graph_output():
            continue
        if op_of(node) == "Reshape":
            simpler = _softmax_unflattened(context, node) or _swap_unflattened(context, node)
            if simpler is not None:
                context.supersede(node.outputs[0], simpler)
                context.applied += 1
                continue
        joined = _join_with_previous(context, node)
        if is_idle := _does_nothing(context, node):
            context.replace(node.outputs[0], inputs_of(node)[0])
        context.applied += joined or is_idle


def permutation(context: RewriteContext, node: ir.Node) -> list[int]:
    return list(node.attributes.get_ints("perm") or reversed(range(len(context.dims(node.inputs[0]) or ()))))


def _previous(context: RewriteContext, node: ir.Node | None, *ops: str) -> ir.Node | None:
    producer = None if node is None else inputs_of(node)[0].producer()
    return producer if producer is not None and op_of(producer) in ops and context.may_change(producer) else None


def _does_nothing(context: RewriteContext, node: ir.Node) -> bool:
    op, source, result = op_of(node), node.inputs[0], node.outputs[0]
    dims = context.dims(source)
    if source is None or dims is None or dims != context.dims(result):
        return False
    if op == "Slice":
        return input_at(node, 4) is None or set(context.sizes.integers(node.inputs[4]) or [0]) == {1}
    if op == "Transpose":
        return permutation(context, node) == list(range(len(dims)))
    if op == "Add":
        return result.dtype is not None and result.dtype.is_integer() and constant_scalar(node.inputs[1]) == 0
    return op in ("Expand", "Identity", "Reshape") or (op == "Cast" and source.dtype == result.dtype)


def _join_with_previous(context: RewriteContext, node: ir.Node) -> bool:
    if op_of(node) == "Transpose" and (previous := _previous(context, node, "Transpose")):
        first, second = permutation(context, previous), permutation(context, node)
        if not first or not second:
            return False
        node.attributes["perm"] = ir.AttrInt64s("perm", [first[axis] for axis in second])
    elif op_of(node) == "Reshape" and (previous := _previous(context, node, *_RESHAPES)):
        wanted = context.sizes.contents(node.inputs[1]) or (None,)
        # A 0 copies a size from the input, which is about to change.
        if {0, None} & set(wanted) and not node.attributes.get_int("allowzero", 0):
            return False
    else:
        return False
    node.replace_input_with(0, previous.inputs[0])
    return True


def _unflattened(context: RewriteContext, node: ir.Node, op: str) -> tuple[ir.Node, ir.Value] | None:
    """The middle node and the input of a chain of reshape, `op`, reshape."""
    middle = _previous(context, node, op)
    first = _previous(context, middle, *_RESHAPES)
    if middle is None or first is None or not context.only_user(middle.outputs[0]):
        return None
    return middle, inputs_of(first)[0]


def _softmax_unflattened(context: RewriteContext, node: ir.Node) -> ir.Value | None:
    """Raising a file past opset 12 wraps each Softmax in a Flatten, which hides attention from TensorRT."""
    if not (found := _unflattened(context, node, "Softmax")):
        return None
    softmax, source = found
    outer, inner = context.dims(source), context.dims(softmax.inputs[0])
    if not outer or not inner or outer != context.dims(node.outputs[0]) or outer[-1] != inner[-1]:
        return None
    if softmax.attributes.get_int("axis", -1) not in (-1, len(inner) - 1):
        return None
    return context.take_name(softmax, context.add(node, "Softmax", [source], "softmax", {"axis": -1}))


def _swap_unflattened(context: RewriteContext, node: ir.Node) -> ir.Value | None:
    """PyTorch's exporter transposes attention's keys by way of three axes."""
    if not (found := _unflattened(context, node, "Transpose")):
        return None
    transpose, source = found
    outer, inner = context.dims(source), context.dims(transpose.inputs[0])
    if not outer or not inner or permutation(context, transpose) != [0, 2, 1] or outer[-2:] != inner[-2:]:
        return None
    if context.dims(node.outputs[0]) != (*outer[:-2], outer[-1], outer[-2]):
        return None
    order = [*range(len(outer) - 2), len(outer) - 1, len(outer) - 2]
    swapped = context.add(node, "Transpose", [source], "swapped", {"perm": order})
    if (made := swapped.producer()) is not None:
        _join_with_previous(context, made)
    return context.take_name(transpose, swapped)
