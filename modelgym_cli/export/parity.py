"""Checks the exported graph against PyTorch, on padded inputs at shapes that were not traced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.errors import CheckFailedError, InputError
from modelgym_cli.export.advice import after_mismatch
from modelgym_cli.export.axes import axis_sizes
from modelgym_cli.export.comparison import TOLERANCE, Comparison, Run, Sizes
from modelgym_cli.export.job import IMAGE_STEP, ExportJob
from modelgym_cli.export.working_sizes import image_axes, working_limits
from modelgym_cli.graph.checking import infer_shapes
from modelgym_cli.metrics.tensor_error import ErrorTally
from modelgym_cli.tensors.axes import is_unnamed
from modelgym_cli.tensors.signature import AxisLimit, Signature

# A stated maximum that is more times the example's size than this could take minutes and gigabytes to try.
_MOST_GROWTH = 8


@dataclass(frozen=True, kw_only=True)
class Parity:
    """What the comparison with PyTorch found."""

    relative_l2: float
    """The worst error of any output."""
    limits: dict[str, AxisLimit]
    """The axes' limits, each with the minimum and the multiple that really work."""


def check_parity(job: ExportJob, model: ir.Model, limits: Mapping[str, AxisLimit]) -> Parity:
    """Compare the graph with PyTorch at a new shape, the smallest and each stated maximum, and raise if they differ.

    Output shapes that the graph states wrongly are corrected in place.
    """
    comparison = Comparison(job, model)
    signature = comparison.signature
    example = axis_sizes(job.examples, {spec.name: spec.dynamic_axes() for spec in signature.inputs})
    limits = working_limits(comparison, limits, example)
    images = image_axes(comparison)
    new_sizes, smallest = {}, {}
    for axis, size in example.items():
        new_sizes[axis] = _another_size(axis, size, limits.get(axis, AxisLimit()), is_image=axis in images)
        smallest[axis] = limits[axis].min if axis in limits else size
    cases = [new_sizes, smallest]
    for axis, stated in job.stated_axes.items():
        if axis in example and stated.max and stated.max <= _MOST_GROWTH * example[axis]:
            cases.append({**smallest, axis: stated.max})
    hint = after_mismatch(job, example)
    runs = [_run_both(comparison, sizes, hint) for sizes in cases]
    _correct_output_shapes(model, runs)
    return Parity(relative_l2=_worst_error(signature, runs, hint), limits=limits)


def _another_size(axis: str, example_size: int, limit: AxisLimit, is_image: bool) -> int:
    """Return a size within the limit that differs from the example's, if there is one."""
    if axis == "batch":
        candidates = [3, 5]
    elif is_image:
        candidates = [example_size + IMAGE_STEP, example_size - IMAGE_STEP]
    else:
        odd_and_shorter = (example_size * 3 // 4) | 1
        candidates = [odd_and_shorter, example_size + 1]
    allowed = [limit.at_least(size) for size in (*candidates, example_size - limit.multiple)]
    return next((size for size in allowed if size != example_size), example_size)


def _run_both(comparison: Comparison, sizes: Sizes, hint: str) -> Run:
    try:
        return comparison.run(sizes)
    except InputError as error:
        raise _mismatch_error(_case_name(sizes), error.message, hint) from error


def _worst_error(signature: Signature, runs: Sequence[Run], hint: str) -> float:
    """Return the largest relative L2 error, or raise an error for the first output that is out of tolerance."""
    tallies = [ErrorTally(spec.name) for spec in signature.outputs]
    for run in runs:
        for tally, expected in zip(tallies, run.expected, strict=True):
            tally.add(_case_name(run.sizes), expected, run.actual[tally.name], run.sizes.get("batch"))
    results = [tally.judge(TOLERANCE) for tally in tallies]
    for result in results:
        if not result.passed:
            raise _mismatch_error(result.worst_case, f"in '{result.name}', {result.problem}.", hint)
    return max(result.relative_l2 or 0.0 for result in results)


def _correct_output_shapes(model: ir.Model, runs: Sequence[Run]) -> None:
    """Make dynamic any output axis that is stated as fixed and had another size in the runs, and name the unnamed.

    torch 2.13 states the traced length for a recurrent layer's outputs, though the graph takes any.
    """
    corrected = False
    for output in model.graph.outputs:
        stated = list(output.shape or ())
        observed: list[int | str | ir.SymbolicDim | None] = list(stated)
        for index, stated_size in enumerate(stated):
            sizes = [run.actual[output.name or ""].shape[index] for run in runs]
            if isinstance(stated_size, int) and set(sizes) != {stated_size}:
                observed[index] = _input_axis_with_sizes(sizes, runs)
            elif _has_no_name(stated_size):
                followed = _input_axis_with_sizes(sizes, runs) if len(set(sizes)) > 1 else None
                observed[index] = followed or f"{output.name}_{index}"
        if observed != stated:
            output.shape = ir.Shape(observed)
            corrected = True
    if corrected:
        _infer_inner_shapes_afresh(model)


def _has_no_name(axis: int | ir.SymbolicDim) -> bool:
    return not isinstance(axis, int) and (axis.value is None or is_unnamed(str(axis)))


def _input_axis_with_sizes(sizes: list[int], runs: Sequence[Run]) -> str | None:
    for axis in runs[0].sizes:
        if [run.sizes[axis] for run in runs] == sizes:
            return axis
    return None


def _infer_inner_shapes_afresh(model: ir.Model) -> None:
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
    infer_shapes(model)


def _case_name(sizes: Sizes) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in sizes.items()) or "new values"


def _mismatch_error(case: str | None, problem: str, hint: str) -> CheckFailedError:
    message = f"The exported graph does not match PyTorch at {case}: {problem} Nothing was written."
    return CheckFailedError(message, hint)
