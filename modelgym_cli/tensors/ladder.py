"""Chooses the exact shapes that `--pin auto` gives a profile each."""

from collections.abc import Mapping

from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.axes import AxisRole, axes_with_role, axis_roles
from modelgym_cli.tensors.signature import Signature

# The name of a plan that was built with `--pin auto`. It is in the plan, so it holds where there is no manifest.
LADDER_PLAN_NAME = "mgym.ladder"
# Each profile adds to the build's time and to the engine's size.
MOST_RUNGS = 8
# Where lengths vary too, this many rungs are kept for shorter texts.
_SHORT_RUNGS = 3
# Their lengths are whole tiles of the attention kernels.
_TILE = 16

_FIXED = AxisRange(1, 1, 1)


def ladder(signature: Signature, ranges: Mapping[str, AxisRange]) -> list[dict[str, int]]:
    """Return a few pins inside these ranges, over the batch and the axis along which texts are padded.

    There are none for a decoder with a cache, whose shape changes at every step, nor for a model with an input that
    is itself a shape, whose values may have to follow the batch.
    """
    roles = axis_roles(signature.inputs)
    if AxisRole.PAST in roles.values() or any(spec.holds_shape for spec in signature.inputs):
        return []
    batch_axes = _varying_together(axes_with_role(roles, AxisRole.BATCH), ranges)
    length_axes = []
    if signature.padding_mask and (padded := signature.padding_mask.dynamic_axes().get(1)):
        length_axes = _varying_together([padded, *axes_with_role(roles, AxisRole.SEQUENCE)], ranges)
    if not batch_axes and not length_axes:
        return []
    batch = ranges[batch_axes[0]] if batch_axes else _FIXED
    length = ranges[length_axes[0]] if length_axes else _FIXED
    pins = []
    for rows, tokens in _rungs(batch, length):
        sizes = dict.fromkeys(batch_axes, rows) | dict.fromkeys(length_axes, tokens)
        pin = {axis: signature.limit_of(axis).at_least(size) for axis, size in sizes.items()}
        if pin not in pins:
            pins.append(pin)
    return pins


def _varying_together(axes: list[str], ranges: Mapping[str, AxisRange]) -> list[str]:
    """Return the axes that have the first one's range, unless that is one size. A file may name one axis many ways."""
    if not axes or ranges[axes[0]].min == ranges[axes[0]].max:
        return []
    return [axis for axis in axes if ranges[axis] == ranges[axes[0]]]


def _rungs(batch: AxisRange, length: AxisRange) -> list[tuple[int, int]]:
    """Return the rows and tokens of each rung. Large shapes are preferred, since small ones are cheap to pad."""
    fewest = max(batch.min, 1)
    usual = max(batch.opt, 1)
    required = [(fewest, length.opt), (usual, length.opt), (batch.max, length.max)]

    powers_of_two = [1 << power for power in reversed(range(batch.max.bit_length()))]
    full = [(rows, length.opt) for rows in (batch.max, *powers_of_two) if rows >= fewest]

    halves = [length.opt // parts // _TILE * _TILE for parts in (2, 4)]
    short = [(rows, tokens) for tokens in halves if tokens >= max(length.min, 1) for rows in (batch.max, usual)]
    short = list(dict.fromkeys(short))[:_SHORT_RUNGS]

    return sorted(list(dict.fromkeys([*required, *short, *full]))[:MOST_RUNGS])
