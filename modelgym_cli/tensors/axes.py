"""Works out what a model's dynamic axes mean, from their names and positions."""

import re
from collections.abc import Collection, Iterable, Mapping

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.signature import TensorSpec


class AxisRole(StrEnum):
    """What a dynamic axis counts."""

    BATCH = "batch"
    SEQUENCE = "sequence"
    PAST = "past"
    """The tokens in a decoder's key and value cache."""


# The role of every dynamic axis, by name. None marks an axis that counts something else, such as an image's height.
AxisRoles = Mapping[str, AxisRole | None]

_ROLE_NAMES = {
    AxisRole.BATCH: re.compile(r"(dynamic_)?batch(_?size)?", re.IGNORECASE),
    AxisRole.SEQUENCE: re.compile(r"((max|encoder|decoder|input)_)?seq(uence)?(_?len(gth)?)?", re.IGNORECASE),
    AxisRole.PAST: re.compile(r"past_(decoder_)?seq(uence)?(_?len(gth)?)?", re.IGNORECASE),
}
# The names that mgym (`ids[0]`) and ONNX's shape inference (`unk__12`) make up.
_PLACEHOLDER_NAME = re.compile(r".*\[\d+\]|unk__\d+")
_NUMBER = re.compile(r"[0-9]{1,9}")


def axis_roles(inputs: Iterable[TensorSpec]) -> dict[str, AxisRole | None]:
    """Return the role of every dynamic axis of these inputs, by name."""
    roles: dict[str, AxisRole | None] = {}
    for spec in inputs:
        for index, axis in spec.dynamic_axes().items():
            if roles.get(axis) is None:
                roles[axis] = _role_by_name(axis) or _role_by_position(spec, index)

    # Where the file names a batch axis, another named leading axis counts something else.
    if _names_a_batch(roles):
        for axis, role in roles.items():
            is_named = not axis.endswith("[0]")
            if role == AxisRole.BATCH and is_named and _role_by_name(axis) is None:
                roles[axis] = None
    return roles


def _role_by_name(axis: str) -> AxisRole | None:
    for role, pattern in _ROLE_NAMES.items():
        if pattern.fullmatch(axis):
            return role
    return None


def _role_by_position(spec: TensorSpec, index: int) -> AxisRole | None:
    """Take a leading axis for the batch, and the second axis of an integer input for the sequence."""
    if "+" in spec.axis_name(index):
        return None
    if index == 0 and not _names_a_batch(spec.dynamic_axes().values()):
        return AxisRole.BATCH
    if index == 1 and spec.dtype in ("int32", "int64"):
        return AxisRole.SEQUENCE
    return None


def _names_a_batch(axes: Iterable[str]) -> bool:
    return any(_role_by_name(axis) == AxisRole.BATCH for axis in axes)


def is_unnamed(axis: str) -> bool:
    """Return whether the axis's name was made up by a tool, and so says nothing about it."""
    return _PLACEHOLDER_NAME.fullmatch(axis) is not None


def axes_with_role(roles: AxisRoles, role: AxisRole) -> list[str]:
    """Return the names of the axes in this role."""
    return [axis for axis in roles if roles[axis] == role]


def axes_called(name: str, roles: AxisRoles, aliases: Mapping[str, str], flag: str) -> list[str]:
    """Return the axes that `name` stands for in `flag`.

    A role's name also stands for the axes in that role, whatever the file calls them. So does an alias.
    """
    axes = [axis for axis, role in roles.items() if name in (axis, role, aliases.get(axis))]
    if not axes:
        raise InputError(
            f"{flag} names '{name}', which is not a dynamic axis of the model.",
            choices_hint(name, roles, "Dynamic axes"),
        )
    return axes


def with_sums(sizes: Mapping[str, int]) -> dict[str, int]:
    """Return these sizes, with each axis that is named as a sum, such as `past_sequence + sequence`, set to it."""
    summed = dict(sizes)
    for axis in sizes:
        if terms := _sum_terms(axis, sizes):
            summed[axis] = sum(sizes[term] if term in sizes else int(term) for term in terms)
    return summed


def with_summed_ranges(ranges: Mapping[str, AxisRange], axes: Iterable[str]) -> dict[str, AxisRange]:
    """Return the ranges of those `axes` that have one, or that are sums of axes that do."""
    known = {}
    for axis in axes:
        if axis in ranges or _sum_terms(axis, ranges):
            known[axis] = ranges.get(axis, AxisRange(0, 0, 0))
    smallest = with_sums({axis: sizes.min for axis, sizes in known.items()})
    usual = with_sums({axis: sizes.opt for axis, sizes in known.items()})
    largest = with_sums({axis: sizes.max for axis, sizes in known.items()})
    return {axis: AxisRange(smallest[axis], usual[axis], largest[axis]) for axis in known}


def _sum_terms(axis: str, known_axes: Collection[str]) -> list[str]:
    """Return the terms of an axis that is named as a sum of known axes and numbers. Any other axis has none."""
    terms = [term.strip() for term in axis.split("+")]
    if len(terms) > 1 and all(term in known_axes or _NUMBER.fullmatch(term) for term in terms):
        return terms
    return []
