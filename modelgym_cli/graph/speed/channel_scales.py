"""Folds a scale or a shift for each channel, as a frozen batch normalization leaves, into the Conv before it.

Before:  y = Conv(x, kernel, bias) * scale + shift
After:   y = Conv(x, kernel * scale, bias * scale + shift)
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.dataflow import precedes_layer
from modelgym_cli.graph.analysis.folding import (
    LEAVES_FP16_RANGE,
    SWAMPS_RESULT,
    channel_amax,
    channel_norms,
    leaves_fp16_range,
    overflows_fp16,
    swamps,
)
from modelgym_cli.graph.editing import constant_array, input_at, inputs_of, lazy_tensor
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.patterns import match, op, tensor
from modelgym_cli.tensors.feeds import Array

_CONV = op("Conv")
_OPERAND = tensor()
_STEP = op(("Add", "Mul"), _CONV, _OPERAND, commutes=True)


@dataclass(frozen=True, kw_only=True)
class _ChannelStep:
    """A Mul or an Add by one number for each of a Conv's output channels."""

    node: ir.Node
    numbers: Array
    conv: ir.Node
    kernel: ir.TensorProtocol
    bias: Array

    @property
    def folded_bias(self) -> Array:
        bias: Array = self.bias * self.numbers if self.node.op_type == "Mul" else self.bias + self.numbers
        return bias


def fold_channel_scales(context: RewriteContext) -> None:
    """Fold every such Mul and Add that follows a Conv, one after another."""
    for conv in context.nodes("Conv"):
        while step := _match_step(context, conv):
            if reason := _skip_reason(context, step):
                context.decline(reason)
                break
            _fold(context, step)
            context.applied += 1


def _match_step(context: RewriteContext, conv: ir.Node) -> _ChannelStep | None:
    kernel = inputs_of(conv)[1].const_value
    user = context.only_user(conv.outputs[0])
    if kernel is None or user is None:
        return None
    found = match(_STEP, user.outputs[0])
    numbers = None if found is None else constant_array(found[_OPERAND])
    if numbers is None:
        return None
    out_channels, _, *window = kernel.shape.numpy()
    per_channel = (out_channels,) + (1,) * len(window)
    bias = np.zeros(out_channels, np.float32) if input_at(conv, 2) is None else constant_array(conv.inputs[2])
    if bias is None or numbers.shape not in (per_channel, (1, *per_channel)):
        return None
    return _ChannelStep(node=user, numbers=numbers.ravel(), conv=conv, kernel=kernel, bias=bias)


def _skip_reason(context: RewriteContext, step: _ChannelStep) -> str | None:
    if not context.may_change(step.conv, step.node):
        return PROTECTED
    if step.kernel.dtype != ir.DataType.FLOAT:
        return "the convolution's weights are not fp32"
    if overflows_fp16(step.folded_bias):
        return LEAVES_FP16_RANGE
    if step.node.op_type == "Mul":
        amax = channel_amax(step.kernel.numpy(), 0)
        return LEAVES_FP16_RANGE if leaves_fp16_range(amax, amax * step.numbers) else None
    if not precedes_layer(step.node.outputs[0]) and swamps(step.numbers, channel_norms(step.kernel.numpy(), 0)):
        return SWAMPS_RESULT
    return None


def _fold(context: RewriteContext, step: _ChannelStep) -> None:
    conv, kernel = step.conv, step.kernel
    if step.node.op_type == "Mul":
        shape = kernel.shape.numpy()
        factors = step.numbers.reshape((-1,) + (1,) * (len(shape) - 1))
        scaled = lazy_tensor(lambda: kernel.numpy() * factors, kernel.dtype, shape)
        conv.replace_input_with(1, context.editor.constant(f"{conv.name}.kernel", scaled))
    conv.resize_inputs(3)
    conv.replace_input_with(2, context.editor.constant(f"{conv.name}.bias", step.folded_bias))
    context.supersede(step.node.outputs[0], conv.outputs[0])
    context.graph.remove(step.node, safe=True)
