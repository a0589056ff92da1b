"""The inputs that a check runs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modelgym_cli.data.synthetic import generate
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.batching import batch_size, shapes_at
from modelgym_cli.tensors.feeds import Feed, profile_shapes
from modelgym_cli.tensors.profiles import Profile, axis_ranges, axis_roles, best_profile
from modelgym_cli.tensors.signature import Signature


@dataclass(frozen=True)
class Case:
    name: str
    feed: Feed
    batch: int | None
    """The number of samples, where the inputs have a batch axis."""
    optional: bool = False
    """A size that mgym chose between the profile's own. A model may not take it."""


@dataclass(frozen=True)
class PlannedCase:
    name: str
    shapes: Mapping[str, Shape]
    optional: bool = False


def plan_cases(signature: Signature, profiles: Sequence[Profile], samples: int | None) -> list[PlannedCase]:
    """Each profile's min, opt and max, then batch 2 and odd sizes, then more at opt up to `samples`."""
    planned: list[PlannedCase] = []
    for index, profile in enumerate(profiles):
        prefix = f"profile {index} " if len(profiles) > 1 else ""
        candidates = [
            PlannedCase(prefix + bound, {name: getattr(bounds, bound) for name, bounds in profile.items()})
            for bound in ("opt", "min", "max")
        ]
        for name, sizes in _sizes_between(signature, profile).items():
            candidates.append(PlannedCase(prefix + name, shapes_at(signature, profile, sizes), optional=True))
        for case in candidates:
            if all(case.shapes != earlier.shapes for earlier in planned):
                planned.append(case)
    usual = planned[0].shapes
    rows = sum(batch_size(signature, case.shapes) or 1 for case in planned)
    # A fixed shape gives one case, which is too few samples to know an output's usual size.
    wanted = 8 if samples is None else samples
    more = -(-(wanted - rows) // (batch_size(signature, usual) or 1))
    return planned + [PlannedCase(f"opt #{number + 2}", usual) for number in range(more)]


def _sizes_between(signature: Signature, profile: Profile) -> dict[str, dict[str, int]]:
    ranges, roles = axis_ranges(signature.inputs, profile), axis_roles(signature.inputs)

    def sizes(batch: int, odd: bool) -> dict[str, int]:
        wanted = {
            axis: batch if roles[axis] == "batch" else (given.opt * 3 // 5) | 1 if odd else given.opt
            for axis, given in ranges.items()
        }
        return {axis: min(max(size, ranges[axis].min), ranges[axis].max) for axis, size in wanted.items()}

    return {"batch 1": sizes(1, odd=False), "batch 2": sizes(2, odd=False), "odd sizes": sizes(3, odd=True)}


def generated_cases(signature: Signature, planned: Sequence[PlannedCase], seed: int) -> Iterator[Case]:
    for index, case in enumerate(planned):
        feed = generate(signature, case.shapes, np.random.default_rng([seed, index]))
        yield _case(signature, case.name, feed, case.optional)


def data_cases(signature: Signature, feeds: Iterator[Feed], profiles: Sequence[Profile]) -> Iterator[Case]:
    for number, feed in enumerate(feeds, start=1):
        best_profile(profiles, profile_shapes(feed, signature.inputs))
        yield _case(signature, f"data batch {number}", feed, optional=False)


def _case(signature: Signature, name: str, feed: Feed, optional: bool) -> Case:
    sizes = {
        axis: feed[spec.name].shape[index] for spec in signature.inputs for index, axis in spec.dynamic_axes().items()
    }
    detail = ", ".join(f"{axis}={size}" for axis, size in itertools.islice(sizes.items(), 4))
    batch = batch_size(signature, {name: array.shape for name, array in feed.items()})
    return Case(f"{name} ({detail})" if detail else name, feed, batch, optional)
