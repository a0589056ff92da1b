"""Puts the dynamic axes that the user states in place of those that a job came with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.export.axes import axis_sizes, resized_examples
from modelgym_cli.export.job import Axes, ExportJob, axis_names, usual_limit
from modelgym_cli.settings.dynamic_axes import DynamicAxis
from modelgym_cli.tensors.signature import AxisLimit


def with_stated_axes(job: ExportJob, given: Sequence[DynamicAxis]) -> ExportJob:
    """Return the job with these axes and limits, and with examples that lie within the limits."""
    if not given:
        return job
    stated = _on_inputs(job, given)
    by_name = _by_name(job, stated)
    renamed = _new_names(job, stated)
    axes = _kept_axes(job, renamed, by_name)
    for axis in stated:
        axes[axis.tensor][axis.position] = axis.name
    sizes = axis_sizes(job.examples, axes)
    limits = {renamed.get(name, name): limit for name, limit in job.limits.items()}
    for name, axis in by_name.items():
        limits[name] = _limit(axis, limits.get(name) or usual_limit(name, job.examples[axis.tensor], axis.position))
        sizes[name] = limits[name].nearest(sizes[name])
    job = replace(job, axes=axes, limits=limits, stated_axes=by_name)
    return replace(job, examples=resized_examples(job, sizes))


def _on_inputs(job: ExportJob, given: Sequence[DynamicAxis]) -> list[DynamicAxis]:
    """Check each axis, and count its position from the front. Those of outputs are dropped: the trace gives them."""
    stated: dict[tuple[str, int], DynamicAxis] = {}
    for axis in given:
        if axis.tensor not in job.examples:
            if axis.tensor in job.run(job.examples):
                continue
            raise InputError(
                f"A dynamic axis is given for '{axis.tensor}', which is no input or output of the model.",
                choices_hint(axis.tensor, job.examples, "Inputs"),
            )
        shape = list(job.examples[axis.tensor].shape)
        if not -len(shape) <= axis.position < len(shape):
            raise InputError(
                f"The input '{axis.tensor}' has no axis {axis.position}.", f"Its shape is {shape}. Axes count from 0."
            )
        placed = replace(axis, position=axis.position % len(shape))
        if stated.setdefault((placed.tensor, placed.position), placed) != placed:
            raise InputError(f"Axis {placed.position} of '{axis.tensor}' is given twice.", "Keep one.")
    return list(stated.values())


def _by_name(job: ExportJob, stated: Sequence[DynamicAxis]) -> dict[str, DynamicAxis]:
    """Return one statement for each name. Of the axes that share a name, any may give the limits."""
    by_name: dict[str, DynamicAxis] = {}
    for axis in stated:
        first = by_name.setdefault(axis.name, axis)
        sizes = [job.examples[each.tensor].shape[each.position] for each in (first, axis)]
        if sizes[0] != sizes[1]:
            raise InputError(
                f"The axis '{axis.name}' is {sizes[0]} in the example of '{first.tensor}' "
                f"and {sizes[1]} in that of '{axis.tensor}'.",
                "Axes that share a name share their size. Give them different names.",
            )
        limits = {(each.min, each.max, each.multiple) for each in (first, axis)} - {(None, None, None)}
        if len(limits) > 1:
            raise InputError(f"The axis '{axis.name}' is given two sets of limits.", "Give them once.")
        if axis.min or axis.max or axis.multiple:
            by_name[axis.name] = axis
    return by_name


def _new_names(job: ExportJob, stated: Sequence[DynamicAxis]) -> dict[str, str]:
    """Return the new name of each of the job's own axes that the user names. Other inputs that have it follow."""
    renamed: dict[str, str] = {}
    for axis in stated:
        if old := job.axes[axis.tensor].get(axis.position):
            renamed.setdefault(old, axis.name)
    for total in (name for name in axis_names(job.axes) if "+" in name):
        for term in (total, *total.split(" + ")):
            if renamed.get(term, term) != term:
                raise InputError(f"The axis '{term}' cannot be renamed, since the cache needs '{total}'.", "Keep it.")
    return renamed


def _kept_axes(job: ExportJob, renamed: Mapping[str, str], stated: Mapping[str, DynamicAxis]) -> Axes:
    """Return the job's own axes, without a guessed sequence and those whose name the user gives to another axis."""
    dropped = set(stated)
    if job.has_guessed_axes:
        dropped.add("sequence")
    dropped -= set(renamed)
    return {
        tensor: {position: renamed.get(name, name) for position, name in axes.items() if name not in dropped}
        for tensor, axes in job.axes.items()
    }


def _limit(axis: DynamicAxis, known: AxisLimit) -> AxisLimit:
    if axis.max and known.max and axis.max > known.max:
        raise InputError(
            f"The axis '{axis.name}' is to reach {axis.max}, but the model allows at most {known.max}.",
            f"Use {known.max} or less.",
        )
    return replace(
        known,
        min=axis.min or min(known.min, axis.max or known.min),
        max=axis.max or known.max,
        multiple=axis.multiple or known.multiple,
        # With a stated maximum, `build` covers the whole range.
        default_max=None if axis.max else known.default_max,
    )
