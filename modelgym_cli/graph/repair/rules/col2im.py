"""Writes Col2Im, which is PyTorch's `fold`, as sums over the blocks that cover each pixel.

before:  y = Col2Im(columns, image_shape, block_shape)
after:   y = ReduceSum(Gather(columns, table)), once for each of the image's axes

A table has a row for each pixel of its axis. Where fewer blocks cover a pixel, the row points at an added zero.
"""

import math
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of
from modelgym_cli.graph.repair.known import entry_of, folded, known_to, reduce, size_of, vector_of
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

# Each takes two of the eight axes that a TensorRT tensor may have.
_MOST_AXES = 3


@dataclass(frozen=True, kw_only=True)
class _Axis:
    """How blocks lie along one axis of the image."""

    pixels: ir.Value
    block: int
    stride: int
    dilation: int
    pads: tuple[int, int]

    @property
    def extent(self) -> int:
        return self.dilation * (self.block - 1) + 1


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    columns = inputs_of(node)[0]
    axes = _read_axes(node, writer)
    rank, blocks = len(axes), [axis.block for axis in axes]
    counts = [_count_blocks(writer, axis) for axis in axes]
    batch = size_of(writer, columns, 0)
    channels = writer.add("Div", size_of(writer, columns, 1), math.prod(blocks))

    # Each axis of the image gets one axis that runs over its blocks, and over the places in each.
    image = writer.add("Reshape", columns, vector_of(writer, batch, channels, *blocks, *counts))
    pairs = [each for index in range(2, 2 + rank) for each in (index + rank, index)]
    image = writer.add("Transpose", image, perm=[0, 1, *pairs])
    lengths = [writer.add("Mul", count, block) for count, block in zip(counts, blocks, strict=True)]
    image = writer.add("Reshape", image, vector_of(writer, batch, channels, *lengths))
    image = writer.add("Pad", image, [0, 0, *[1] * rank, *[0] * (2 + rank)])
    for index, (axis, count) in enumerate(zip(axes, counts, strict=True), start=2):
        covering = writer.add("Gather", image, _table(writer, axis, count), axis=index)
        image = reduce(writer, "ReduceSum", covering, index + 1)
    return [image]


def _read_axes(node: ir.Node, writer: Writer) -> list[_Axis]:
    _, image_shape, block_shape = inputs_of(node)
    blocks = known_to(writer).integers(block_shape)
    if blocks is None:
        raise Declined("its block shape is not constant")
    rank = len(blocks)
    if rank > _MOST_AXES:
        raise Declined(f"its image has {rank} axes")
    strides, dilations = (node.attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attributes.get_ints("pads", [0] * 2 * rank)
    return [
        _Axis(
            pixels=entry_of(writer, image_shape, index),
            block=block,
            stride=strides[index],
            dilation=dilations[index],
            pads=(pads[index], pads[index + rank]),
        )
        for index, block in enumerate(blocks)
    ]


def _count_blocks(writer: Writer, axis: _Axis) -> ir.Value:
    room = writer.add("Add", axis.pixels, sum(axis.pads) - axis.extent + axis.stride)
    return folded(writer, writer.add("Div", room, axis.stride))


def _table(writer: Writer, axis: _Axis, count: ir.Value) -> ir.Value:
    """Return, for each pixel, where its share of each block lies. The zero is at 0, so the rest count from 1."""
    add = writer.add
    pixel = add("Unsqueeze", add("Add", add("Range", 0, axis.pixels, 1), axis.pads[0]), [1])
    # The last block to start at or before the pixel, and those before it that could reach so far.
    block = add("Sub", add("Div", pixel, axis.stride), range(math.ceil(axis.extent / axis.stride)))
    offset = add("Sub", pixel, add("Mul", block, axis.stride))
    place = add("Div", offset, axis.dilation)
    exists = add("And", add("Greater", block, -1), add("Less", block, count))
    covers = add("And", add("Less", place, axis.block), add("Equal", add("Mul", place, axis.dilation), offset))
    position = add("Add", add("Mul", block, axis.block), add("Add", place, 1))
    return folded(writer, add("Where", add("And", exists, covers), position, 0))


RULE = Rule(name="col2im", operators=frozenset({"Col2Im"}), rewrite=_rewrite, needs_shapes=True)
