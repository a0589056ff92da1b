"""Writes a Resize with antialiasing as a product with the filter's weights, along each axis that changes.

before:  y = Resize<antialias = 1>(x, sizes)
after:   y = Einsum<"abcd,dz->abcz">(Einsum<"abcd,cz->abzd">(x, row_weights), column_weights)

The weights are constants where the sizes are static. Otherwise the graph works them out from the sizes.
"""

from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.transforms import mark_as_transform
from modelgym_cli.graph.editing import input_at, inputs_of
from modelgym_cli.graph.repair.known import MOST_ELEMENTS, entry_of, folded, known_to, least_elements, reduce, size_of
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

_FP32 = ir.DataType.FLOAT
_ZERO, _HALF, _ONE, _TWO = np.float32(0), np.float32(0.5), np.float32(1), np.float32(2)
# How many pixels each filter reaches to either side, before it is widened.
_REACH = {"linear": 1, "cubic": 2}
_COORDINATE_MODES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")


@dataclass(frozen=True, kw_only=True)
class _Axis:
    """An axis that is resized. Each tensor is a scalar."""

    index: int
    before: ir.Value
    after: ir.Value
    scale: ir.Value


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    if not node.attributes.get_int("antialias", 0):
        return None
    image = inputs_of(node)[0]
    if (mode := node.attributes.get_string("mode", "nearest")) not in _REACH:
        raise Declined(f"its mode is {mode}")
    if _coordinate_mode(node) not in _COORDINATE_MODES:
        raise Declined(f"its coordinate mode is {_coordinate_mode(node)}")
    if image.dtype is None or not image.dtype.is_floating_point():
        raise Declined("it resizes integers, which runtimes round each in their own way")
    known = known_to(writer)
    letters = ascii_lowercase[: known.rank(image)]
    result = image if image.dtype == _FP32 else writer.add("Cast", image, to=_FP32)
    for axis in _resized_axes(node, writer):
        sizes = tuple(known.entry(size, 0) for size in (axis.before, axis.after))
        if least_elements(sizes) > MOST_ELEMENTS:
            raise Declined(f"the weights for axis {axis.index} would take {least_elements(sizes) * 4 >> 20} MB")
        equation = f"{letters},{letters[axis.index]}z->{letters.replace(letters[axis.index], 'z')}"
        result = mark_as_transform(writer.add("Einsum", result, _weights(node, writer, axis), equation=equation))
    return [result if image.dtype == _FP32 else writer.add("Cast", result, to=image.dtype)]


def _coordinate_mode(node: ir.Node) -> str:
    return node.attributes.get_string("coordinate_transformation_mode", "half_pixel")


def _resized_axes(node: ir.Node, writer: Writer) -> list[_Axis]:
    known, add, image = known_to(writer), writer.add, inputs_of(node)[0]
    rank = known.rank(image)
    indices = [index % rank for index in node.attributes.get_ints("axes", range(rank))]
    before = [size_of(writer, image, index) for index in indices]
    sizes, policy = input_at(node, 3), node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    if sizes is None:
        factors = known.array(input_at(node, 2))
        if factors is None:
            raise Declined("its scales are not constant")
        scales = [writer.constant(np.array(factor)) for factor in factors]
        after = [_scaled(writer, *pair, _ZERO) for pair in zip(before, scales, strict=True)]
        unchanged = [factor == 1 for factor in factors]
    else:
        after = [entry_of(writer, sizes, position) for position in range(len(indices))]
        scales = [add("Div", _real(writer, new), _real(writer, old)) for old, new in zip(before, after, strict=True)]
        unchanged = [known.is_size_of(sizes, position, image, index) for position, index in enumerate(indices)]
        if policy != "stretch":
            scales = [add("Min" if policy == "not_larger" else "Max", *scales)] * len(indices)
            after = [_scaled(writer, size, scales[0], _HALF) for size in before]
            unchanged = [False] * len(indices)
    return [
        _Axis(index=index, before=before[position], after=after[position], scale=scales[position])
        for position, index in enumerate(indices)
        if not unchanged[position]
    ]


def _real(writer: Writer, integers: ir.Value) -> ir.Value:
    return writer.add("Cast", integers, to=_FP32)


def _scaled(writer: Writer, size: ir.Value, scale: ir.Value, rounding: np.float32) -> ir.Value:
    exact = writer.add("Add", writer.add("Mul", _real(writer, size), scale), rounding)
    return folded(writer, writer.add("Cast", writer.add("Floor", exact), to=ir.DataType.INT64))


def _weights(node: ir.Node, writer: Writer, axis: _Axis) -> ir.Value:
    """Return the share of each old pixel in each new one, as [before, after]."""
    add = writer.add
    centres = _centres(_coordinate_mode(node), writer, axis)
    # Shrinking widens the filter, which is all that antialiasing is.
    narrowing = add("Min", axis.scale, _ONE)

    def taps(start: ir.Value | int, end: ir.Value | int) -> ir.Value:
        pixels = add("Unsqueeze", _real(writer, add("Range", start, end, 1)), [1])
        return _filter(node, writer, add("Abs", add("Mul", add("Sub", pixels, centres), narrowing)))

    weights = taps(0, axis.before)
    if not node.attributes.get_int("exclude_outside", 0):
        # What falls outside goes to the nearest edge. The margin need only be wide enough, however sizes were rounded.
        reach = _REACH[node.attributes.get_string("mode", "")]
        margin = add("Mul", add("Add", add("Div", axis.before, axis.after), 1), 2 * reach)
        pixels = add("Unsqueeze", add("Range", 0, axis.before, 1), [1])
        below, above = taps(add("Sub", 0, margin), 0), taps(axis.before, add("Add", axis.before, margin))
        is_first, is_last = add("Equal", pixels, 0), add("Equal", add("Add", pixels, 1), axis.before)
        for is_edge, outside in (is_first, below), (is_last, above):
            weights = add("Add", weights, add("Mul", _real(writer, is_edge), reduce(writer, "ReduceSum", outside, 0)))
    return folded(writer, add("Div", weights, reduce(writer, "ReduceSum", weights, 0)))


def _centres(mode: str, writer: Writer, axis: _Axis) -> ir.Value:
    """Return where each new pixel lies among the old ones."""
    add = writer.add
    before, after = _real(writer, axis.before), _real(writer, axis.after)
    pixels = _real(writer, add("Range", 0, axis.after, 1))
    if mode == "asymmetric":
        return add("Div", pixels, axis.scale)
    if mode == "align_corners":
        return add("Div", add("Mul", pixels, add("Sub", before, _ONE)), add("Max", add("Sub", after, _ONE), _ONE))
    centres = add("Sub", add("Div", add("Add", pixels, _HALF), axis.scale), _HALF)
    if mode == "pytorch_half_pixel":
        return add("Mul", centres, _real(writer, add("Greater", axis.after, 1)))
    if mode == "half_pixel_symmetric":
        return add("Add", centres, add("Mul", add("Sub", before, add("Div", after, axis.scale)), _HALF))
    return centres


def _filter(node: ir.Node, writer: Writer, distance: ir.Value) -> ir.Value:
    """Return a triangle, or Keys's cubic, at these distances from its centre."""
    add = writer.add
    if node.attributes.get_string("mode") == "linear":
        return add("Relu", add("Sub", _ONE, distance))
    a = np.float32(node.attributes.get_float("cubic_coeff_a", -0.75))
    # Both pieces have the factor d - 1: near, ((a + 2) d - 1) d - 1, and far, a (d - 2)^2, which ends at 2.
    near = add("Sub", add("Mul", add("Sub", add("Mul", distance, a + _TWO), _ONE), distance), _ONE)
    left = add("Relu", add("Sub", _TWO, distance))
    far = add("Mul", add("Mul", left, left), a)
    return add("Mul", add("Where", add("Less", distance, _ONE), near, far), add("Sub", distance, _ONE))


RULE = Rule(name="antialiased-resize", operators=frozenset({"Resize"}), rewrite=_rewrite, needs_shapes=True)
