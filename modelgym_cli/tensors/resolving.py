"""Resolves shape settings against a model's inputs into TensorRT's optimization profiles.

Each dynamic axis gets a range first, from a flag, from the export's metadata or from the default for its role.
The inputs' shapes then follow from the ranges of their axes.
"""

import logging
import math
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from modelgym_cli.errors import InputError, choices_hint, listing
from modelgym_cli.settings.shapes import AUTO_PIN, AxisRange, ShapeProfile, ShapeSettings
from modelgym_cli.tensors.axes import (
    AxisRole,
    AxisRoles,
    axes_called,
    axes_with_role,
    axis_roles,
    is_unnamed,
    with_summed_ranges,
    with_sums,
)
from modelgym_cli.tensors.ladder import ladder
from modelgym_cli.tensors.profiles import Profile, Ranges, axis_ranges
from modelgym_cli.tensors.signature import AxisLimit, Signature, TensorSpec

_log = logging.getLogger(__name__)

DEFAULT_OPT_BATCH = 8
DEFAULT_MAX_BATCH = 32
DEFAULT_SEQ_LEN = 128


def resolve_profiles(signature: Signature, settings: ShapeSettings) -> list[Profile]:
    """Return the profiles to build an engine with.

    Profile 0 is the general one. A decoder with a cache gets one more for single tokens, and so does each pin.
    """
    _check_ranks_known(signature.inputs)
    stated = _stated_profiles(signature.inputs, settings)
    roles = axis_roles(signature.inputs)
    general = known_ranges(signature, settings)
    _check_all_resolved(signature.inputs, roles, general)

    variants = [general]
    if single_token := _single_token_ranges(general, roles):
        variants.append(single_token)
    for pin in _pins(signature, settings, general):
        pinned = _pinned_ranges(pin, general, roles, signature.axis_aliases)
        if pinned not in variants:
            variants.append(pinned)
    for ranges in variants:
        _check_limits(ranges, signature.axis_limits)
    return [_profile_of(signature.inputs, ranges, stated) for ranges in variants]


def resolve_within(signature: Signature, settings: ShapeSettings, built_for: Sequence[Profile]) -> Sequence[Profile]:
    """Return an engine's profiles, or resolve the settings inside the first of them that has room for them."""
    if not built_for:
        return resolve_profiles(signature, settings)
    if settings == ShapeSettings():
        return built_for
    refusals = []
    for profile in built_for:
        try:
            return _resolve_inside(profile, signature, settings)
        except InputError as error:
            refusals.append(error)
    raise refusals[0]


def _resolve_inside(profile: Profile, signature: Signature, settings: ShapeSettings) -> list[Profile]:
    """Resolve the settings with the profile's ranges as both the limits and the defaults."""
    limits = {
        axis: replace(signature.limit_of(axis), min=sizes.min, max=sizes.max, default=sizes.opt, default_max=None)
        for axis, sizes in axis_ranges(signature.inputs, profile).items()
    }
    stated = {bounds.input_name for bounds in settings.profiles}
    shape_inputs = [profile[spec.name] for spec in signature.inputs if spec.holds_shape and spec.name not in stated]
    return resolve_profiles(
        replace(signature, axis_limits=limits), replace(settings, profiles=(*settings.profiles, *shape_inputs))
    )


def known_ranges(signature: Signature, settings: ShapeSettings) -> Ranges:
    """Return the range of every dynamic axis that a flag, the export's metadata or a default gives one."""
    roles = axis_roles(signature.inputs)
    stated = _stated_ranges(signature, settings, roles)
    _check_role_flags(signature.inputs, settings, roles, stated)
    ranges = dict(stated)
    for axis, role in roles.items():
        if axis in stated or (role == AxisRole.SEQUENCE and _is_unsized_audio(axis, signature, settings)):
            continue
        sizes = _inherited_range(axis, roles, stated) or _default_range(role, signature.axis_limits.get(axis), settings)
        if sizes is not None:
            ranges[axis] = sizes
    return with_summed_ranges(ranges, roles)


# Ranges that the user states


@dataclass(frozen=True, kw_only=True)
class _StatedRange:
    axis: str
    sizes: AxisRange
    origin: str
    """The flag or the input that gave it, for messages."""


def _stated_profiles(inputs: Sequence[TensorSpec], settings: ShapeSettings) -> Profile:
    """Return the shapes from `--min-shapes` and the related flags, by input."""
    names = [spec.name for spec in inputs]
    stated: dict[str, ShapeProfile] = {}
    for bounds in settings.profiles:
        name = bounds.input_name
        if name not in names:
            raise InputError(f"The model has no input '{name}'.", choices_hint(name, names, "Inputs"))
        if stated.setdefault(name, bounds) != bounds:
            raise InputError(f"The input '{name}' is given two ranges.", "Keep one. Use --pin for more profiles.")
    return stated


def _stated_ranges(signature: Signature, settings: ShapeSettings, roles: AxisRoles) -> Ranges:
    """Return the ranges from `--dim` and from per-input shapes, which must agree where they meet."""
    per_input = _stated_profiles(signature.inputs, settings)
    statements = []
    for name, sizes in settings.dims.items():
        for axis in axes_called(name, roles, signature.axis_aliases, "--dim"):
            statements.append(_StatedRange(axis=axis, sizes=sizes, origin="--dim"))
    for spec in signature.inputs:
        if spec.name in per_input and not spec.holds_shape:
            statements.extend(_split_into_axes(spec, per_input[spec.name]))

    first: dict[str, _StatedRange] = {}
    for stated in statements:
        earlier = first.setdefault(stated.axis, stated)
        if earlier.sizes != stated.sizes:
            raise InputError(
                f"The axis '{stated.axis}' is {earlier.sizes} by {earlier.origin} "
                f"and {stated.sizes} by {stated.origin}.",
                "Inputs that share an axis share its range. Give it once.",
            )
    return {axis: stated.sizes for axis, stated in first.items()}


def _split_into_axes(spec: TensorSpec, bounds: ShapeProfile) -> Iterator[_StatedRange]:
    """Yield a range for each dynamic axis of the input, and check that `bounds` keeps its fixed axes."""
    if len(bounds.min) != len(spec.axes):
        raise InputError(
            f"The input '{spec.name}' has {len(spec.axes)} axes, but its range has {len(bounds.min)}.",
            f"Its shape is {spec.shape_text()}.",
        )
    for index, axis in enumerate(spec.axes):
        sizes = AxisRange(bounds.min[index], bounds.opt[index], bounds.max[index])
        if not isinstance(axis, int):
            yield _StatedRange(axis=spec.axis_name(index), sizes=sizes, origin=f"'{spec.name}'")
        elif sizes != _exactly(axis):
            raise InputError(
                f"Axis {index} of '{spec.name}' is fixed at {axis}, but its range is {sizes}.",
                f"Its shape is {spec.shape_text()}. Use {axis}, or export with that axis dynamic.",
            )


# Ranges for the other axes


def _is_unsized_audio(axis: str, signature: Signature, settings: ShapeSettings) -> bool:
    """Return whether the axis counts a waveform's samples, and nothing says how many. They are not tokens."""
    recorded = signature.axis_limits.get(axis, AxisLimit()).default
    return axis in signature.audio_axes and not (settings.seq_len or recorded)


def _inherited_range(axis: str, roles: AxisRoles, stated: Ranges) -> AxisRange | None:
    """Give an unnamed axis the range stated for the others in its role, since no name says that it differs."""
    role = roles[axis]
    if role is None or not is_unnamed(axis):
        return None
    related = {sizes for other, sizes in stated.items() if roles[other] == role}
    return related.pop() if len(related) == 1 else None


def _default_range(role: AxisRole | None, limit: AxisLimit | None, settings: ShapeSettings) -> AxisRange | None:
    if limit is None:
        # A decoder starts with an empty cache.
        limit = AxisLimit(min=0) if role == AxisRole.PAST else AxisLimit()
    if role == AxisRole.BATCH:
        return _batch_range(settings, limit)
    if role in (AxisRole.SEQUENCE, AxisRole.PAST):
        return _sequence_range(settings, limit)
    return _recorded_range(limit)


def _batch_range(settings: ShapeSettings, limit: AxisLimit) -> AxisRange:
    """Fill in the batch flags that are unset, so that they fit around those that are set."""
    smallest = settings.min_batch or min([limit.min, *settings.batch_sizes])
    largest = settings.max_batch or max(limit.at_most(DEFAULT_MAX_BATCH), smallest, *settings.batch_sizes)
    if settings.opt_batch:
        return AxisRange(smallest, settings.opt_batch, largest)
    usual = DEFAULT_OPT_BATCH if smallest <= DEFAULT_OPT_BATCH <= largest else largest // 2
    return AxisRange(smallest, max(smallest, usual - usual % limit.multiple), largest)


def _sequence_range(settings: ShapeSettings, limit: AxisLimit) -> AxisRange:
    length = settings.seq_len or limit.default or limit.at_most(DEFAULT_SEQ_LEN)
    return AxisRange(min(limit.min, length), length, length)


def _recorded_range(limit: AxisLimit) -> AxisRange | None:
    """Return the range that the export or an engine recorded for an axis with no role. Nothing is guessed."""
    if not limit.default:
        return None
    largest = limit.at_most(limit.default_max or limit.max or limit.default)
    usual = min(limit.nearest(limit.default), largest)
    return AxisRange(limit.min, usual, largest)


def _exactly(size: int) -> AxisRange:
    return AxisRange(size, size, size)


# From ranges to profiles


def _single_token_ranges(general: Ranges, roles: AxisRoles) -> Ranges | None:
    """Return the ranges of one decoding step. A decoder spends its time there, so it deserves kernels of its own."""
    if AxisRole.PAST not in roles.values():
        return None
    new_tokens = [axis for axis in axes_with_role(roles, AxisRole.SEQUENCE) if not axis.startswith("encoder")]
    if not any(general[axis].min == 1 and general[axis].max > 1 for axis in new_tokens):
        return None
    return with_summed_ranges(general | dict.fromkeys(new_tokens, _exactly(1)), roles)


def _pins(signature: Signature, settings: ShapeSettings, general: Ranges) -> list[Mapping[str, int]]:
    """Return the pins that the user spelled out, and then the ladder if 'auto' is among them."""
    stated = [pin for pin in settings.pins if not isinstance(pin, str)]
    # A packed engine has a ladder of its own.
    if AUTO_PIN not in settings.pins or settings.pack:
        return stated
    rungs = ladder(signature, general)
    if not rungs:
        _log.warning(
            "--pin auto adds no profile: it needs a batch or a masked sequence that varies, "
            "in a model with no cache and no input that is a shape. Name any shape with --pin AXIS=N."
        )
    return [*stated, *rungs]


def _pinned_ranges(pin: Mapping[str, int], general: Ranges, roles: AxisRoles, aliases: Mapping[str, str]) -> Ranges:
    """Return one exact size for each axis: the pin's, or else the general opt size."""
    sizes = {axis: general[axis].opt for axis in general}
    for name, size in pin.items():
        for axis in axes_called(name, roles, aliases, "--pin"):
            sizes[axis] = size
    return {axis: _exactly(size) for axis, size in with_sums(sizes).items()}


def _profile_of(inputs: Sequence[TensorSpec], ranges: Ranges, stated: Profile) -> Profile:
    profile = {}
    for spec in inputs:
        if spec.holds_shape:
            profile[spec.name] = _value_bounds(spec, stated.get(spec.name))
        else:
            profile[spec.name] = _shape_bounds(spec, ranges)
    return profile


def _shape_bounds(spec: TensorSpec, ranges: Ranges) -> ShapeProfile:
    axes = [
        _exactly(axis) if isinstance(axis, int) else ranges[spec.axis_name(index)]
        for index, axis in enumerate(spec.axes)
    ]
    return ShapeProfile(
        spec.name,
        min=tuple(axis.min for axis in axes),
        opt=tuple(axis.opt for axis in axes),
        max=tuple(axis.max for axis in axes),
    )


def _value_bounds(spec: TensorSpec, stated: ShapeProfile | None) -> ShapeProfile:
    """Return the range of values of an input that is itself a shape. Only the user can know it."""
    if spec.dynamic_axes():
        raise InputError(
            f"The input '{spec.name}' decides shapes, and its own shape {spec.shape_text()} is dynamic.",
            "TensorRT needs such an input to have a fixed length. Export it so.",
        )
    count = math.prod(axis for axis in spec.axes if isinstance(axis, int))
    if stated is None or len(stated.min) != count:
        example = f"{spec.name}:{'x'.join('N' * count)}"
        raise InputError(
            f"The input '{spec.name}' decides the shapes of other tensors, so it needs a range "
            f"for each of its {count} values.",
            f"Add --min-shapes {example} --opt-shapes {example} --max-shapes {example}",
        )
    return stated


# Checks


def _check_ranks_known(inputs: Sequence[TensorSpec]) -> None:
    for spec in inputs:
        if spec.shape is None:
            raise InputError(
                f"The input '{spec.name}' has no shape in the file, not even a rank.",
                "TensorRT needs the rank. Export the model again with its input shapes.",
            )


def _check_role_flags(inputs: Sequence[TensorSpec], settings: ShapeSettings, roles: AxisRoles, stated: Ranges) -> None:
    """Refuse a batch or sequence flag that no axis can follow, and warn of one that other flags override."""
    sizes_by_role = {AxisRole.BATCH: settings.batch_sizes}
    if settings.seq_len:
        sizes_by_role[AxisRole.SEQUENCE] = [settings.seq_len]
    for role, sizes in sizes_by_role.items():
        if not sizes:
            continue
        axes = axes_with_role(roles, role)
        if not axes and not _already_fixed_at(sizes, role, inputs):
            raise InputError(
                f"A {role} size was given, but the model has no dynamic {role} axis.",
                f"Its inputs: {_described(inputs)}. Drop the flag, use --dim, or export with that axis dynamic.",
            )
        if axes and all(axis in stated for axis in axes):
            _log.warning("The %s flags have no effect: --dim or per-input shapes set %s.", role, listing(axes))


def _already_fixed_at(sizes: Sequence[int], role: AxisRole, inputs: Sequence[TensorSpec]) -> bool:
    """Return whether the flags give one size, which an input has at the role's usual position."""
    index = 0 if role == AxisRole.BATCH else 1
    in_file = {spec.axes[index] for spec in inputs if len(spec.axes) > index}
    return len(set(sizes)) == 1 and sizes[0] in in_file


def _check_all_resolved(inputs: Sequence[TensorSpec], axes: Iterable[str], ranges: Ranges) -> None:
    missing = [axis for axis in axes if axis not in ranges]
    if not missing:
        return
    owners = [spec for spec in inputs if any(axis in missing for axis in spec.dynamic_axes().values())]
    flags = ["--dim " + shlex.quote(f"{axis}=MIN:OPT:MAX") for axis in missing]
    raise InputError(
        f"No range is known for {listing(map(repr, missing))} in {_described(owners)}.", f"Add {' '.join(flags)}"
    )


def _check_limits(ranges: Ranges, limits: Mapping[str, AxisLimit]) -> None:
    for axis, sizes in ranges.items():
        limit = limits.get(axis, AxisLimit(min=0))
        if limit.max is not None and sizes.max > limit.max:
            raise InputError(
                f"The axis '{axis}' is to reach {sizes.max}, but at most {limit.max} is allowed.",
                f"Use {limit.max} or less. The model's export or position table sets this, or an engine's profile.",
            )
        if sizes.min < limit.min:
            raise InputError(
                f"The axis '{axis}' is to start at {sizes.min}, but at least {limit.min} is needed.",
                f"Use {limit.min} or more.",
            )
        for size in (sizes.min, sizes.opt, sizes.max):
            if size % limit.multiple:
                raise InputError(
                    f"The axis '{axis}' is to be {size}, but the model takes only multiples of {limit.multiple}.",
                    f"Use {limit.nearest_text(size)}.",
                )


def _described(inputs: Iterable[TensorSpec]) -> str:
    return listing(f"{spec.name} {spec.shape_text()}" for spec in inputs)
