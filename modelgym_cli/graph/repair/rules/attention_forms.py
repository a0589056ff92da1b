"""Writes out the forms of ONNX's Attention operator that TensorRT refuses.

before:  y = Attention<softcap>(q, k, v)
after:   y = MatMul(Softmax(softcap * Tanh(MatMul(q * scale, Transpose(k)) / softcap)), v)
"""

import onnx_ir as ir

from modelgym_cli.graph.editing import input_at, inputs_of
from modelgym_cli.graph.repair.attention_operator import attention_steps, has_both_caches
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

# The operator builds only where there is a fused kernel for it. These are RTX's.
_HEAD_SIZES = range(16, 257)
_MASK = 3


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    if not _is_refused(node):
        return None
    if has_both_caches(node):
        raise Declined("it has both past_key and nonpad_kv_seqlen")
    results = attention_steps(writer.editor, node)
    return [new if old.name else None for old, new in zip(node.outputs, results, strict=False)]


def _is_refused(node: ir.Node) -> bool:
    attributes = node.attributes
    if len(node.outputs) > 1 or attributes.get_float("softcap", 0.0) > 0:
        return True
    if attributes.get_int("is_causal", 0) and input_at(node, _MASK) is not None:
        return True
    if max(attributes.get_int(f"{side}_window_size", -1) for side in ("left", "right")) >= 0:
        return True
    sizes = {_head_size(value, attributes.get_int("kv_num_heads", 1)) for value in inputs_of(node)[1:3]} - {None}
    return len(sizes) > 1 or any(size not in _HEAD_SIZES for size in sizes)


def _head_size(value: ir.Value, heads: int) -> int | None:
    """Return the size of one head of the keys or the values, if it is static."""
    if value.shape is None or not isinstance(width := value.shape[-1], int):
        return None
    return width // heads if len(value.shape) == 3 else width


RULE = Rule(name="attention-forms", operators=frozenset({"Attention"}), rewrite=_rewrite)
