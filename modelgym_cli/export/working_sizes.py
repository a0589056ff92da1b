"""Finds out, by running the model, which sizes of each dynamic axis really work."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from modelgym_cli.errors import InputError
from modelgym_cli.export.comparison import Comparison, Sizes
from modelgym_cli.export.job import IMAGE_STEP
from modelgym_cli.settings.dynamic_axes import DynamicAxis
from modelgym_cli.tensors.signature import AxisLimit

_log = logging.getLogger(__name__)

_STRIDES = (1, 2, 4, 8, 16, 32, 64, 128)

# Says whether the model works with one axis at this size.
Probe = Callable[[int], bool]


def working_limits(comparison: Comparison, limits: Mapping[str, AxisLimit], example: Sizes) -> dict[str, AxisLimit]:
    """Return the limits with the multiple and the minimum that each axis needs. Stated ones are checked instead."""
    job = comparison.job
    found = dict(limits)
    for axis, size in example.items():
        if axis not in limits or axis == "batch" or "+" in axis:
            continue
        stated = job.stated_axes.get(axis)
        is_image = axis in image_axes(comparison)
        # A model may pad an odd image behind a branch that a trace cannot follow, so there the graph must agree too.
        works = _probe(comparison.agrees if is_image else comparison.works_in_torch, example, axis)
        limit = limits[axis]
        # A Hugging Face model's text or audio may have any length.
        if is_image or stated or not job.task:
            limit = replace(limit, multiple=_multiple(works, limit, size))
        if is_image and axis in job.limits:
            limit = _with_untraced_sizes(works, limit, job.limits[axis].min)
        runs = _probe(comparison.works_in_torch, example, axis)
        limit = _rounded(replace(limit, min=_minimum(runs, limit, size, IMAGE_STEP if is_image else 1)))
        if stated:
            _check_stated(stated, limit)
        if is_image and not (stated and stated.min) and limit.min >= size > max(IMAGE_STEP, limit.multiple):
            _log.warning(
                "The axis '%s' starts at the example's size, %d: the model fails or takes another branch below it. "
                "For smaller images, export with a smaller example.",
                axis,
                size,
            )
        found[axis] = limit
    return found


def image_axes(comparison: Comparison) -> set[str]:
    """Return the names of the axes that measure an image: any but the batch, in an input that has four or more."""
    axes = set()
    for spec in comparison.signature.inputs:
        if len(spec.axes) > 3:
            axes |= {axis for index, axis in spec.dynamic_axes().items() if index > 0 and "sequence" not in axis}
    return axes


def _probe(check: Callable[[Sizes], bool], example: Sizes, axis: str) -> Probe:
    return cache(lambda size: check({**example, axis: size}))


def _multiple(works: Probe, limit: AxisLimit, example: int) -> int:
    """Return the smallest stride or patch size at whose multiples the model works.

    Sizes above the example are tried first, since a small one may fail only because it is too small.
    """
    divisors = [number for number in range(1, example + 1) if example % number == 0]
    candidates = [step for step in sorted({limit.multiple, *_STRIDES, *divisors}) if step % limit.multiple == 0]
    for neighbours in (_sizes_above, _sizes_below):
        for step in candidates:
            sizes = neighbours(example, step)
            if step <= example and all(map(limit.admits, sizes)) and all(map(works, sizes)):
                return step
    return limit.multiple


def _sizes_above(example: int, step: int) -> list[int]:
    """Return the next multiples of `step`, and the first past a whole stride.

    Strided layers round up, so a network that needs multiples of 32 also takes 250 to 255, but not 257.
    """
    first = example - example % step + step
    stride_end = example + -example % IMAGE_STEP if example > IMAGE_STEP else example
    return sorted({first, first + step, stride_end - stride_end % step + step})


def _sizes_below(example: int, step: int) -> list[int]:
    first = example + -example % step - step
    stride_start = first - first % IMAGE_STEP
    return [first, first - step, stride_start - stride_start % step + step]


def _with_untraced_sizes(agrees: Probe, limit: AxisLimit, smallest: int) -> AxisLimit:
    """Lower a minimum that only reflects torch.export's assumption that no feature map is 1 pixel wide."""
    lowered = replace(limit, min=smallest)
    ends = (lowered.at_least(smallest), lowered.at_most(limit.min - 1))
    return lowered if ends[0] < limit.min and all(map(agrees, ends)) else limit


def _minimum(runs: Probe, limit: AxisLimit, example: int, least_step: int) -> int:
    """Raise the minimum until PyTorch runs, since a convolution or a pooling step needs several positions."""
    size = limit.at_least(limit.min)
    while size < example and not runs(size):
        size += max(least_step, size // 8)
        size += -size % limit.multiple
    return min(size, limit.at_least(example))


def _rounded(limit: AxisLimit) -> AxisLimit:
    """Move each of the limit's sizes to one that it admits."""
    return replace(
        limit,
        min=limit.at_least(limit.min),
        max=limit.max and limit.at_most(limit.max),
        default=limit.default and limit.nearest(limit.default),
        default_max=limit.default_max and limit.at_most(limit.default_max),
    )


def _check_stated(stated: DynamicAxis, found: AxisLimit) -> None:
    pairs = ((stated.min, found.min), (stated.max, found.max), (stated.multiple, found.multiple))
    if any(asked is not None and asked != real for asked, real in pairs):
        limits = f"{found.min}:{found.max or ''}:{found.multiple}"
        raise InputError(
            f"The model does not work at every size stated for '{stated.name}'. It takes {found}.",
            f"Use --dynamic-axis {stated.tensor}:{stated.position}={stated.name}:{limits}",
        )
