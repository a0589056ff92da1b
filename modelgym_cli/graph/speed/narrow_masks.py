"""Shrinks each attention mask to the axes along which it varies, and drops one that masks nothing.

Exporters expand a padding mask to queries by keys, which attention then reads in every layer.
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.attention import find_attention
from modelgym_cli.graph.analysis.shape_inference import ELEMENTWISE
from modelgym_cli.graph.analysis.symbolic_sizes import Size
from modelgym_cli.graph.editing import constant_scalar, inputs_of, op_of
from modelgym_cli.graph.speed.context import RewriteContext

# A mask is made in a few steps. Anything deeper is another part of the network.
_DEEPEST = 16


def narrow_masks(context: RewriteContext) -> None:
    narrower = _Narrower(context)
    order = {node: position for position, node in enumerate(context.graph)}
    operands = dict.fromkeys(each for attention in find_attention(context.graph) for each in attention.operands())
    for step, index in sorted(operands, key=lambda operand: order[operand[0]]):
        mask = step.inputs[index]
        assert mask is not None
        narrow = narrower.narrow(mask, step, _DEEPEST)
        if narrow is mask or mask.const_value is not None:
            continue
        inputs = [narrow if value is mask else value for value in inputs_of(step)]
        shapes = [dims for value in inputs if (dims := context.dims(value)) is not None]
        if len(shapes) < len(inputs) or context.sizes.symbols.broadcast(shapes) != context.dims(step.outputs[0]):
            context.declined["the scores' shape is not known to cover the mask's"] += 1
            continue
        if op_of(step) == "Add" and constant_scalar(narrow) == 0:
            context.replace(step.outputs[0], inputs[1 - index])
        else:
            step.replace_input_with(index, narrow)
        context.applied += 1


class _Narrower:
    """Makes tensors that give the original when they are broadcast to its shape."""

    def __init__(self, context: RewriteContext) -> None:
        self._bench = context
        self._done: dict[ir.Value, ir.Value] = {}
        self._made: dict[tuple[object, ...], ir.Value] = {}

    def narrow(self, value: ir.Value, anchor: ir.Node, depth: int) -> ir.Value:
        if value not in self._done:
            self._done[value] = (self._narrowed(value, anchor, depth) if depth else None) or value
        return self._done[value]

    def _narrowed(self, value: ir.Value, anchor: ir.Node, depth: int) -> ir.Value | None:
        node, tensor = value.producer(), value.const_value
        op = op_of(node)
        if node is not None and op == "ConstantOfShape":
            tensor = node.attributes.get_tensor("value") or ir.tensor(np.zeros(1, np.float32))
        if tensor is not None:
            array = tensor.numpy()
            is_uniform = (array.size > 1 or node is not None) and (array == array.flat[0]).all()
            return self._scalar(array.flat[0], value) if is_uniform else None
        if node is None:
            return None
        given = inputs_of(node)
        if op == "Expand":
            return self.narrow(given[0], anchor, depth - 1)
        if op == "GatherND":
            return self._gathered_whole(node, anchor)
        if op == "GreaterOrEqual" and constant_scalar(given[1]) == 0 and self._positions(given[0]):
            return self._scalar(True, value)
        if op not in ELEMENTWISE or len(given) < len(node.inputs):
            return None
        inputs = [self.narrow(each, anchor, depth - 1) for each in given]
        first = constant_scalar(inputs[0])
        if op == "And" and 1 in (first, constant_scalar(inputs[1])):
            return inputs[1 if first == 1 else 0]
        if op == "Where" and first is not None:
            return inputs[1 if first else 2]
        if op == "Cast" and first in (0, 1):
            return self._scalar(first, value)
        if inputs == given:
            return None
        key = (op, *inputs, *((name, repr(each.value)) for name, each in node.attributes.items()))
        if key not in self._made:
            self._made[key] = self._bench.add(anchor, op, inputs, f"{value.name}.narrow", node.attributes, value.dtype)
        return self._made[key]

    def _scalar(self, number: object, like: ir.Value) -> ir.Value | None:
        if like.dtype is None:
            return None
        return self._bench.editor.constant(f"{like.name}.narrow", np.array(number, like.dtype.numpy()))

    def _positions(self, value: ir.Value) -> tuple[int, Size] | None:
        """For 0, 1, 2 and so on along one axis: that axis, counted from the end, and its size."""
        dims, node = self._bench.dims(value) or (), value.producer()
        while node is not None and op_of(node) in ("Reshape", "Unsqueeze"):
            node = inputs_of(node)[0].producer()
        if node is None or op_of(node) != "Range" or [constant_scalar(node.inputs[i]) for i in (0, 2)] != [0, 1]:
            return None
        axes = [(index - len(dims), size) for index, size in enumerate(dims) if size != 1]
        return axes[0] if len(axes) == 1 else None

    def _gathered_whole(self, node: ir.Node, anchor: ir.Node) -> ir.Value | None:
        """`mask[rows, columns]`, with every row and column in order, is the mask reshaped."""
        data, indices = inputs_of(node)
        joined, dims = indices.producer(), self._bench.dims(node.outputs[0])
        batch_axes = node.attributes.get_int("batch_dims", 0)
        if joined is None or op_of(joined) != "Concat" or dims is None or batch_axes:
            return None
        axes = []
        for part in inputs_of(joined):
            if self._bench.dims(part) != (*dims, 1):
                return None
            for op in ("Unsqueeze", "Expand"):
                if (producer := part.producer()) is None or op_of(producer) != op:
                    return None
                part = inputs_of(producer)[0]
                if op == "Unsqueeze" and self._bench.dims(part) != dims:
                    return None
            if not (axis := self._positions(part)):
                return None
            axes.append(axis)
        varying = [(index - len(dims), size) for index, size in enumerate(dims) if size != 1]
        if axes != varying or tuple(size for _, size in axes) != self._bench.dims(data):
            return None
        return self._bench.reshape(anchor, data, dims, f"{data.name}.keys")
