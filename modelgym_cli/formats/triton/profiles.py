"""Works out what an engine's optimization profiles mean to Triton's batcher and to its TensorRT backend."""

from collections.abc import Sequence

import numpy as np

from modelgym_cli.formats.triton.config import Batching, Warmup
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import TensorSpec


def general_batching(tensors: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Batching:
    """Return the batching for profile 0's range, which prefers the batch sizes that have a pinned profile."""
    max_size = _max_batch_size(tensors, profiles[0])
    if not max_size:
        return Batching()
    pinned: set[int] = set()
    for profile in profiles[1:]:
        pinned.update(bounds.max[0] for bounds in profile.values() if bounds.min == bounds.max)
    return Batching(max_size=max_size, preferred=sorted(size for size in pinned if 1 < size <= max_size))


def batching_for(tensors: Sequence[TensorSpec], profiles: Sequence[Profile]) -> Batching:
    """Return the batching that reaches every profile.

    With a pin outside profile 0, two good requests could be joined into a shape that no profile takes, and both would
    fail. Each request then runs by itself.
    """
    general = general_batching(tensors, profiles)
    is_inside = all(
        profiles[0][name].admits(bounds.min) and profiles[0][name].admits(bounds.max)
        for pin in profiles
        for name, bounds in pin.items()
    )
    if is_inside or not general.max_size:
        return general
    largest = max(bounds.max[0] for profile in profiles for bounds in profile.values())
    return Batching(max_size=largest, joins_requests=False)


def usual_shapes(profiles: Sequence[Profile], batching: Batching) -> list[dict[str, Shape]]:
    """Return the inputs' shapes at each profile's optimum, and for a request of one row."""
    candidates = [{name: bounds.opt for name, bounds in profile.items()} for profile in profiles]
    if batching.max_size:
        candidates.insert(0, {name: (1, *shape[1:]) for name, shape in candidates[0].items()})
    return [shapes for index, shapes in enumerate(candidates) if shapes not in candidates[:index]]


def warmup_at(bounds: dict[str, Shape], inputs: Sequence[TensorSpec]) -> Warmup:
    """Return a request of zeros with these shapes. For an input that is itself a shape, they are its values."""
    shapes, contents = dict(bounds), {}
    for spec in inputs:
        if spec.holds_shape:
            shapes[spec.name] = (len(bounds[spec.name]),)
            contents[spec.name] = np.array(bounds[spec.name], spec.dtype).tobytes()
    return Warmup(shapes=shapes, contents=contents)


def shadowed_pins(profiles: Sequence[Profile], batching: Batching) -> list[Profile]:
    """Return the pins for whose own shape the backend picks another profile: the first that is nearest and takes it."""
    shadowed = []
    for index, pin in enumerate(profiles[1:], 1):
        takers = [number for number, profile in enumerate(profiles) if _takes(profile, pin)]
        distances = {number: _distance(profiles[number], pin, batching) for number in takers}
        if min(distances, key=distances.__getitem__) != index:
            shadowed.append(pin)
    return shadowed


def _distance(profile: Profile, pin: Profile, batching: Batching) -> int:
    """Measure as the backend's `EvaluateTensorRTContext` does, which holds each later axis against the one before."""
    total = 0
    for name, bounds in pin.items():
        rows = bounds.opt[0] if batching.max_size else 1
        total += sum(abs(usual - size) for usual, size in zip(profile[name].opt, (rows, *bounds.opt), strict=False))
    return total


def _takes(profile: Profile, pin: Profile) -> bool:
    return all(profile[name].admits(bounds.opt) for name, bounds in pin.items())


def _max_batch_size(tensors: Sequence[TensorSpec], profile: Profile) -> int:
    """Return 0 unless Triton may join requests along one named axis that leads every tensor and can be 1."""
    if any(spec.holds_shape or not spec.axes for spec in tensors):
        return 0
    leading_axes = {spec.axes[0] for spec in tensors}
    if len(leading_axes) != 1 or not isinstance(leading_axes.pop(), str):
        return 0
    ranges = {(bounds.min[0], bounds.max[0]) for bounds in profile.values()}
    if len(ranges) != 1:
        return 0
    low, high = ranges.pop()
    return high if low <= 1 else 0
