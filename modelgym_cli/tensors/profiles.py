"""TensorRT's optimization profiles, and the shapes that they admit."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from modelgym_cli.compat.aliases import forwarding
from modelgym_cli.errors import InputError
from modelgym_cli.settings.shapes import AxisRange, Shape, ShapeProfile, shape_text
from modelgym_cli.tensors.signature import TensorSpec

# The range of every input, by name.
Profile = Mapping[str, ShapeProfile]
# The range of every dynamic axis, by name.
Ranges = dict[str, AxisRange]


def axis_ranges(inputs: Iterable[TensorSpec], profile: Profile) -> Ranges:
    """Return the range that the profile gives each dynamic axis."""
    ranges = {}
    for spec in inputs:
        bounds = profile[spec.name]
        for index, axis in spec.dynamic_axes().items():
            ranges[axis] = AxisRange(bounds.min[index], bounds.opt[index], bounds.max[index])
    return ranges


def best_profile(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> int:
    """Return the index of the narrowest profile that admits these shapes."""
    fitting = [index for index, profile in enumerate(profiles) if not _inputs_outside(profile, shapes)]
    if fitting:
        return min(fitting, key=lambda index: _width(profiles[index]))
    name = _inputs_outside(profiles[0], shapes)[0]
    spans = [f"{shape_text(profile[name].min)} to {shape_text(profile[name].max)}" for profile in profiles]
    allowed = " or ".join(dict.fromkeys(spans))
    raise InputError(
        f"The input '{name}' is {shape_text(shapes[name])}, outside the allowed range {allowed}.",
        "Split or pad the data to fit, or build with a wider range (--max-batch, --seq-len, --dim).",
    )


def is_exact(profile: Profile) -> bool:
    """Return whether the profile takes one shape only."""
    return _width(profile) == 0


def _inputs_outside(profile: Profile, shapes: Mapping[str, Shape]) -> list[str]:
    return [name for name, shape in shapes.items() if not profile[name].admits(shape)]


def _width(profile: Profile) -> int:
    return sum(sum(bounds.max) - sum(bounds.min) for bounds in profile.values())


def profile_to_json(profile: Profile) -> dict[str, Any]:
    """Return the profile as manifests and `--json` give it."""
    return {
        name: {"min": list(bounds.min), "opt": list(bounds.opt), "max": list(bounds.max)}
        for name, bounds in profile.items()
    }


# mypy would take every misspelt name for one of these.
if not TYPE_CHECKING:
    __getattr__ = forwarding("tensors.resolving", "known_ranges", "resolve_profiles", "resolve_within")
