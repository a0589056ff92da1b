"""A plain 2-D convolution on an image, which is where the passes for stems and for patches both start."""

from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.graph.analysis.symbolic_sizes import fixed_sizes
from modelgym_cli.graph.editing import inputs_of
from modelgym_cli.graph.speed.context import RewriteContext

# Convolution kernels pad the channels to 8, which wastes most of the MACs on an image's 3.
MAX_IMAGE_CHANNELS = 4
DYNAMIC_IMAGE = "the image size is dynamic"


@dataclass(frozen=True, kw_only=True)
class ImageConv:
    """A Conv with a constant kernel, few input channels, one group and no dilation."""

    node: ir.Node
    image: ir.Value
    kernel: ir.TensorProtocol
    in_channels: int
    out_channels: int
    window: tuple[int, int]
    """The kernel's height and width."""
    strides: tuple[int, ...]
    auto_pad: str


def as_image_conv(node: ir.Node) -> ImageConv | None:
    """Read a Conv node as a convolution on an image, if it is one."""
    image, weight = inputs_of(node)[:2]
    kernel, attributes = weight.const_value, node.attributes
    if kernel is None or len(kernel.shape) != 4:
        return None
    out_channels, in_channels, height, width = kernel.shape.numpy()
    is_dense = attributes.get_int("group", 1) == 1 and set(attributes.get_ints("dilations", (1,))) == {1}
    if not is_dense or in_channels > MAX_IMAGE_CHANNELS:
        return None
    return ImageConv(
        node=node,
        image=image,
        kernel=kernel,
        in_channels=in_channels,
        out_channels=out_channels,
        window=(height, width),
        strides=tuple(attributes.get_ints("strides", ())),
        auto_pad=attributes.get_string("auto_pad", "NOTSET"),
    )


def image_size(context: RewriteContext, image: ir.Value) -> tuple[int, int] | None:
    """Return the height and width of an NCHW tensor, if only its batch size can vary."""
    sizes = fixed_sizes((context.dims(image) or ())[1:])
    if sizes is None or len(sizes) != 3:
        return None
    _, height, width = sizes
    return height, width
