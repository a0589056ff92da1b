"""Pads a wide product whose width is odd, such as a vocabulary's, since tensor cores need aligned rows."""

import numpy as np

from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.graph.speed.linear import Linear, as_linear, set_weights

_ALIGNED, _PADDED_TO = 8, 64
# Below this the product is cheap, and cutting the padding off would cost more than it saves.
_LEAST_WIDTH = 2048


def align_widths(context: RewriteContext) -> None:
    for node in context.nodes("Gemm", "MatMul"):
        linear = as_linear(node)
        if linear and linear.width >= _LEAST_WIDTH and linear.width % _ALIGNED and context.may_change(node):
            _pad(context, linear)
            context.applied += 1


def _pad(context: RewriteContext, linear: Linear) -> None:
    extra, result = -linear.width % _PADDED_TO, linear.node.outputs[0]
    offsets = None if linear.bias is None else lambda: np.pad(linear.offsets(), (0, extra))
    set_weights(
        context, linear, "padded", linear.width + extra, lambda: np.pad(linear.matrix(), ((0, 0), (0, extra))), offsets
    )
    bounds = [context.integers("bound", [number]) for number in (0, linear.width, -1)]
    cut = context.editor.node("Slice", [None, *bounds], f"{result.name}.padded", result.dtype)
    linear.node.append(cut)
    context.supersede(result, cut.outputs[0])
    cut.replace_input_with(0, result)
    result.shape = None
