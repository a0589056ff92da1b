"""Checks the exported graph against PyTorch, on padded inputs at shapes that were not traced."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from modelgym_cli.cpu.session import CpuSession
from modelgym_cli.data.synthetic import generate
from modelgym_cli.errors import CheckFailedError, InputError, first_line
from modelgym_cli.export.axes import axis_sizes
from modelgym_cli.export.job import IMAGE_STEP, ExportJob
from modelgym_cli.graph.checking import infer_shapes
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.metrics.tensor_error import ErrorTally
from modelgym_cli.tensors.axes import with_sums
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import AxisLimit, Signature

_log = logging.getLogger(__name__)

# Both sides are fp32 on a CPU. Right exports of trained models differ by 1e-5 or less.
_TOLERANCE = 1e-3
_IMAGE_AXES = frozenset({"height", "width"})
# Adding this many pixels gives a size that is no multiple of IMAGE_STEP.
_ODD_PIXELS = 5

# The size of each dynamic axis, by name.
Sizes = Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Parity:
    """What the comparison with PyTorch found."""

    relative_l2: float
    """The worst error of any output."""
    limits: dict[str, AxisLimit]
    """The axes' limits, each with the smallest size that really works."""


@dataclass(frozen=True, kw_only=True)
class _Run:
    """The outputs of PyTorch and of ONNX Runtime for one set of inputs."""

    sizes: Sizes
    expected: list[Array]
    actual: Feed


def check_parity(job: ExportJob, model: ir.Model, limits: Mapping[str, AxisLimit]) -> Parity:
    """Compare the graph with PyTorch at a new shape and at the smallest one, and raise an error if they differ.

    Output shapes that the graph states wrongly are corrected in place.
    """
    signature = job.signature(model)
    with temporary_onnx_file(model) as path:
        session = CpuSession(path)
    example_sizes = axis_sizes(job.examples, {spec.name: spec.dynamic_axes() for spec in signature.inputs})
    limits = _with_working_minimums(job, signature, limits, example_sizes)
    new_sizes, smallest_sizes = {}, {}
    for axis, size in example_sizes.items():
        new_sizes[axis] = _another_size(axis, size, limits.get(axis, AxisLimit()))
        smallest_sizes[axis] = limits[axis].min if axis in limits else size
    runs = [_run_both(job, signature, session, with_sums(sizes)) for sizes in (new_sizes, smallest_sizes)]
    _correct_output_shapes(model, runs)
    if example_sizes.keys() & _IMAGE_AXES:
        _warn_of_odd_image_sizes(job, signature, session, runs[0].sizes)
    return Parity(relative_l2=_worst_error(signature, runs), limits=limits)


def _with_working_minimums(
    job: ExportJob, signature: Signature, limits: Mapping[str, AxisLimit], example_sizes: Sizes
) -> dict[str, AxisLimit]:
    """Raise each length's minimum until PyTorch runs, since a convolution or a pooling step needs several positions."""
    limits = dict(limits)
    for axis, example_size in example_sizes.items():
        if axis not in limits or axis == "batch" or "+" in axis:
            continue
        size = limits[axis].min
        while size < example_size and not _works_in_torch(job, signature, {**example_sizes, "batch": 1, axis: size}):
            size += IMAGE_STEP if axis in _IMAGE_AXES else max(1, size // 8)
        limits[axis] = replace(limits[axis], min=min(size, example_size))
    return limits


def _works_in_torch(job: ExportJob, signature: Signature, sizes: Sizes) -> bool:
    try:
        outputs = _run_torch(job, _generate_feed(signature, sizes))
    except InputError:
        return False
    return all(np.isfinite(array).all() for array in outputs)


def _another_size(axis: str, example_size: int, limit: AxisLimit) -> int:
    """Return a size within the limit that differs from the example's, if there is one."""
    if axis == "batch":
        candidates = [3, 5]
    elif axis in _IMAGE_AXES:
        candidates = [example_size + IMAGE_STEP, example_size - IMAGE_STEP]
    else:
        odd_and_shorter = (example_size * 3 // 4) | 1
        candidates = [odd_and_shorter, example_size + 1]
    for size in candidates:
        if size != example_size and limit.min <= size <= (limit.max or size):
            return size
    return example_size


def _run_both(job: ExportJob, signature: Signature, session: CpuSession, sizes: Sizes) -> _Run:
    feed = _generate_feed(signature, sizes)
    try:
        return _Run(sizes=sizes, expected=_run_torch(job, feed), actual=session.run(feed))
    except InputError as error:
        raise _mismatch_error(_case_name(sizes), error.message) from error


def _worst_error(signature: Signature, runs: Sequence[_Run]) -> float:
    """Return the largest relative L2 error, or raise an error for the first output that is out of tolerance."""
    tallies = [ErrorTally(spec.name) for spec in signature.outputs]
    for run in runs:
        for tally, expected in zip(tallies, run.expected, strict=True):
            tally.add(_case_name(run.sizes), expected, run.actual[tally.name], run.sizes.get("batch"))
    results = [tally.judge(_TOLERANCE) for tally in tallies]
    for result in results:
        if not result.passed:
            raise _mismatch_error(result.worst_case, f"in '{result.name}', {result.problem}.")
    return max(result.relative_l2 or 0.0 for result in results)


def _correct_output_shapes(model: ir.Model, runs: Sequence[_Run]) -> None:
    """Make dynamic any output axis that is stated as fixed and had another size in the runs.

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
        if observed != stated:
            output.shape = ir.Shape(observed)
            corrected = True
    if corrected:
        _infer_inner_shapes_afresh(model)


def _input_axis_with_sizes(sizes: list[int], runs: Sequence[_Run]) -> str | None:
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


def _warn_of_odd_image_sizes(job: ExportJob, signature: Signature, session: CpuSession, sizes: Sizes) -> None:
    """Try an odd size too, since a model may pad such an image behind a branch that a trace cannot follow."""
    odd_sizes = {axis: size + _ODD_PIXELS if axis in _IMAGE_AXES else size for axis, size in sizes.items()}
    feed = _generate_feed(signature, odd_sizes)
    tally = ErrorTally("")
    with suppress(InputError):
        for expected, actual in zip(_run_torch(job, feed), session.run(feed).values(), strict=True):
            tally.add("", expected, actual, None)
        if not tally.judge(_TOLERANCE).passed:
            _log.warning("The graph differs from PyTorch unless image sizes change in steps of %d.", IMAGE_STEP)


def _generate_feed(signature: Signature, sizes: Sizes) -> Feed:
    sizes = with_sums(sizes)
    shapes = {}
    for spec in signature.inputs:
        shapes[spec.name] = tuple(axis if isinstance(axis, int) else sizes.get(axis or "", 1) for axis in spec.axes)
    # An input that holds a shape is drawn like any other here: the source's own example says which values are valid.
    inputs = tuple(replace(spec, holds_shape=False) for spec in signature.inputs)
    return generate(replace(signature, inputs=inputs), shapes, np.random.default_rng(0))


def _run_torch(job: ExportJob, feed: Feed) -> list[Array]:
    # The examples stand in for the inputs that the graph dropped as unused.
    inputs = job.examples | {name: torch.from_numpy(array.copy()) for name, array in feed.items()}
    try:
        return [tensor.numpy() for tensor in job.run(inputs).values()]
    except Exception as error:  # The model's own code, which may raise anything.
        raise InputError(f"PyTorch itself fails there: {first_line(error)}") from error


def _case_name(sizes: Sizes) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in sizes.items()) or "new values"


def _mismatch_error(case: str | None, problem: str) -> CheckFailedError:
    return CheckFailedError(
        f"The exported graph does not match PyTorch at {case}: {problem} Nothing was written.",
        "The trace may have frozen a size, or the model may be random or need particular inputs. "
        "Try --no-dynamic-seq or --no-dynamic-batch, or give real samples as dummy_inputs.",
    )
