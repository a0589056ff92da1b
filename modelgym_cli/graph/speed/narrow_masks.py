"""Shrinks each attention mask to the axes along which it varies, and drops one that masks nothing.

Before:  scores + Where(Expand(keys, [batch, 1, sequence, sequence]), 0, lowest)
After:   scores + Where(keys, 0, lowest)                with keys of [batch, 1, 1, sequence]

Exporters expand a padding mask to queries by keys, which attention then reads in every layer.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.attention import find_attention
from modelgym_cli.graph.analysis.shape_inference import ELEMENTWISE
from modelgym_cli.graph.analysis.symbolic_sizes import Dims, Size
from modelgym_cli.graph.editing import constant_scalar, inputs_of, op_of
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.graph.speed.patterns import match, op, tensor

# A mask is made in a few steps. Anything deeper is another part of the network.
_MAX_DEPTH = 16

# Transformers reads its padding mask as `mask[rows, columns]`, which is exported as a GatherND.
# Each coordinate of its indices is Unsqueeze(Expand(positions)).
_POSITIONS = tensor()
_GRID = op("Expand", _POSITIONS)
_COORDINATE = op("Unsqueeze", _GRID)

# An axis, counted from the end, and its size.
_Axis = tuple[int, Size]


def narrow_masks(context: RewriteContext) -> None:
    """Give each attention block the narrow form of its mask, which is made once for all of them."""
    narrower = _Narrower(context)
    for user, index in _mask_operands(context):
        mask = user.inputs[index]
        assert mask is not None
        narrow = narrower.narrow(mask, user, _MAX_DEPTH)
        if narrow is mask or mask.const_value is not None:
            continue
        inputs = [narrow if value is mask else value for value in inputs_of(user)]
        if not _broadcasts_to_same_shape(context, inputs, user.outputs[0]):
            context.decline("the scores' shape is not known to cover the mask's")
            continue
        if op_of(user) == "Add" and constant_scalar(narrow) == 0:
            context.replace(user.outputs[0], inputs[1 - index])
        else:
            user.replace_input_with(index, narrow)
        context.applied += 1


def _mask_operands(context: RewriteContext) -> list[tuple[ir.Node, int]]:
    """Return where a mask may meet scores, in the graph's order, so that each is made before its first use."""
    operands = []
    for attention in find_attention(context.graph):
        operands += list(attention.operands())
    order = {node: position for position, node in enumerate(context.graph)}
    return sorted(dict.fromkeys(operands), key=lambda operand: order[operand[0]])


def _broadcasts_to_same_shape(context: RewriteContext, inputs: Sequence[ir.Value], output: ir.Value) -> bool:
    shapes = [dims for dims in map(context.dims, inputs) if dims is not None]
    return len(shapes) == len(inputs) and context.shapes.symbols.broadcast(shapes) == context.dims(output)


class _Narrower:
    """Makes tensors that give the original when they are broadcast to its shape."""

    def __init__(self, context: RewriteContext) -> None:
        self._context = context
        self._narrow_of: dict[ir.Value, ir.Value] = {}
        # By operator, inputs and attributes, so that layers which each compute the mask come to share it.
        self._copies: dict[tuple[object, ...], ir.Value] = {}

    def narrow(self, value: ir.Value, anchor: ir.Node, depth_left: int) -> ir.Value:
        """Return a tensor's narrow form, or the tensor itself. New nodes go just before `anchor`."""
        if value not in self._narrow_of:
            narrow = self._make_narrow(value, anchor, depth_left) if depth_left else None
            self._narrow_of[value] = value if narrow is None else narrow
        return self._narrow_of[value]

    def _make_narrow(self, value: ir.Value, anchor: ir.Node, depth_left: int) -> ir.Value | None:
        if value.const_value is not None:
            return self._narrow_constant(value, value.const_value)
        node = value.producer()
        if node is None:
            return None
        op_type, inputs = op_of(node), inputs_of(node)
        if op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return self._scalar(0 if fill is None else fill.numpy().flat[0], like=value)
        if op_type == "Expand":
            return self.narrow(inputs[0], anchor, depth_left - 1)
        if op_type == "GatherND":
            return self._narrow_gather(node, anchor)
        if op_type == "GreaterOrEqual" and self._compares_positions_with_zero(node):
            return self._scalar(True, like=value)
        has_omitted_input = len(inputs) != len(node.inputs)
        if op_type in ELEMENTWISE and not has_omitted_input:
            narrow_inputs = [self.narrow(each, anchor, depth_left - 1) for each in inputs]
            return self._narrow_elementwise(node, narrow_inputs, anchor)
        return None

    def _compares_positions_with_zero(self, node: ir.Node) -> bool:
        left, right = inputs_of(node)
        # `arange(n) >= 0` is how Transformers writes a mask that is true everywhere.
        return constant_scalar(right) == 0 and self._counting_axis(left) is not None

    def _narrow_constant(self, value: ir.Value, constant: ir.TensorProtocol) -> ir.Value | None:
        array = constant.numpy()
        is_uniform = array.size > 1 and (array == array.flat[0]).all()
        return self._scalar(array.flat[0], like=value) if is_uniform else None

    def _narrow_elementwise(self, node: ir.Node, inputs: list[ir.Value], anchor: ir.Node) -> ir.Value | None:
        """Apply a node to its narrowed inputs, unless a constant among them already decides the result."""
        op_type, result = op_of(node), node.outputs[0]
        first = constant_scalar(inputs[0])
        if op_type == "And" and first == 1:
            return inputs[1]
        if op_type == "And" and constant_scalar(inputs[1]) == 1:
            return inputs[0]
        if op_type == "Where" and first is not None:
            return inputs[1] if first else inputs[2]
        if op_type == "Cast" and first in (0, 1):
            return self._scalar(first, like=result)
        return None if inputs == inputs_of(node) else self._copy(node, inputs, anchor)

    def _copy(self, node: ir.Node, inputs: Sequence[ir.Value], anchor: ir.Node) -> ir.Value:
        attributes = [(name, repr(attribute.value)) for name, attribute in node.attributes.items()]
        key = (node.op_type, *inputs, *attributes)
        if key not in self._copies:
            result = node.outputs[0]
            stem = f"{result.name}.narrow"
            self._copies[key] = self._context.add(anchor, node.op_type, inputs, stem, node.attributes, result.dtype)
        return self._copies[key]

    def _scalar(self, number: object, like: ir.Value) -> ir.Value | None:
        if like.dtype is None:
            return None
        return self._context.editor.constant(f"{like.name}.narrow", np.array(number, like.dtype.numpy()))

    def _narrow_gather(self, gather: ir.Node, anchor: ir.Node) -> ir.Value | None:
        """Turn `mask[rows, columns]`, which takes every row and column in order, into a Reshape of the mask."""
        data, indices = inputs_of(gather)
        concat = indices.producer()
        dims = self._context.dims(gather.outputs[0])
        batch_axes = gather.attributes.get_int("batch_dims", 0)
        if concat is None or op_of(concat) != "Concat" or dims is None or batch_axes:
            return None
        axes = _varying_axes(dims)
        if [self._coordinate_axis(coordinate, dims) for coordinate in inputs_of(concat)] != axes:
            return None
        if tuple(size for _, size in axes) != self._context.dims(data) or not self._context.allows_zero:
            return None
        return self._context.reshape(anchor, data, dims, f"{data.name}.keys")

    def _coordinate_axis(self, coordinate: ir.Value, dims: Dims) -> _Axis | None:
        """Return the axis of `dims` along which one coordinate of a GatherND's indices counts up."""
        found = match(_COORDINATE, coordinate)
        if found is None or self._context.dims(found[_GRID]) != dims or self._context.dims(coordinate) != (*dims, 1):
            return None
        return self._counting_axis(found[_POSITIONS])

    def _counting_axis(self, value: ir.Value) -> _Axis | None:
        """For a tensor that holds 0, 1, 2 and so on along its one axis that is not 1, return that axis."""
        node = value.producer()
        while node is not None and op_of(node) in ("Reshape", "Unsqueeze"):
            node = inputs_of(node)[0].producer()
        if node is None or op_of(node) != "Range":
            return None
        start, _, step = node.inputs
        if constant_scalar(start) != 0 or constant_scalar(step) != 1:
            return None
        axes = _varying_axes(self._context.dims(value) or ())
        return axes[0] if len(axes) == 1 else None


def _varying_axes(dims: Dims) -> list[_Axis]:
    return [(index - len(dims), size) for index, size in enumerate(dims) if size != 1]
