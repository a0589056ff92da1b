"""Makes queries, keys and values with one linear layer, and splits its result.

Before:  q = Gemm(x, wq, bq);  k = Gemm(x, wk, bk);  v = Gemm(x, wv, bv)
After:   q, k, v = Split(Gemm(x, [wq, wk, wv], [bq, bk, bv]))
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.weight_layers import CALIBRATION_NAME
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.linear import Linear, as_linear, set_weights
from modelgym_cli.tensors.feeds import Array


def merge_projections(context: RewriteContext) -> None:
    """Merge each group of exactly three linear layers that read the same 2-D tensor."""
    for layers in _layers_by_input(context):
        if len(layers) != 3:
            continue
        if not context.may_change(*(layer.node for layer in layers)):
            context.decline(PROTECTED)
            continue
        _merge(context, layers)
        context.applied += 1


def _layers_by_input(context: RewriteContext) -> list[list[Linear]]:
    groups: defaultdict[object, list[Linear]] = defaultdict(list)
    for node in context.nodes("Gemm", "MatMul"):
        linear = as_linear(node)
        if linear is not None and context.rank(node.inputs[0]) == 2:
            # A merged layer has one input scale, so its parts must have been calibrated on the same tensor.
            groups[node.inputs[0], node.meta.get(CALIBRATION_NAME)].append(linear)
    return list(groups.values())


def _merge(context: RewriteContext, layers: Sequence[Linear]) -> None:
    """Make the first layer compute all the results, which leaves the others unused."""
    first = layers[0].node
    parts = []
    for layer in layers:
        result = layer.node.outputs[0]
        part = ir.Value(name=context.editor.fresh(f"{result.name}.merged"), type=result.type)
        context.supersede(result, part)
        parts.append(part)
    merged = first.outputs[0]
    merged.shape = None
    _concatenate_weights(context, layers)
    widths = context.integers("widths", [layer.out_features for layer in layers])
    name = context.editor.fresh(f"{first.name}/Split")
    first.append(ir.node("Split", [merged, widths], {"axis": 1}, outputs=parts, name=name))


def _concatenate_weights(context: RewriteContext, layers: Sequence[Linear]) -> None:
    def make_weight() -> Array:
        return np.concatenate([layer.read_weight() for layer in layers], axis=1)

    def make_bias() -> Array:
        return np.concatenate([layer.read_bias() for layer in layers])

    has_bias = any(layer.bias is not None for layer in layers)
    set_weights(
        context,
        layers[0],
        "merged",
        out_features=sum(layer.out_features for layer in layers),
        make_weight=make_weight,
        make_bias=make_bias if has_bias else None,
    )
