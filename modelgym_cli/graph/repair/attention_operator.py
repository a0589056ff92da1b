"""Writes the Attention operator out where TensorRT's own would give another result.

    before:  y = Attention(q, k, v, mask, nonpad_kv_seqlen=lengths)
    after:   p = Softmax(MatMul(q * scale, Transpose(k)) + Where(key < lengths, mask, -inf))
             y = MatMul(Where(IsNaN(p), 0, p), v)

TensorRT-RTX ignores `nonpad_kv_seqlen`. And the operator adds a float mask in the queries' type, where -3.4e38 would
become -inf. Written out, the mask is converted like any other, and TensorRT still fuses the nodes.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.graph.checking import infer_shapes
from modelgym_cli.graph.editing import Editor, input_at, inputs_of, op_of, swap_names
from modelgym_cli.graph.repair.normalize import remove_unused

_MASK, _PAST_KEY, _PAST_VALUE, _LENGTHS = 3, 4, 5, 6
_HEADS_AXIS, _SEQUENCE_AXIS = 1, 2
_SWAP_HEADS_AND_SEQUENCE = [0, 2, 1, 3]
# Any other operator here gives the type that it takes.
_RESULT_TYPES = {
    "Shape": ir.DataType.INT64,
    **dict.fromkeys(("GreaterOrEqual", "IsNaN", "Less", "LessOrEqual"), ir.DataType.BOOL),
}

_Operand = ir.Value | int | list[int]


def write_out_attention(model: ir.Model) -> None:
    """Replace each Attention that has `nonpad_kv_seqlen` or an fp32 mask, in every scope."""
    _write_out(model, _needs_writing_out)


def write_out_fp32_attention(model: ir.Model) -> None:
    """Replace each Attention that computes in fp32, for an SDK that has the operator only in 16 bits."""
    _write_out(model, lambda node: inputs_of(node)[0].dtype == ir.DataType.FLOAT)


def attention_steps(editor: Editor, node: ir.Node) -> list[ir.Value]:
    """Add the nodes that stand for an Attention just before it, and return its four outputs as they make them."""
    return _Writer(editor, node).write()


def has_both_caches(node: ir.Node) -> bool:
    """Return whether an Attention has both `past_key` and `nonpad_kv_seqlen`, which ONNX does not allow."""
    return input_at(node, _LENGTHS) is not None and input_at(node, _PAST_KEY) is not None


def _write_out(model: ir.Model, is_chosen: Callable[[ir.Node], bool]) -> None:
    nodes = [node for node in model.graph.all_nodes() if op_of(node) == "Attention" and is_chosen(node)]
    if not nodes:
        return
    editor = Editor(model)
    for node in nodes:
        if has_both_caches(node):
            raise InputError(
                f"The Attention node {node.name} has both past_key and nonpad_kv_seqlen, which ONNX does not allow.",
                "Export it with one kind of cache: past_key and past_value, or whole keys with nonpad_kv_seqlen.",
            )
        _replace(node, attention_steps(editor, node))
    remove_unused(model)
    infer_shapes(model)


def _needs_writing_out(node: ir.Node) -> bool:
    mask = input_at(node, _MASK)
    return input_at(node, _LENGTHS) is not None or (mask is not None and mask.dtype == ir.DataType.FLOAT)


def _replace(node: ir.Node, results: list[ir.Value]) -> None:
    for old, new in zip(node.outputs, results, strict=False):
        if old.name:
            new.shape = old.shape
            swap_names(old, new)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


class _Writer:
    """Adds the nodes that stand for one Attention, just before it."""

    def __init__(self, editor: Editor, attention: ir.Node) -> None:
        self._editor = editor
        self._node = attention
        self._attributes = attention.attributes
        self._queries, self._keys, self._values = inputs_of(attention)[:3]
        self._dtype = self._queries.dtype or ir.DataType.FLOAT
        shape = self._queries.shape
        self._is_3d = "q_num_heads" in self._attributes if shape is None else len(shape) == 3

    def write(self) -> list[ir.Value]:
        """Return the operator's four outputs."""
        add = self._add
        queries = self._by_head(self._queries, "q_num_heads")
        keys = self._after_past(self._by_head(self._keys, "kv_num_heads"), _PAST_KEY)
        values = self._after_past(self._by_head(self._values, "kv_num_heads"), _PAST_VALUE)

        transposed = add("Transpose", self._for_each_query_head(keys, queries), perm=[0, 1, 3, 2])
        scores = capped = add("MatMul", add("Mul", queries, self._scale(queries)), transposed)
        if (softcap := self._attributes.get_float("softcap", 0.0)) > 0:
            capped = add("Mul", add("Tanh", add("Div", scores, self._number(softcap))), self._number(softcap))
        masked = add("Add", capped, self._mask(queries, keys))
        probabilities = self._softmax(masked)
        result = add("MatMul", probabilities, self._for_each_query_head(values, queries))
        if self._is_3d:
            width = add("Mul", self._size(result, [_HEADS_AXIS]), self._size(result, [-1]))
            by_token = add("Transpose", result, perm=_SWAP_HEADS_AND_SEQUENCE)
            result = add("Reshape", by_token, add("Concat", [0, 0], width, axis=0))

        shown = (scores, capped, masked, probabilities)[self._attributes.get_int("qk_matmul_output_mode", 0)]
        return [result, *(add("Identity", value) for value in (keys, values, shown))]

    def _by_head(self, value: ir.Value, attribute: str) -> ir.Value:
        """Return an input as [batch, heads, sequence, head size]."""
        if not self._is_3d:
            return value
        heads = self._attributes.get_int(attribute, 1)
        shape = self._add("Concat", [0, 0, heads], self._add("Div", self._size(value, [-1]), heads), axis=0)
        return self._add("Transpose", self._add("Reshape", value, shape), perm=_SWAP_HEADS_AND_SEQUENCE)

    def _after_past(self, value: ir.Value, slot: int) -> ir.Value:
        past = input_at(self._node, slot)
        return value if past is None else self._add("Concat", past, value, axis=_SEQUENCE_AXIS)

    def _for_each_query_head(self, value: ir.Value, queries: ir.Value) -> ir.Value:
        """Repeat the heads of keys or values that a group of query heads shares."""
        if self._is_3d:
            is_ungrouped = self._attributes.get_int("q_num_heads") == self._attributes.get_int("kv_num_heads")
        else:
            is_ungrouped = _have_same_size(self._queries, _HEADS_AXIS, self._keys, _HEADS_AXIS)
        if is_ungrouped:
            return value
        heads = self._size(queries, _HEADS_AXIS)
        group = self._add("Div", heads, self._size(value, _HEADS_AXIS))
        return self._add("Gather", value, self._add("Div", self._positions(heads), group), axis=_HEADS_AXIS)

    def _scale(self, queries: ir.Value) -> ir.Value:
        if (scale := self._attributes.get_float("scale")) is not None:
            return self._number(scale)
        root = self._add("Sqrt", self._cast(self._size(queries, -1), ir.DataType.FLOAT))
        return self._add("Div", self._number(1), self._cast(root, self._dtype))

    def _softmax(self, scores: ir.Value) -> ir.Value:
        dtype = ir.DataType(self._attributes.get_int("softmax_precision", self._dtype.value))
        # TensorRT has no float64.
        dtype = ir.DataType.FLOAT if dtype == ir.DataType.DOUBLE else dtype
        probabilities = self._cast(self._add("Softmax", self._cast(scores, dtype), axis=-1), self._dtype)
        # The operator gives zeros for a query that sees no key.
        return self._add("Where", self._add("IsNaN", probabilities), self._number(0), probabilities)

    # The mask

    def _mask(self, queries: ir.Value, keys: ir.Value) -> ir.Value:
        """Return the additive mask that stands for the node's own, its lengths and its attributes."""
        columns = self._positions(self._size(keys, _SEQUENCE_AXIS))
        conditions = self._conditions_on_position(queries, columns)
        mask = input_at(self._node, _MASK)
        has_past = input_at(self._node, _PAST_KEY) is not None
        if mask is not None and (has_past or not _have_same_size(mask, -1, self._keys, -2)):
            # It may stop short of the keys, and then hides the rest.
            last = self._add("Sub", self._size(mask, -1), 1)
            conditions.append(self._add("LessOrEqual", columns, last))
            mask = self._add("Gather", mask, self._add("Min", columns, last), axis=-1)
        if mask is not None and mask.dtype == ir.DataType.BOOL:
            conditions.append(mask)
            mask = None
        additive = self._number(0) if mask is None else self._cast(mask, self._dtype)
        for condition in conditions:
            additive = self._add("Where", condition, additive, self._number(-math.inf))
        return additive

    def _conditions_on_position(self, queries: ir.Value, columns: ir.Value) -> list[ir.Value]:
        """Return what must hold for a query to see a key, by the lengths, `is_causal` and the window."""
        add, conditions = self._add, []
        count = self._size(queries, _SEQUENCE_AXIS)
        rows = add("Unsqueeze", self._positions(count), [1])
        if (lengths := input_at(self._node, _LENGTHS)) is not None:
            lengths = add("Unsqueeze", lengths, [1, 2, 3])
            conditions.append(add("Less", columns, lengths))
            # The queries are the last tokens before the padding.
            rows = add("Add", rows, add("Sub", lengths, count))
        elif (past := input_at(self._node, _PAST_KEY)) is not None:
            rows = add("Add", rows, self._size(past, _SEQUENCE_AXIS))
        ahead = add("Sub", columns, rows)
        right = 0 if self._attributes.get_int("is_causal", 0) else self._attributes.get_int("right_window_size", -1)
        if right >= 0:
            conditions.append(add("LessOrEqual", ahead, right))
        if (left := self._attributes.get_int("left_window_size", -1)) >= 0:
            conditions.append(add("GreaterOrEqual", ahead, -left))
        return conditions

    # Single nodes

    def _size(self, value: ir.Value, axis: int | list[int]) -> ir.Value:
        return self._add("Gather", self._add("Shape", value), axis)

    def _positions(self, count: ir.Value) -> ir.Value:
        return self._add("Range", 0, count, 1)

    def _number(self, number: float) -> ir.Value:
        return self._editor.constant(f"{self._node.name}.number", np.array(number, self._dtype.numpy()))

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        cast = self._editor.cast(value, dtype)
        self._node.prepend(cast)
        return cast.outputs[0]

    def _add(self, op: str, *operands: _Operand, **attributes: int | list[int]) -> ir.Value:
        """Add a node, and return its output. Integers become constants."""
        stem = f"{self._node.name}.{op.lower()}"
        inputs = [
            each if isinstance(each, ir.Value) else self._editor.constant(stem, np.array(each, np.int64))
            for each in operands
        ]
        dtype = _RESULT_TYPES.get(op) or inputs[1 if op == "Where" else 0].dtype
        return self._editor.before(self._node, op, inputs, stem, dtype, attributes)


def _have_same_size(one: ir.Value, axis: int, other: ir.Value, other_axis: int) -> bool:
    """Return whether the file gives these two axes the same fixed size or the same name."""
    if one.shape is None or other.shape is None:
        return False
    return not one.shape.is_unknown_dim(axis) and one.shape[axis] == other.shape[other_axis]
