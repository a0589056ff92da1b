"""Holds inputs to the axes whose sizes must be a multiple of something, which a profile cannot express."""

from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote, unquote

from modelgym_cli.errors import InputError
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile, axis_ranges
from modelgym_cli.tensors.signature import AxisLimit, TensorSpec

# A plan's name has a word such as `mgym.multiple:images:2:32` for each such axis, so it needs no manifest.
_PLAN_WORD = "mgym.multiple"


def check_multiples(feed: Feed, inputs: Iterable[TensorSpec], limits: Mapping[str, AxisLimit]) -> None:
    """Refuse a feed whose size on such an axis is not one that the model takes."""
    for spec in inputs:
        for index, axis in spec.dynamic_axes().items():
            limit = limits.get(axis)
            size = feed[spec.name].shape[index]
            if limit and limit.multiple > 1 and not limit.admits(size):
                raise InputError(
                    f"Axis {index} of the input '{spec.name}' is {size}, but the model takes {limit}.",
                    f"Resize or pad it to {limit.nearest_text(size)}.",
                )


def plan_words(inputs: Iterable[TensorSpec], limits: Mapping[str, AxisLimit]) -> list[str]:
    """Return the words that record these inputs' multiples in a plan's name."""
    words = []
    for spec in inputs:
        for index, axis in spec.dynamic_axes().items():
            if axis in limits and limits[axis].multiple > 1:
                words.append(f"{_PLAN_WORD}:{quote(spec.name)}:{index}:{limits[axis].multiple}")
    return words


def limits_in_plan(plan_name: str, inputs: Sequence[TensorSpec], profiles: Sequence[Profile]) -> dict[str, AxisLimit]:
    """Return the limits of the axes that `plan_words` recorded, with the ranges that the engine was built for."""
    limits = {}
    specs = {spec.name: spec for spec in inputs}
    for word in plan_name.split():
        if not word.startswith(f"{_PLAN_WORD}:"):
            continue
        _, name, index, multiple = word.split(":")
        # TensorRT makes an axis fixed if the profiles give it one size.
        if axis := specs[unquote(name)].dynamic_axes().get(int(index)):
            ranges = [axis_ranges(inputs, profile)[axis] for profile in profiles]
            smallest, largest = min(sizes.min for sizes in ranges), max(sizes.max for sizes in ranges)
            limits[axis] = AxisLimit(min=smallest, max=largest, multiple=int(multiple))
    return limits
