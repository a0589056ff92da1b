"""How many rows go into one run."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import axis_roles
from modelgym_cli.tensors.signature import TensorSpec

T = TypeVar("T")

# On the CPU, larger batches cost memory and gain no speed.
CPU_BATCH = AxisRange(1, 4, 4)


def batch_range(inputs: Sequence[TensorSpec], dynamic: AxisRange) -> AxisRange | None:
    """The rows that a run may have. None where the inputs do not all lead with one batch axis."""
    leading = {spec.axes[0] if spec.axes and not spec.holds_shape else "" for spec in inputs}
    if len(leading) == 1 and isinstance(size := next(iter(leading)), int):
        return AxisRange(size, size, size)
    roles = axis_roles(inputs)
    is_batched = all(spec.axes and roles.get(spec.axis_name(0)) == "batch" for spec in inputs)
    return dynamic if is_batched and not any(isinstance(axis, int) for axis in leading) else None


def filled(feed: Feed, batch: AxisRange) -> Feed:
    """A last batch that is too short, made up by repeating its rows."""
    return {
        name: array[np.arange(batch.min) % len(array)] if 0 < len(array) < batch.min else array
        for name, array in feed.items()
    }


def first_rows(feed: Feed, count: int) -> Feed:
    return {name: array[:count] for name, array in feed.items()}


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while group := list(itertools.islice(remaining, size)):
        yield group
