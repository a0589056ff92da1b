"""Drops nodes that change nothing, and joins chains of reshapes and transposes.

Before                                         After
Reshape(x, its own shape), Expand, Cast ...    x
Reshape(Reshape(x, a), b)                      Reshape(x, b)
Transpose(Transpose(x, p), q)                  Transpose(x, p[q])
Reshape(Softmax(Flatten(x)))                   Softmax(x)
Reshape(Transpose(Reshape(x), [0, 2, 1]))      Transpose(x), of its last two axes
"""

import onnx_ir as ir

from modelgym_cli.graph.analysis.symbolic_sizes import fixed_sizes
from modelgym_cli.graph.editing import constant_scalar, input_at, inputs_of, op_of
from modelgym_cli.graph.speed.context import RewriteContext, producer_of
from modelgym_cli.graph.speed.patterns import match, op, tensor

_X = tensor()
_RESHAPED = op(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _X)
_TWO_RESHAPES = op("Reshape", _RESHAPED)
_TRANSPOSED = op("Transpose", _X)
_TWO_TRANSPOSES = op("Transpose", _TRANSPOSED)
_WRAPPED = op(("Softmax", "Transpose"), _RESHAPED)
_BETWEEN_RESHAPES = op("Reshape", _WRAPPED)


def simplify_layout(context: RewriteContext) -> None:
    """Simplify each node in turn, so that a chain of any length collapses."""
    for node in list(context.graph):
        if not context.may_change(node) or not node.inputs or node.outputs[0].is_graph_output():
            continue
        if _unwrap(context, node):
            context.applied += 1
            continue
        is_joined = _join_reshapes(context, node) or _join_transposes(context, node)
        is_no_op = _is_no_op(context, node)
        if is_no_op:
            context.replace(node.outputs[0], inputs_of(node)[0])
        if is_joined or is_no_op:
            context.applied += 1


def _permutation(context: RewriteContext, transpose: ir.Node) -> list[int]:
    """Return a Transpose's order of axes. It is empty where it depends on a rank that is not known."""
    default = reversed(range(context.rank(transpose.inputs[0])))
    return list(transpose.attributes.get_ints("perm") or default)


def _is_no_op(context: RewriteContext, node: ir.Node) -> bool:
    source, result = node.inputs[0], node.outputs[0]
    dims = context.dims(source)
    if source is None or dims is None or dims != context.dims(result):
        return False
    match op_of(node):
        case "Expand" | "Identity" | "Reshape":
            return True
        case "Cast":
            return source.dtype == result.dtype
        case "Slice":
            return _has_unit_steps(context, node)
        case "Transpose":
            return _permutation(context, node) == list(range(len(dims)))
        case "Add":
            return result.dtype is not None and result.dtype.is_integer() and constant_scalar(node.inputs[1]) == 0
    return False


def _has_unit_steps(context: RewriteContext, slice_node: ir.Node) -> bool:
    steps = input_at(slice_node, 4)
    return steps is None or set(context.shapes.integers(steps) or ()) == {1}


def _join_reshapes(context: RewriteContext, node: ir.Node) -> bool:
    found = match(_TWO_RESHAPES, node.outputs[0])
    if found is None or not context.may_change(*found.nodes()):
        return False
    if not node.attributes.get_int("allowzero", 0) and not _stop_copying_sizes(context, node):
        return False
    node.replace_input_with(0, found[_X])
    return True


def _stop_copying_sizes(context: RewriteContext, reshape: ir.Node) -> bool:
    """Make a Reshape independent of its input's shape, from which a 0 copies a size. Return whether it now is."""
    target = context.shapes.entries(reshape.inputs[1])
    if not target or 0 in target or None in target:
        return False
    # A dynamic size is 0 where an axis is empty. Beside a -1 it cannot be, or that size could not be worked out.
    if fixed_sizes(target) is not None or -1 in target:
        return True
    if not context.allows_zero:
        return False
    reshape.attributes["allowzero"] = ir.AttrInt64("allowzero", 1)
    return True


def _join_transposes(context: RewriteContext, node: ir.Node) -> bool:
    found = match(_TWO_TRANSPOSES, node.outputs[0])
    if found is None or not context.may_change(*found.nodes()):
        return False
    first, second = _permutation(context, found.node(_TRANSPOSED)), _permutation(context, node)
    if not first or not second:
        return False
    node.attributes["perm"] = ir.AttrInt64s("perm", [first[axis] for axis in second])
    node.replace_input_with(0, found[_X])
    return True


def _unwrap(context: RewriteContext, reshape: ir.Node) -> bool:
    """Run a Softmax or a Transpose that lies between two reshapes on the first one's input instead."""
    found = match(_BETWEEN_RESHAPES, reshape.outputs[0])
    if found is None or not context.may_change(*found.nodes()) or not context.only_user(found[_WRAPPED]):
        return False
    wrapped = found.node(_WRAPPED)
    rewrite = _direct_softmax if wrapped.op_type == "Softmax" else _direct_transpose
    direct = rewrite(context, found[_X], wrapped, reshape)
    if direct is None:
        return False
    context.take_node_name(wrapped, direct)
    context.supersede(reshape.outputs[0], direct)
    return True


def _direct_softmax(context: RewriteContext, x: ir.Value, softmax: ir.Node, reshape: ir.Node) -> ir.Value | None:
    """Undo the Flatten that raising a file past opset 12 puts around a Softmax: it hides attention from TensorRT."""
    outer, inner = context.dims(x), context.dims(softmax.inputs[0])
    if not outer or not inner or outer != context.dims(reshape.outputs[0]) or outer[-1] != inner[-1]:
        return None
    if softmax.attributes.get_int("axis", -1) not in (-1, len(inner) - 1):
        return None
    return context.add(reshape, "Softmax", [x], "softmax", {"axis": -1})


def _direct_transpose(context: RewriteContext, x: ir.Value, transpose: ir.Node, reshape: ir.Node) -> ir.Value | None:
    """Undo the detour through three axes by which PyTorch's exporter transposes attention's keys."""
    outer, inner = context.dims(x), context.dims(transpose.inputs[0])
    if not outer or not inner or _permutation(context, transpose) != [0, 2, 1] or outer[-2:] != inner[-2:]:
        return None
    if context.dims(reshape.outputs[0]) != (*outer[:-2], outer[-1], outer[-2]):
        return None
    rank = len(outer)
    swapped = context.add(reshape, "Transpose", [x], "swapped", {"perm": [*range(rank - 2), rank - 1, rank - 2]})
    _join_transposes(context, producer_of(swapped))
    return swapped
