"""Splits ONNX Runtime's EmbedLayerNormalization into its steps.

before:  y, lengths = EmbedLayerNormalization(ids, types, words, positions, segments, gain, offset, mask)
after:   y = LayerNormalization(words[ids] + positions[Range(tokens)] + segments[types], gain, offset)
         lengths = ReduceSum(mask == 1)
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import input_at, is_read
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    add = writer.add
    ids, types, words, positions, segments, gain, offset, mask, places = (input_at(node, index) for index in range(9))
    if (types is None) != (segments is None):
        raise Declined("it has only one of segment_ids and segment_embedding")
    if places is None:
        places = add("Unsqueeze", add("Range", 0, add("Gather", add("Shape", ids), 1), 1), [0])
    total = add("Add", add("Gather", words, ids), add("Gather", positions, places))
    if types is not None:
        total = add("Add", total, add("Gather", segments, types))
    result = add("LayerNormalization", total, gain, offset, epsilon=node.attributes.get_float("epsilon", 1e-12))

    # With no mask, ONNX Runtime gives lengths of 0.
    counted = add("Mul", ids, np.int32(0)) if mask is None else mask
    ones = add("Cast", add("Equal", counted, np.int32(1)), to=ir.DataType.INT32)
    results = (result, add("ReduceSum", ones, [1], keepdims=0), total)
    return [new if is_read(old) else None for old, new in zip(node.outputs, results, strict=False)]


RULE = Rule(name="embed-layer-norm", operators=frozenset({"com.microsoft::EmbedLayerNormalization"}), rewrite=_rewrite)
