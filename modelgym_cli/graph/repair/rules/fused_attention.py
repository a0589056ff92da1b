"""Writes out ONNX Runtime's Attention and MultiHeadAttention, as an exporter would have.

before:  y = Attention(x, weights, bias, mask)          or MultiHeadAttention(q, k, v, bias, mask)
after:   q, k, v = MatMul(x, wq) + bq, MatMul(x, wk) + bk, MatMul(x, wv) + bv, each split into heads
         y = MatMul(Softmax(MatMul(q, Transpose(k)) * scale + attention_bias + mask), v), with its heads joined

The speed rewrites fold the scale into the queries' weights, and merge the three layers again.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import constant_tensor, inputs_of, is_read, lazy_tensor
from modelgym_cli.graph.repair.attention_masks import Axis, Mask
from modelgym_cli.graph.repair.inference import fixed_size, float_type_of, rank_of
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

_INPUTS = {
    "Attention": ("input", "weights", "bias", "mask", "past", "attention_bias", "past_sequence_length"),
    "MultiHeadAttention": (
        *("query", "key", "value", "bias", "mask", "attention_bias"),
        *("past_key", "past_value", "past_sequence_length", "cache_indirection"),
    ),
}
_FURTHER_OUTPUTS = {"Attention": ("present",), "MultiHeadAttention": ("present_key", "present_value", "qk")}
_HEADS_FIRST = [0, 2, 1, 3]

_Inputs = dict[str, ir.Value]


@dataclass(frozen=True, kw_only=True)
class _Heads:
    """Queries, keys or values."""

    tensor: ir.Value
    """They are [batch, tokens, heads, size]."""
    size: int | None
    """The size of a head, if it is fixed."""
    tokens: Axis
    """Where the node's own inputs show how many there are."""


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    add = writer.add
    inputs = {name: value for name, value in zip(_INPUTS[node.op_type], node.inputs, strict=False) if value is not None}
    _decline_what_decoders_use(node, inputs)
    heads = node.attributes.get_int("num_heads", 0)
    if heads < 1:
        raise Declined("it has no num_heads")
    if node.op_type == "Attention":
        queries, keys, values = _project(node, inputs, heads, writer)
    else:
        queries, keys, values = _take_projected(inputs, heads, writer)

    by_head = add("Transpose", queries.tensor, perm=_HEADS_FIRST)
    scores = add("MatMul", by_head, add("Transpose", keys.tensor, perm=[0, 2, 3, 1]))
    scores = add("Mul", scores, _scale(node, queries, writer))
    if "attention_bias" in inputs:
        scores = add("Add", scores, inputs["attention_bias"])
    scores = Mask(node, inputs.get("mask"), queries.tokens, keys.tokens, writer).apply(scores)
    result = add("MatMul", add("Softmax", scores, axis=-1), add("Transpose", values.tensor, perm=_HEADS_FIRST))
    width = -1 if values.size is None else heads * values.size
    return [add("Reshape", add("Transpose", result, perm=_HEADS_FIRST), [0, 0, width])]


def _decline_what_decoders_use(node: ir.Node, inputs: _Inputs) -> None:
    for name in inputs:
        if name.startswith(("past", "cache")):
            raise Declined(f"it has the input {name}")
    for name, value in zip(_FURTHER_OUTPUTS[node.op_type], node.outputs[1:], strict=False):
        if is_read(value):
            raise Declined(f"its output {name} is read")
    if node.attributes.get_int("do_rotary", 0):
        raise Declined("it has rotary embeddings (do_rotary)")


def _project(node: ir.Node, inputs: _Inputs, heads: int, writer: Writer) -> list[_Heads]:
    """Return Attention's queries, keys and values."""
    x, weights = inputs_of(node)[:2]
    total = fixed_size(weights, 1, writer)
    if total is None:
        raise Declined("the size of its weights is not fixed")
    widths = node.attributes.get_ints("qkv_hidden_sizes") or [total // 3] * 3
    if len(widths) != 3 or sum(widths) != total or any(width % heads for width in widths):
        raise Declined(f"its {total} columns of weights do not make queries, keys and values for {heads} heads")
    parts = []
    for start, end in itertools.pairwise([0, *itertools.accumulate(widths)]):
        part = writer.add("MatMul", x, _columns(weights, start, end, writer))
        if "bias" in inputs:
            part = writer.add("Add", part, _columns(inputs["bias"], start, end, writer))
        parts.append(_split_heads(part, heads, end - start, (x, 1), writer))
    return parts


def _take_projected(inputs: _Inputs, heads: int, writer: Writer) -> list[_Heads]:
    """Return MultiHeadAttention's queries, keys and values, from any of the layouts that it takes."""
    given = [inputs[name] for name in ("query", "key", "value") if name in inputs]
    if len(given) < 3:
        if "bias" in inputs:
            raise Declined("it has a bias for packed queries, keys or values")
        *plain, packed = given
        return [*_from_rows(plain, None, heads, writer), *_unpack(packed, 3 - len(plain), writer)]
    if rank_of(inputs["key"], writer) == 3:
        return _from_rows(given, inputs.get("bias"), heads, writer)
    # Keys and values that were kept from an earlier step are in heads already, and have had their bias.
    parts = _from_rows(given[:1], inputs.get("bias"), heads, writer)
    for kept in given[1:]:
        tensor = writer.add("Transpose", kept, perm=_HEADS_FIRST)
        parts.append(_Heads(tensor=tensor, size=fixed_size(kept, -1, writer), tokens=(kept, 2)))
    return parts


def _from_rows(tensors: list[ir.Value], bias: ir.Value | None, heads: int, writer: Writer) -> list[_Heads]:
    """Split tensors of [batch, tokens, width] into heads, after giving each its part of the bias."""
    parts, start = [], 0
    for tensor in tensors:
        part, width = tensor, fixed_size(tensor, -1, writer)
        if bias is not None:
            if width is None:
                raise Declined(f"it has a bias, and the width of '{tensor.name}' is not known")
            part = writer.add("Add", tensor, _columns(bias, start, start + width, writer))
            start += width
        parts.append(_split_heads(part, heads, width, (tensor, 1), writer))
    return parts


def _unpack(packed: ir.Value, count: int, writer: Writer) -> list[_Heads]:
    """Take apart a tensor of [batch, tokens, heads, count, size]."""
    if rank_of(packed, writer) != 5:
        raise Declined(f"it has no value, and '{packed.name}' does not have the five axes of a packed tensor")
    size = fixed_size(packed, -1, writer)
    tensors = [writer.add("Gather", packed, index, axis=3) for index in range(count)]
    return [_Heads(tensor=tensor, size=size, tokens=(packed, 1)) for tensor in tensors]


def _split_heads(tensor: ir.Value, heads: int, width: int | None, tokens: Axis, writer: Writer) -> _Heads:
    size = None if width is None else width // heads
    # With sizes in place of zeros, the speed rewrites can join this Reshape to the one before it.
    rows = writer.add("Gather", writer.add("Shape", tokens[0]), [0, 1])
    shape = writer.add("Concat", rows, [heads, size or -1], axis=0)
    return _Heads(tensor=writer.add("Reshape", tensor, shape), size=size, tokens=tokens)


def _columns(value: ir.Value, start: int, end: int, writer: Writer) -> ir.Value:
    """Return `value[..., start:end]`, as a constant if it is one."""
    tensor = constant_tensor(value)
    if tensor is None:
        return writer.add("Slice", value, [start], [end], [-1])
    shape = [*tensor.shape.numpy()[:-1], end - start]
    return writer.constant(lazy_tensor(lambda: tensor.numpy()[..., start:end].copy(), tensor.dtype, shape))


def _scale(node: ir.Node, queries: _Heads, writer: Writer) -> ir.Value:
    add, dtype = writer.add, float_type_of(queries.tensor)
    # A scale of 0 asks for the default.
    scale = node.attributes.get_float("scale", 0.0)
    if not scale and queries.size:
        scale = queries.size**-0.5
    if scale:
        return writer.constant(np.array(scale, dtype.numpy()))
    size = add("Cast", add("Gather", add("Shape", queries.tensor), 3), to=ir.DataType.FLOAT)
    return add("Cast", add("Reciprocal", add("Sqrt", size)), to=dtype)


RULE = Rule(
    name="fused-attention",
    operators=frozenset(f"com.microsoft::{op}" for op in _INPUTS),
    rewrite=_rewrite,
    needs_shapes=True,
)
