"""Chooses the exact shapes that deserve a profile of their own, from the shapes in the data."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence

from modelgym_cli.tensors.axes import AxisRole, axis_roles
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.padding import LENGTH_STEP
from modelgym_cli.tensors.profiles import Profile, axis_ranges
from modelgym_cli.tensors.signature import Signature

_MOST_PINS = 4


def choose_pins(signature: Signature, profile: Profile, feeds: Sequence[Feed]) -> list[dict[str, int]]:
    """Return the commonest shapes in the feeds, at the opt batch. The lengths of texts are rounded up to a few."""
    ranges = axis_ranges(signature.inputs, profile)
    # An axis that is the sum of two others follows from them.
    free_axes = [axis for axis, sizes in ranges.items() if sizes.min < sizes.max and "+" not in axis]
    if not free_axes:
        return []
    roles = axis_roles(signature.inputs)
    opt_batch = {axis: ranges[axis].opt for axis in free_axes if roles[axis] == AxisRole.BATCH}
    shapes = [_axis_sizes(signature, feed, free_axes) | opt_batch for feed in feeds]
    sequence_axis = _padded_axis(signature)
    if sequence_axis in free_axes:
        lengths = _typical_lengths([shape[sequence_axis] for shape in shapes], ranges[sequence_axis].max)
        shapes = [shapes[0] | {sequence_axis: length} for length in lengths]
    return _commonest(shapes)


def _padded_axis(signature: Signature) -> str:
    """Return the name of the axis along which texts are padded, or '' if there is none."""
    mask = signature.padding_mask
    return mask.dynamic_axes().get(1, "") if mask else ""


def _commonest(shapes: Sequence[dict[str, int]]) -> list[dict[str, int]]:
    counts = Counter(tuple(shape.items()) for shape in shapes)
    return [dict(shape) for shape, _ in counts.most_common(_MOST_PINS)]


def _axis_sizes(signature: Signature, feed: Feed, axes: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for spec in signature.inputs:
        for index, axis in spec.dynamic_axes().items():
            sizes[axis] = feed[spec.name].shape[index]
    return {axis: sizes[axis] for axis in axes}


def _typical_lengths(lengths: list[int], longest: int) -> list[int]:
    """Return the quartiles and the maximum, rounded up as `Engine.run_ragged` rounds lengths."""
    # Each length counts twice, since `quantiles` needs two values and there may be only one batch.
    quartiles = statistics.quantiles(lengths * 2, n=_MOST_PINS, method="inclusive")
    return [min(math.ceil(length / LENGTH_STEP) * LENGTH_STEP, longest) for length in (*quartiles, max(lengths))]
