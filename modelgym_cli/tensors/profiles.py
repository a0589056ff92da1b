"""Resolves shape settings against a model's inputs into optimization profiles."""

import logging
import math
import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from modelgym_cli.errors import InputError, choices_hint, listing
from modelgym_cli.settings.shapes import AxisRange, Shape, ShapeProfile, ShapeSettings, shape_text
from modelgym_cli.tensors.signature import AxisLimit, Signature, TensorSpec

_log = logging.getLogger(__name__)

# The range of every input, by name.
Profile = Mapping[str, ShapeProfile]

DEFAULT_OPT_BATCH = 8
DEFAULT_MAX_BATCH = 32
DEFAULT_SEQ_LEN = 128

# Such an axis shares its range with the others in its role, since no name says that it differs.
_UNNAMED = re.compile(r".*\[\d+\]|unk__\d+")
_BATCH_NAME = re.compile(r"(dynamic_)?batch(_?size)?", re.IGNORECASE)
_SEQUENCE_NAME = re.compile(r"((max|encoder|decoder|input)_)?seq(uence)?(_?len(gth)?)?", re.IGNORECASE)
_PAST_NAME = re.compile(r"past_(decoder_)?seq(uence)?(_?len(gth)?)?", re.IGNORECASE)


def resolve_profiles(signature: Signature, settings: ShapeSettings) -> list[Profile]:
    """Profile 0 is the general one; each pin adds one more."""
    inputs = {spec.name: spec for spec in signature.inputs}
    for spec in signature.inputs:
        if spec.shape is None:
            raise InputError(
                f"The input '{spec.name}' has no shape in the file, not even a rank.",
                "TensorRT needs the rank. Export the model again with its input shapes.",
            )
    stated = _stated_profiles(settings.profiles, inputs)
    roles = axis_roles(signature.inputs)
    ranges = known_ranges(signature, settings)
    _refuse_unsettled([axis for axis in roles if axis not in ranges], signature.inputs)

    variants = [ranges]
    if "past" in roles.values():
        # A decoder spends its time on one token after another, which deserves kernels of its own.
        steps = [axis for axis in roles if roles[axis] == "sequence" and not axis.startswith("encoder")]
        if any(ranges[axis].min == 1 < ranges[axis].max for axis in steps):
            variants.append(_with_summed_ranges(ranges | dict.fromkeys(steps, AxisRange(1, 1, 1)), roles))
    for pin in settings.pins:
        sizes = {axis: given.opt for axis, given in ranges.items()}
        sizes |= {axis: size for name, size in pin.items() for axis in _axes_called(name, roles, "--pin")}
        exact = {axis: AxisRange(size, size, size) for axis, size in with_sums(sizes).items()}
        if exact not in variants:
            variants.append(exact)
    for variant in variants:
        _check_limits(variant, signature.axis_limits)
    return [{name: _input_range(spec, each, stated) for name, spec in inputs.items()} for each in variants]


def resolve_within(signature: Signature, settings: ShapeSettings, built_for: Sequence[Profile]) -> Sequence[Profile]:
    """An engine's profiles, narrowed by whatever the settings say."""
    if not built_for:
        return resolve_profiles(signature, settings)
    if settings == ShapeSettings():
        return built_for
    stated = {profile.input_name for profile in settings.profiles}
    refusals = []
    for profile in built_for:
        ranges = axis_ranges(signature.inputs, profile)
        limits = {axis: AxisLimit(given.min, given.max, given.opt) for axis, given in ranges.items()}
        values = [profile[spec.name] for spec in signature.inputs if spec.holds_shape and spec.name not in stated]
        try:
            return resolve_profiles(
                replace(signature, axis_limits=limits), replace(settings, profiles=(*settings.profiles, *values))
            )
        except InputError as error:
            refusals.append(error)
    raise refusals[0]


def known_ranges(signature: Signature, settings: ShapeSettings) -> dict[str, AxisRange]:
    """The range of every dynamic axis that a flag, the metadata or a default settles."""
    stated = _stated_profiles(settings.profiles, {spec.name: spec for spec in signature.inputs})
    roles = axis_roles(signature.inputs)
    ranges = _stated_ranges(signature.inputs, stated, settings.dims, roles)
    _check_role_flags(signature.inputs, settings, roles, ranges)
    stated_ranges = dict(ranges)
    for axis, role in roles.items():
        limit = signature.axis_limits.get(axis, AxisLimit())
        kin = {stated_ranges[other] for other in stated_ranges if role and roles[other] == role}
        if axis not in ranges and len(kin) == 1 and _UNNAMED.fullmatch(axis):
            ranges[axis] = kin.pop()
        elif axis not in ranges and role == "batch":
            ranges[axis] = _batch_range(settings, limit)
        elif axis not in ranges and role in ("sequence", "past"):
            limit = replace(limit, min=0) if role == "past" and axis not in signature.axis_limits else limit
            length = settings.seq_len or limit.default or min(DEFAULT_SEQ_LEN, limit.max or DEFAULT_SEQ_LEN)
            ranges[axis] = AxisRange(min(limit.min, length), length, length)
        elif axis not in ranges and limit.default:
            top = min(size for size in (limit.max, limit.default_max or limit.max or limit.default) if size)
            ranges[axis] = AxisRange(limit.min, min(max(limit.default, limit.min), top), top)
    return _with_summed_ranges(ranges, roles)


def _terms(axis: str, axes: Collection[str]) -> list[str]:
    """For an axis named as a sum, such as `past_sequence + sequence`: the other axes and numbers in it."""
    terms = [term.strip() for term in axis.split("+")]
    return terms if len(terms) > 1 and all(term in axes or re.fullmatch("[0-9]{1,9}", term) for term in terms) else []


def with_sums(sizes: Mapping[str, int]) -> dict[str, int]:
    """These sizes, with each axis that is a sum set to that sum."""
    return {
        axis: sum(sizes[term] if term in sizes else int(term) for term in terms)
        if (terms := _terms(axis, sizes))
        else size
        for axis, size in sizes.items()
    }


def _with_summed_ranges(ranges: Mapping[str, AxisRange], axes: Collection[str]) -> dict[str, AxisRange]:
    settled = [axis for axis in axes if axis in ranges or _terms(axis, ranges)]
    ends = [
        with_sums({axis: getattr(ranges[axis], end) if axis in ranges else 0 for axis in settled})
        for end in ("min", "opt", "max")
    ]
    return {axis: AxisRange(*(sizes[axis] for sizes in ends)) for axis in settled}


def axis_roles(inputs: Iterable[TensorSpec]) -> dict[str, str | None]:
    """Every dynamic axis, marked 'batch', 'sequence', 'past' (a decoder's cache) or none of them."""
    roles: dict[str, str | None] = {}
    for spec in inputs:
        axes = spec.dynamic_axes()
        has_named_batch = any(_BATCH_NAME.fullmatch(axis) for axis in axes.values())
        for index, axis in axes.items():
            role = None
            if _BATCH_NAME.fullmatch(axis):
                role = "batch"
            elif _SEQUENCE_NAME.fullmatch(axis):
                role = "sequence"
            elif _PAST_NAME.fullmatch(axis):
                role = "past"
            elif "+" in axis:
                role = None
            elif index == 0 and not has_named_batch:
                role = "batch"
            elif index == 1 and spec.dtype in ("int32", "int64"):
                role = "sequence"
            roles[axis] = roles.get(axis) or role
    # Where the file names a batch axis, another named leading axis counts something else.
    if any(_BATCH_NAME.fullmatch(axis) for axis in roles):
        others = [axis for axis, role in roles.items() if role == "batch" and not axis.endswith("[0]")]
        roles |= {axis: None for axis in others if not _BATCH_NAME.fullmatch(axis)}
    return roles


def _stated_profiles(profiles: Iterable[ShapeProfile], inputs: Mapping[str, TensorSpec]) -> Profile:
    stated: dict[str, ShapeProfile] = {}
    for profile in profiles:
        name = profile.input_name
        if name not in inputs:
            raise InputError(f"The model has no input '{name}'.", choices_hint(name, inputs, "Inputs"))
        if stated.setdefault(name, profile) != profile:
            raise InputError(f"The input '{name}' is given two ranges.", "Keep one. Use --pin for more profiles.")
    return stated


def _stated_ranges(
    inputs: Sequence[TensorSpec],
    stated: Profile,
    dims: Mapping[str, AxisRange],
    roles: Mapping[str, str | None],
) -> dict[str, AxisRange]:
    claims = [(axis, given, "--dim") for name, given in dims.items() for axis in _axes_called(name, roles, "--dim")]
    for spec in inputs:
        if spec.name in stated and not spec.holds_shape:
            claims += [(*claim, f"'{spec.name}'") for claim in _axis_ranges(spec, stated[spec.name])]
    first: dict[str, tuple[AxisRange, str]] = {}
    for axis, given, origin in claims:
        earlier, earlier_origin = first.setdefault(axis, (given, origin))
        if earlier != given:
            raise InputError(
                f"The axis '{axis}' is {earlier} by {earlier_origin} and {given} by {origin}.",
                "Inputs that share an axis share its range. Give it once.",
            )
    return {axis: given for axis, (given, _) in first.items()}


def _axis_ranges(spec: TensorSpec, profile: ShapeProfile) -> Iterable[tuple[str, AxisRange]]:
    if len(profile.min) != len(spec.axes):
        raise InputError(
            f"The input '{spec.name}' has {len(spec.axes)} axes, but its range has {len(profile.min)}.",
            f"Its shape is {spec.shape_text()}.",
        )
    for index, (axis, *sizes) in enumerate(zip(spec.axes, profile.min, profile.opt, profile.max, strict=True)):
        given = AxisRange(*sizes)
        if not isinstance(axis, int):
            yield spec.axis_name(index), given
        elif given.min != axis or given.max != axis:
            raise InputError(
                f"Axis {index} of '{spec.name}' is fixed at {axis}, but its range is {given}.",
                f"Its shape is {spec.shape_text()}. Use {axis}, or export with that axis dynamic.",
            )


def _axes_called(name: str, roles: Mapping[str, str | None], flag: str) -> list[str]:
    """'batch' and 'sequence' also stand for the axes in those roles, whatever the file calls them."""
    axes = [axis for axis, role in roles.items() if name in (axis, role)]
    if not axes:
        raise InputError(
            f"{flag} names '{name}', which is not a dynamic axis of the model.",
            choices_hint(name, roles, "Dynamic axes"),
        )
    return axes


def _check_role_flags(
    inputs: Sequence[TensorSpec],
    settings: ShapeSettings,
    roles: Mapping[str, str | None],
    ranges: Mapping[str, AxisRange],
) -> None:
    """A batch or sequence flag that nothing can follow is refused, unless the file already agrees."""
    lengths = [settings.seq_len] if settings.seq_len else []
    for role, index, sizes in (("batch", 0, settings.batch_sizes), ("sequence", 1, lengths)):
        fixed = {spec.axes[index] for spec in inputs if len(spec.axes) > index}
        if sizes and role not in roles.values() and not (len(set(sizes)) == 1 and sizes[0] in fixed):
            shapes = listing(f"{spec.name} {spec.shape_text()}" for spec in inputs)
            raise InputError(
                f"A {role} size was given, but the model has no dynamic {role} axis.",
                f"Its inputs: {shapes}. Drop the flag, use --dim, or export with that axis dynamic.",
            )
        axes = [axis for axis in roles if roles[axis] == role]
        if sizes and axes and all(axis in ranges for axis in axes):
            _log.warning("The %s flags have no effect: --dim or per-input shapes set %s.", role, listing(axes))


def _batch_range(settings: ShapeSettings, limit: AxisLimit) -> AxisRange:
    low = settings.min_batch or min([limit.min, *settings.batch_sizes])
    usual_max = min(DEFAULT_MAX_BATCH, limit.max or DEFAULT_MAX_BATCH)
    high = settings.max_batch or max(usual_max, low, *settings.batch_sizes)
    fitting = DEFAULT_OPT_BATCH if low <= DEFAULT_OPT_BATCH <= high else max(low, high // 2)
    return AxisRange(low, settings.opt_batch or fitting, high)


def _refuse_unsettled(axes: Sequence[str], inputs: Sequence[TensorSpec]) -> None:
    if axes:
        owners = [spec for spec in inputs if set(spec.dynamic_axes().values()) & set(axes)]
        flags = " ".join(f"--dim {shlex.quote(f'{axis}=MIN:OPT:MAX')}" for axis in axes)
        raise InputError(
            f"No range is known for {listing(repr(axis) for axis in axes)} in "
            f"{listing(f'{spec.name} {spec.shape_text()}' for spec in owners)}.",
            f"Add {flags}",
        )


def _check_limits(ranges: Mapping[str, AxisRange], limits: Mapping[str, AxisLimit]) -> None:
    for axis, given in ranges.items():
        limit = limits.get(axis, AxisLimit(min=0))
        if limit.max is not None and given.max > limit.max:
            raise InputError(
                f"The axis '{axis}' is to reach {given.max}, but at most {limit.max} is allowed.",
                f"Use {limit.max} or less. The model's position table sets this, or an engine's profile.",
            )
        if given.min < limit.min:
            raise InputError(
                f"The axis '{axis}' is to start at {given.min}, but at least {limit.min} is needed.",
                f"Use {limit.min} or more.",
            )


def _input_range(spec: TensorSpec, ranges: Mapping[str, AxisRange], stated: Profile) -> ShapeProfile:
    if spec.holds_shape:
        return _value_range(spec, stated.get(spec.name))
    axes = [
        AxisRange(axis, axis, axis) if isinstance(axis, int) else ranges[spec.axis_name(index)]
        for index, axis in enumerate(spec.axes)
    ]
    return ShapeProfile(spec.name, tuple(a.min for a in axes), tuple(a.opt for a in axes), tuple(a.max for a in axes))


def _value_range(spec: TensorSpec, given: ShapeProfile | None) -> ShapeProfile:
    if spec.dynamic_axes():
        raise InputError(
            f"The input '{spec.name}' decides shapes, and its own shape {spec.shape_text()} is dynamic.",
            "TensorRT needs such an input to have a fixed length. Export it so.",
        )
    count = math.prod(axis for axis in spec.axes if isinstance(axis, int))
    if given is None or len(given.min) != count:
        example = f"{spec.name}:{'x'.join('N' * count)}"
        raise InputError(
            f"The input '{spec.name}' decides the shapes of other tensors, so it needs a range "
            f"for each of its {count} values.",
            f"Add --min-shapes {example} --opt-shapes {example} --max-shapes {example}",
        )
    return given


def axis_ranges(inputs: Iterable[TensorSpec], profile: Profile) -> dict[str, AxisRange]:
    """A profile by axis name, which is how it was resolved."""
    return {
        axis: AxisRange(bounds.min[index], bounds.opt[index], bounds.max[index])
        for spec in inputs
        for bounds in [profile[spec.name]]
        for index, axis in spec.dynamic_axes().items()
    }


def best_profile(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> int:
    """The narrowest profile that admits these shapes."""
    fitting = [
        (sum(sum(bounds.max) - sum(bounds.min) for bounds in profile.values()), index)
        for index, profile in enumerate(profiles)
        if all(profile[name].admits(shape) for name, shape in shapes.items())
    ]
    if fitting:
        return min(fitting)[1]
    name, shape = next((name, shape) for name, shape in shapes.items() if not profiles[0][name].admits(shape))
    allowed = " or ".join(
        dict.fromkeys(f"{shape_text(each[name].min)} to {shape_text(each[name].max)}" for each in profiles)
    )
    raise InputError(
        f"The input '{name}' is {shape_text(shape)}, outside the allowed range {allowed}.",
        "Split or pad the data to fit, or build with a wider range (--max-batch, --seq-len, --dim).",
    )


def profile_to_json(profile: Profile) -> dict[str, Any]:
    return {
        name: {"min": list(bounds.min), "opt": list(bounds.opt), "max": list(bounds.max)}
        for name, bounds in profile.items()
    }


def profile_from_json(record: Mapping[str, Any]) -> Profile:
    return {name: ShapeProfile(name, **bounds) for name, bounds in record.items()}
