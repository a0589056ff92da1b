"""Turns a convolution whose windows tile the image, as in a vision transformer, into one Gemm.

Before:  y = Conv(image, kernel[768, 3, 16, 16], bias), with strides of 16
After:   patches = the image as [batch * rows * columns, 3 * 16 * 16]
         y = Gemm(patches, kernel[768, 3 * 16 * 16], bias) as [batch, 768, rows, columns]
"""

from modelgym_cli.graph.editing import inputs_of, lazy_tensor
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext
from modelgym_cli.graph.speed.convolutions import DYNAMIC_IMAGE, ImageConv, as_image_conv, image_size


def embed_patches_with_gemm(context: RewriteContext) -> None:
    """Rewrite each patch embedding on an image of a fixed size."""
    for node in context.nodes("Conv"):
        conv = as_image_conv(node)
        if conv is None or not _is_patch_embedding(conv):
            continue
        size = image_size(context, conv.image)
        patch_height, patch_width = conv.window
        if size is None:
            context.decline(DYNAMIC_IMAGE)
        elif size[0] % patch_height or size[1] % patch_width:
            context.decline("the image size is not a multiple of the patch size")
        elif not context.may_change(node):
            context.decline(PROTECTED)
        else:
            _replace_with_gemm(context, conv, rows=size[0] // patch_height, columns=size[1] // patch_width)
            context.applied += 1


def _is_patch_embedding(conv: ImageConv) -> bool:
    is_unpadded = conv.auto_pad in ("NOTSET", "VALID") and not any(conv.node.attributes.get_ints("pads", ()))
    return is_unpadded and conv.strides == conv.window and conv.window != (1, 1)


def _replace_with_gemm(context: RewriteContext, conv: ImageConv, rows: int, columns: int) -> None:
    node, name, kernel = conv.node, conv.node.name or "", conv.kernel
    patch_height, patch_width = conv.window
    patch_size = conv.in_channels * patch_height * patch_width

    tiles = (-1, conv.in_channels, rows, patch_height, columns, patch_width)
    cut = context.reshape(node, conv.image, tiles, f"{name}.cut")
    ordered = context.add(node, "Transpose", [cut], f"{name}.ordered", {"perm": [0, 2, 4, 1, 3, 5]})
    patches = context.reshape(node, ordered, (-1, patch_size), f"{name}.patches")

    shape = (conv.out_channels, patch_size)
    matrix = lazy_tensor(lambda: kernel.numpy().reshape(shape), kernel.dtype, shape)
    weight = context.editor.constant(f"{name}.matrix", matrix)
    optional_bias = inputs_of(node)[2:]
    embedded = context.add(node, "Gemm", [patches, weight, *optional_bias], f"{name}.embedded", {"transB": 1})
    tokens = context.reshape(node, embedded, (-1, rows * columns, conv.out_channels), f"{name}.tokens")

    # These two cancel against the reshape and transpose that make tokens of the Conv's result.
    planes = context.add(node, "Transpose", [tokens], f"{name}.planes", {"perm": [0, 2, 1]})
    convolved = context.reshape(node, planes, (-1, conv.out_channels, rows, columns), f"{name}.convolved")
    context.supersede(node.outputs[0], convolved)
    context.take_node_name(node, embedded)
