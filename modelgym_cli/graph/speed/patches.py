"""Turns a convolution whose windows tile the image, as in a vision transformer, into one matrix product."""

import onnx_ir as ir

from modelgym_cli.graph.editing import input_at, inputs_of, lazy_tensor
from modelgym_cli.graph.speed.context import RewriteContext

# Convolution kernels pad the channels to 8, which wastes most of the work on 3.
_MOST_CHANNELS = 4


def multiply_patches(context: RewriteContext) -> None:
    for node in context.nodes("Conv"):
        image, weight = inputs_of(node)[:2]
        dims, kernel, attributes = context.dims(image) or (), context.dims(weight) or (), node.attributes
        sizes = [size for size in (*dims[1:], *kernel) if isinstance(size, int)]
        if len(sizes) != 7 or weight.const_value is None or not context.may_change(node):
            continue
        channels, height, width, features, _, tall, wide = sizes
        is_plain = (
            attributes.get_int("group", 1) == 1
            and not any(attributes.get_ints("pads", ()))
            and set(attributes.get_ints("dilations", (1,))) == {1}
            and attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        )
        tiles = tuple(attributes.get_ints("strides", ())) == (tall, wide) and not (height % tall or width % wide)
        if not is_plain or not tiles or channels > _MOST_CHANNELS or tall * wide == 1:
            continue
        rows, columns, depth, stem = height // tall, width // wide, channels * tall * wide, node.name or ""
        cut = context.reshape(node, image, (-1, channels, rows, tall, columns, wide), f"{stem}.cut")
        ordered = context.add(node, "Transpose", [cut], f"{stem}.ordered", {"perm": [0, 2, 4, 1, 3, 5]})
        patches = context.reshape(node, ordered, (-1, depth), f"{stem}.patches")
        matrix = context.editor.constant(f"{stem}.matrix", _as_matrix(weight.const_value, features, depth))
        bias = [value] if (value := input_at(node, 2)) is not None else []
        embedded = context.add(node, "Gemm", [patches, matrix, *bias], f"{stem}.embedded", {"transB": 1})
        tokens = context.reshape(node, embedded, (-1, rows * columns, features), f"{stem}.tokens")
        # These two cancel against the reshape and transpose that make tokens of the result.
        planes = context.add(node, "Transpose", [tokens], f"{stem}.planes", {"perm": [0, 2, 1]})
        shaped = context.reshape(node, planes, (-1, features, rows, columns), f"{stem}.convolved")
        context.supersede(node.outputs[0], shaped)
        context.take_name(node, embedded)
        context.applied += 1


def _as_matrix(kernel: ir.TensorProtocol, features: int, depth: int) -> ir.TensorProtocol:
    return lazy_tensor(lambda: kernel.numpy().reshape(features, depth), kernel.dtype, (features, depth))
