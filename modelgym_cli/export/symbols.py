"""Names a trace's dynamic axes, which torch.export gives symbols such as `s18`, and reads their limits."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from modelgym_cli.export.axes import fixed_axis_error, fixed_batch_error
from modelgym_cli.export.job import Axes, ExportJob, axis_names
from modelgym_cli.graph.editing import all_values
from modelgym_cli.tensors.signature import AxisLimit

_log = logging.getLogger(__name__)

# A nested formula, or a symbol that no input's axis is named after.
_UNREADABLE = re.compile(r"\(|\bs\d+\b")


def name_axes(model: ir.Model, axes: Axes, constraints: Mapping[Any, Any], job: ExportJob) -> dict[str, AxisLimit]:
    """Rename the symbols in every shape, and return the job's limits narrowed by the trace's `constraints`.

    Before: input_ids [s18, s53], hidden [s18*s53, 768]
    After:  input_ids [batch, sequence], hidden [batch*sequence, 768]
    """
    names = _names_by_symbol(model, axes)
    _report_fixed_axes(axis_names(axes) - set(names.values()), job)
    _rename_symbols(model, names)
    _shorten_output_axes(model)
    limits = {name: job.limits.get(name, AxisLimit()) for name in names.values()}
    for symbol, bounds in constraints.items():
        if name := names.get(str(symbol)):
            # A trace assumes that no inner size is 1, so a stated minimum may be lower. The parity check tries it.
            has_stated_min = name in job.stated_axes and job.stated_axes[name].min is not None
            limits[name] = _narrowed(limits[name], bounds, keep_min=has_stated_min or "+" in name)
    return limits


def upper_bound(bounds: Any) -> int | None:
    """Return the largest size that one of torch.export's range constraints allows, or None if it allows any."""
    return int(bounds.upper) if bounds.upper.is_Integer else None


def _names_by_symbol(model: ir.Model, axes: Axes) -> dict[str, str]:
    names = {}
    for value in model.graph.inputs:
        for index, name in axes[value.name or ""].items():
            if value.shape is not None and not isinstance(value.shape[index], int):
                names[str(value.shape[index])] = name
    return names


def _report_fixed_axes(fixed: set[str], job: ExportJob) -> None:
    """Report the axes that were meant to be dynamic, and that the trace made constants."""
    if "batch" in fixed:
        raise fixed_batch_error()
    if stated := fixed & job.stated_axes.keys():
        raise fixed_axis_error(min(stated))
    for name in sorted(fixed - {"sequence"}):
        _log.warning("The model's code fixes the axis '%s', so it is not dynamic.", name)


def _rename_symbols(model: ir.Model, names: Mapping[str, str]) -> None:
    def renamed(axis: int | ir.SymbolicDim) -> int | str | ir.SymbolicDim:
        if isinstance(axis, int) or axis.value is None:
            return axis
        formula = str(axis)
        return names.get(formula) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), formula)

    for value in all_values(model):
        if value.shape is not None:
            value.shape = ir.Shape(renamed(axis) for axis in value.shape)


def _shorten_output_axes(model: ir.Model) -> None:
    """Replace a long formula, such as a stack of convolutions makes of a length, with a name like `logits_1`."""
    for value in model.graph.outputs:
        if value.shape is not None:
            value.shape = ir.Shape(
                f"{value.name}_{index}" if _UNREADABLE.search(str(axis)) else axis
                for index, axis in enumerate(value.shape)
            )


def _narrowed(limit: AxisLimit, bounds: Any, keep_min: bool) -> AxisLimit:
    smallest = limit.min
    # A lower bound of 2 only reflects the trace's own assumption. The parity check tries less.
    if bounds.lower > 2 and not keep_min:
        smallest = max(smallest, int(bounds.lower))
    maxima = [size for size in (limit.max, upper_bound(bounds)) if size]
    return replace(limit, min=smallest, max=min(maxima, default=None))
