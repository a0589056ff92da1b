"""Pads a wide layer with an odd number of outputs, such as a vocabulary's, since tensor cores need aligned rows.

Before:  logits = Gemm(x, weight[768, 30522], bias)
After:   logits = Gemm(x, weight[768, 30528], bias)[..., :30522]
"""

import numpy as np

from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.linear import Linear, as_linear, set_weights

# A width that is no multiple of the first is padded to a multiple of the second.
_ALIGNMENT = 8
_PADDED_ALIGNMENT = 64
# Below this the layer is cheap, and cutting the padding off would cost more than it saves.
_MIN_WIDTH = 2048


def align_widths(context: RewriteContext) -> None:
    """Pad the weights of each such layer with zeros, and slice its output."""
    for node in context.nodes("Gemm", "MatMul"):
        linear = as_linear(node)
        if linear is None or linear.out_features < _MIN_WIDTH or linear.out_features % _ALIGNMENT == 0:
            continue
        if not context.may_change(node):
            context.decline(PROTECTED)
            continue
        _pad_weights(context, linear)
        _slice_output(context, linear)
        context.applied += 1


def _pad_weights(context: RewriteContext, linear: Linear) -> None:
    extra = -linear.out_features % _PADDED_ALIGNMENT
    set_weights(
        context,
        linear,
        "padded",
        out_features=linear.out_features + extra,
        make_weight=lambda: np.pad(linear.read_weight(), ((0, 0), (0, extra))),
        make_bias=None if linear.bias is None else lambda: np.pad(linear.read_bias(), (0, extra)),
    )


def _slice_output(context: RewriteContext, linear: Linear) -> None:
    padded = linear.node.outputs[0]
    start, end, axis = (context.integers("bound", [number]) for number in (0, linear.out_features, -1))
    # The Slice gets its input last, or it would be among the readers that move to its own output.
    cut = context.editor.node("Slice", [None, start, end, axis], f"{padded.name}.padded", padded.dtype)
    linear.node.append(cut)
    context.supersede(padded, cut.outputs[0])
    cut.replace_input_with(0, padded)
    padded.shape = None
