"""Makes queries, keys and values with one product, and splits its result."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.weight_layers import CALIBRATION_NAME
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.linear import Linear, as_linear, set_weights


def merge_projections(context: RewriteContext) -> None:
    groups: dict[object, list[Linear]] = {}
    for node in context.nodes("Gemm", "MatMul"):
        if (linear := as_linear(node)) and len(context.dims(node.inputs[0]) or ()) == 2:
            groups.setdefault((node.inputs[0], node.meta.get(CALIBRATION_NAME)), []).append(linear)
    for group in groups.values():
        if len(group) == 3 and context.may_change(*(linear.node for linear in group)):
            _merge(context, group)
            context.applied += 1
        elif len(group) == 3:
            context.declined[PROTECTED] += 1


def _merge(context: RewriteContext, group: Sequence[Linear]) -> None:
    first, widths = group[0].node, [linear.width for linear in group]
    results = [linear.node.outputs[0] for linear in group]
    parts = [ir.Value(name=context.editor.fresh(f"{result.name}.merged"), type=result.type) for result in results]
    for result, part in zip(results, parts, strict=True):
        context.supersede(result, part)
    results[0].shape = None
    has_bias = any(linear.bias is not None for linear in group)
    set_weights(
        context,
        group[0],
        "merged",
        sum(widths),
        lambda: np.concatenate([linear.matrix() for linear in group], axis=1),
        (lambda: np.concatenate([linear.offsets() for linear in group])) if has_bias else None,
    )
    inputs = [results[0], context.integers("widths", widths)]
    first.append(ir.node("Split", inputs, {"axis": 1}, outputs=parts, name=context.editor.fresh(f"{first.name}/Split")))
