"""Folds a scale or a shift for each channel, as a frozen batch normalization leaves, into the convolution before it."""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import constant_array, input_at, inputs_of, lazy_tensor, op_of
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.tensors.feeds import Array


def fold_channel_scales(context: RewriteContext) -> None:
    for conv in context.nodes("Conv"):
        while (
            (step := context.only_user(conv.outputs[0]))
            and op_of(step) in ("Add", "Mul")
            and _fold(context, conv, step)
        ):
            context.supersede(step.outputs[0], conv.outputs[0])
            context.graph.remove(step, safe=True)
            context.applied += 1


def _fold(context: RewriteContext, conv: ir.Node, step: ir.Node) -> bool:
    kernel, operand = inputs_of(conv)[1].const_value, constant_array(step.inputs[step.inputs[0] is conv.outputs[0]])
    if kernel is None or operand is None or kernel.dtype != ir.DataType.FLOAT or not context.may_change(conv, step):
        return False
    features, *rest = kernel.shape.numpy()
    by_channel = (features, *[1] * (len(rest) - 1))
    bias = np.zeros(features, np.float32) if input_at(conv, 2) is None else constant_array(conv.inputs[2])
    if bias is None or operand.shape not in (by_channel, (1, *by_channel)):
        return False
    if step.op_type == "Mul":
        factors: Array = operand.reshape(*by_channel, 1)
        scaled = lazy_tensor(lambda: kernel.numpy() * factors, kernel.dtype, (features, *rest))
        conv.replace_input_with(1, context.editor.constant(f"{conv.name}.kernel", scaled))
    conv.resize_inputs(3)
    folded = bias * operand.ravel() if step.op_type == "Mul" else bias + operand.ravel()
    conv.replace_input_with(2, context.editor.constant(f"{conv.name}.bias", folded))
    return True
