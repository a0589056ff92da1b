"""Finds a model's batch axis, and decides how many rows go into one run."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from modelgym_cli.settings.shapes import AxisRange, Shape
from modelgym_cli.tensors.axes import AxisRole, axis_roles, with_sums
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile, axis_ranges
from modelgym_cli.tensors.signature import Signature, TensorSpec

T = TypeVar("T")

ONE_ROW = AxisRange(1, 1, 1)
# On the CPU, larger batches cost memory and gain no speed.
CPU_BATCH = AxisRange(1, 4, 4)


def batch_range(inputs: Sequence[TensorSpec], dynamic: AxisRange = ONE_ROW) -> AxisRange | None:
    """Return the rows that a run may have: the model's fixed batch, or `dynamic` if its batch axis is dynamic.

    The result is None unless every input starts with the batch axis.
    """
    if not all(spec.axes for spec in inputs):
        return None
    leading = ["" if spec.holds_shape else spec.axes[0] for spec in inputs]
    fixed = [axis for axis in leading if isinstance(axis, int)]
    if fixed:
        size = fixed[0]
        return AxisRange(size, size, size) if set(leading) == {size} else None
    roles = axis_roles(inputs)
    return dynamic if all(roles.get(spec.axis_name(0)) == AxisRole.BATCH for spec in inputs) else None


def per_sample_inputs(inputs: Sequence[TensorSpec]) -> Sequence[TensorSpec]:
    """Return the inputs without those that hold one number for the whole batch, such as a threshold.

    That is a scalar, or a single element beside inputs whose batch is dynamic.
    """
    larger = [spec for spec in inputs if spec.shape is None or any(axis != 1 for axis in spec.shape)]
    if larger and all(0 in spec.dynamic_axes() for spec in larger):
        return larger
    return [spec for spec in inputs if spec.shape != ()] or inputs


def batch_size(signature: Signature, shapes: Mapping[str, Shape]) -> int | None:
    """Return the number of samples in a run with these input shapes, or None if the model has no batch axis."""
    roles = axis_roles(signature.inputs)
    has_dynamic_batch = AxisRole.BATCH in roles.values()
    for spec in signature.inputs:
        if len(spec.axes) > 1 and isinstance(spec.axes[0], int) and not has_dynamic_batch:
            return spec.axes[0]
        if 0 in spec.dynamic_axes() and roles[spec.axis_name(0)] == AxisRole.BATCH:
            return shapes[spec.name][0]
    return None


def engine_batch(signature: Signature, profile: Profile) -> AxisRange:
    """Return the profile's range for the dynamic batch axis, or one row if there is none."""
    roles = axis_roles(signature.inputs)
    for axis, sizes in axis_ranges(signature.inputs, profile).items():
        if roles[axis] == AxisRole.BATCH:
            return sizes
    return ONE_ROW


def shapes_at(signature: Signature, profile: Profile, sizes: Mapping[str, int]) -> dict[str, Shape]:
    """Return each input's shape when the dynamic axes have these sizes."""
    sizes = with_sums(sizes)
    shapes = {}
    for spec in signature.inputs:
        shape = list(profile[spec.name].opt)
        for index, axis in spec.dynamic_axes().items():
            shape[index] = sizes[axis]
        shapes[spec.name] = tuple(shape)
    return shapes


def fill_batch(feed: Feed, batch: AxisRange) -> Feed:
    """Repeat the rows of a batch that is smaller than the model allows."""
    filled = dict(feed)
    for name, array in feed.items():
        if 0 < len(array) < batch.min:
            filled[name] = array[np.arange(batch.min) % len(array)]
    return filled


def first_rows(feed: Feed, count: int) -> Feed:
    """Return the first `count` rows of every array."""
    return {name: array[:count] for name, array in feed.items()}


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items. The last may be shorter."""
    remaining = iter(items)
    while group := list(itertools.islice(remaining, size)):
        yield group
