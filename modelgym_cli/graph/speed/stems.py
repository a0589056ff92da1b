"""Folds each 2x2 block of pixels into channels before a network's first, strided convolution.

On three channels that convolution leaves the tensor cores mostly idle, and can take a quarter of
a ResNet's time. On sixteen, with stride 1 and half the kernel, it gives the same result.
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of, lazy_tensor
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.tensors.feeds import Array

_CHANNELS = 4
_LEAST_KERNEL = 5


def fold_stem_pixels(context: RewriteContext) -> None:
    for node in context.nodes("Conv"):
        image, weight = inputs_of(node)[:2]
        attributes, result = node.attributes, context.dims(node.outputs[0]) or ()
        found = [*(context.dims(image) or ())[1:], *(context.dims(weight) or ())[2:], *result[2:]]
        sizes = [size for size in found if isinstance(size, int)]
        is_plain = (
            attributes.get_int("group", 1) == 1
            and tuple(attributes.get_ints("strides", ())) == (2, 2)
            and set(attributes.get_ints("dilations", (1,))) == {1}
            and attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        )
        if not is_plain or len(sizes) != 7 or (tensor := weight.const_value) is None or not context.may_change(node):
            continue
        channels, height, width, *kernel = sizes[:5]
        before = list(attributes.get_ints("pads", (0, 0)))[:2]
        # A leading zero tap makes an odd padding even.
        taps = [(size + pad % 2 + 1) // 2 for size, pad in zip(kernel, before, strict=True)]
        starts = [(pad + 1) // 2 for pad in before]
        ends = [sizes[5 + axis] - sizes[1 + axis] // 2 - starts[axis] + taps[axis] - 1 for axis in (0, 1)]
        if channels > _CHANNELS or min(kernel) < _LEAST_KERNEL or height % 2 or width % 2 or min(ends) < 0:
            continue
        stem, rows, columns = node.name or "", height // 2, width // 2
        extra = context.integers("channels", [0, 0, 0, 0, 0, _CHANNELS - channels, 0, 0])
        padded = context.add(node, "Pad", [image, extra], f"{stem}.padded")
        blocks = context.reshape(node, padded, (-1, _CHANNELS, rows, 2, columns, 2), f"{stem}.blocks")
        ordered = context.add(node, "Transpose", [blocks], f"{stem}.ordered", {"perm": [0, 3, 5, 1, 2, 4]})
        node.replace_input_with(0, context.reshape(node, ordered, (-1, 4 * _CHANNELS, rows, columns), f"{stem}.folded"))
        node.replace_input_with(1, context.editor.constant(f"{stem}.kernel", _folded_kernel(tensor, before, taps)))
        for name, values in {"strides": [1, 1], "pads": starts + ends, "kernel_shape": taps}.items():
            attributes[name] = ir.AttrInt64s(name, values)
        context.applied += 1


def _folded_kernel(tensor: ir.TensorProtocol, before: list[int], taps: list[int]) -> ir.TensorProtocol:
    features, channels, *kernel = tensor.shape.numpy()
    margins = [(pad % 2, 2 * count - size - pad % 2) for pad, count, size in zip(before, taps, kernel, strict=True)]

    def make() -> Array:
        padded = np.pad(tensor.numpy(), [(0, 0), (0, _CHANNELS - channels), *margins])
        blocks = padded.reshape(features, _CHANNELS, taps[0], 2, taps[1], 2)
        return blocks.transpose(0, 3, 5, 1, 2, 4).reshape(features, -1, *taps)

    return lazy_tensor(make, tensor.dtype, (features, 4 * _CHANNELS, *taps))
