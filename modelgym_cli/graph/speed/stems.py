"""Folds each 2x2 block of pixels into channels before a network's first, strided convolution.

Before:  y = Conv(image[batch, 3, 224, 224], kernel[64, 3, 7, 7]), with strides of 2
After:   y = Conv(folded[batch, 16, 112, 112], kernel[64, 16, 4, 4]), with strides of 1

On three channels that convolution leaves the tensor cores mostly idle, and can take a quarter of
a ResNet's time. On sixteen, with stride 1 and half the kernel, it gives the same result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import lazy_tensor
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.convolutions import (
    DYNAMIC_IMAGE,
    MAX_IMAGE_CHANNELS,
    ImageConv,
    as_image_conv,
    image_size,
)
from modelgym_cli.tensors.feeds import Array

_MIN_WINDOW = 5
_FOLDED_CHANNELS = 2 * 2 * MAX_IMAGE_CHANNELS
# From [n, channel, row, 2, column, 2] to [n, 2, 2, channel, row, column], for the image and the kernel alike.
_BLOCKS_FIRST = [0, 3, 5, 1, 2, 4]


@dataclass(frozen=True, kw_only=True)
class _FoldedAxis:
    """The height or the width of the folded convolution."""

    pixels: int
    """The image's size."""
    blocks: int
    """The folded image's size."""
    taps: int
    """The folded kernel's size."""
    zero_taps: tuple[int, int]
    """How many zeros go before and after the old kernel, to fill whole blocks."""
    pad_before: int
    pad_after: int


def fold_stem_pixels(context: RewriteContext) -> None:
    """Fold each convolution with strides of 2 on an image."""
    for node in context.nodes("Conv"):
        conv = as_image_conv(node)
        if conv is None or conv.strides != (2, 2) or conv.auto_pad != "NOTSET":
            continue
        axes = _fold_axes(context, conv)
        if reason := _skip_reason(context, conv, axes):
            context.decline(reason)
            continue
        _fold(context, conv, *axes)
        context.applied += 1


def _skip_reason(context: RewriteContext, conv: ImageConv, axes: Sequence[_FoldedAxis]) -> str | None:
    if min(conv.window) < _MIN_WINDOW:
        return f"the kernel is smaller than {_MIN_WINDOW}x{_MIN_WINDOW}"
    if not axes:
        return DYNAMIC_IMAGE
    if any(axis.pixels % 2 for axis in axes):
        return "the image size is odd"
    if any(axis.pad_after < 0 for axis in axes):
        return "the convolution leaves the image's last pixels unread"
    if not context.may_change(conv.node):
        return PROTECTED
    return None


def _fold_axes(context: RewriteContext, conv: ImageConv) -> list[_FoldedAxis]:
    """Work out the folded height and width. There are none if the image size is dynamic."""
    in_size, out_size = image_size(context, conv.image), image_size(context, conv.node.outputs[0])
    if in_size is None or out_size is None:
        return []
    pads = conv.node.attributes.get_ints("pads", (0, 0))
    return [_fold_axis(in_size[axis], out_size[axis], conv.window[axis], pads[axis]) for axis in (0, 1)]


def _fold_axis(in_size: int, out_size: int, window: int, pad_before: int) -> _FoldedAxis:
    # A leading zero tap makes an odd padding even.
    leading = pad_before % 2
    trailing = (leading + window) % 2
    blocks = in_size // 2
    taps = (leading + window + trailing) // 2
    folded_pad = (pad_before + leading) // 2
    return _FoldedAxis(
        pixels=in_size,
        blocks=blocks,
        taps=taps,
        zero_taps=(leading, trailing),
        pad_before=folded_pad,
        # Whatever keeps the output's size.
        pad_after=out_size + taps - 1 - blocks - folded_pad,
    )


def _fold(context: RewriteContext, conv: ImageConv, rows: _FoldedAxis, columns: _FoldedAxis) -> None:
    node, name = conv.node, conv.node.name or ""
    channel_pads = context.integers("channels", [0, 0, 0, 0, 0, MAX_IMAGE_CHANNELS - conv.in_channels, 0, 0])
    padded = context.add(node, "Pad", [conv.image, channel_pads], f"{name}.padded")
    in_blocks = (-1, MAX_IMAGE_CHANNELS, rows.blocks, 2, columns.blocks, 2)
    blocks = context.reshape(node, padded, in_blocks, f"{name}.blocks")
    ordered = context.add(node, "Transpose", [blocks], f"{name}.ordered", {"perm": _BLOCKS_FIRST})
    folded = context.reshape(node, ordered, (-1, _FOLDED_CHANNELS, rows.blocks, columns.blocks), f"{name}.folded")
    node.replace_input_with(0, folded)
    node.replace_input_with(1, context.editor.constant(f"{name}.kernel", _folded_kernel(conv, rows, columns)))
    pads = [rows.pad_before, columns.pad_before, rows.pad_after, columns.pad_after]
    node.attributes["strides"] = ir.AttrInt64s("strides", [1, 1])
    node.attributes["pads"] = ir.AttrInt64s("pads", pads)
    node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", [rows.taps, columns.taps])


def _folded_kernel(conv: ImageConv, rows: _FoldedAxis, columns: _FoldedAxis) -> ir.TensorProtocol:
    shape = (conv.out_channels, _FOLDED_CHANNELS, rows.taps, columns.taps)

    def make() -> Array:
        zeros = [(0, 0), (0, MAX_IMAGE_CHANNELS - conv.in_channels), rows.zero_taps, columns.zero_taps]
        padded = np.pad(conv.kernel.numpy(), zeros)
        blocks = padded.reshape(conv.out_channels, MAX_IMAGE_CHANNELS, rows.taps, 2, columns.taps, 2)
        return np.transpose(blocks, _BLOCKS_FIRST).reshape(shape)

    return lazy_tensor(make, conv.kernel.dtype, shape)
