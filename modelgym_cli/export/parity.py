"""Proves the exported graph against PyTorch, on padded inputs at shapes that were not traced."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch

from modelgym_cli.cpu.session import CpuSession
from modelgym_cli.data.synthetic import generate
from modelgym_cli.errors import CheckFailedError, InputError, first_line
from modelgym_cli.export.job import IMAGE_STEP, ExportJob
from modelgym_cli.graph.checking import infer_shapes
from modelgym_cli.graph.io.saving import temporary_onnx_file
from modelgym_cli.metrics.tensor_error import ErrorTally
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import with_sums
from modelgym_cli.tensors.signature import AxisLimit, Signature

_log = logging.getLogger(__name__)

# Both sides are fp32 on a CPU. Right exports of trained models differ by 1e-5 or less.
_LIMIT = 1e-3
_IMAGE_AXES = frozenset({"height", "width"})


def check_parity(
    job: ExportJob, model: ir.Model, limits: Mapping[str, AxisLimit]
) -> tuple[float, dict[str, AxisLimit]]:
    """Returns the worst error, and the limits with the least sequence length that really works."""
    signature = job.signature(model)
    with temporary_onnx_file(model) as path:
        reference = CpuSession(path)
    limits = dict(limits)
    traced = {
        axis: job.examples[spec.name].shape[index]
        for spec in signature.inputs
        for index, axis in spec.dynamic_axes().items()
    }
    for axis in [axis for axis in traced if axis in limits and axis != "batch" and "+" not in axis]:
        limits[axis] = _working_sizes(job, signature, limits[axis], axis, {**traced, "batch": 1})
    other = with_sums({axis: _other_size(axis, size, limits.get(axis, AxisLimit())) for axis, size in traced.items()})
    least = with_sums({axis: limits.get(axis, AxisLimit(size)).min for axis, size in traced.items()})
    tallies = [ErrorTally(spec.name) for spec in signature.outputs]
    seen = []
    for sizes in (other, least):
        case = ", ".join(f"{axis}={size}" for axis, size in sizes.items()) or "new values"
        feed = _feed(signature, sizes)
        try:
            expected, actual = _run_torch(job, feed), reference.run(feed)
        except InputError as error:
            raise _mismatch(case, error.message) from error
        seen.append((sizes, {name: array.shape for name, array in actual.items()}))
        for tally, array in zip(tallies, expected, strict=True):
            tally.add(case, array, actual[tally.name], sizes.get("batch"))
    _correct_output_shapes(model, seen)
    if traced.keys() & _IMAGE_AXES:
        _warn_of_odd_sizes(job, signature, reference, other)
    results = [tally.judge(_LIMIT) for tally in tallies]
    for result in results:
        if not result.passed:
            raise _mismatch(result.worst_case, f"in '{result.name}', {result.problem}.")
    return max(result.relative_l2 or 0.0 for result in results), limits


def _correct_output_shapes(model: ir.Model, runs: Sequence[tuple[Mapping[str, int], Mapping[str, Shape]]]) -> None:
    """torch 2.13 states the traced length for a recurrent layer's outputs, though the graph takes any."""
    corrected = False
    for output in model.graph.outputs:
        for index, stated in enumerate(output.shape or ()):
            sizes = [shapes[output.name or ""][index] for _, shapes in runs]
            if output.shape is not None and isinstance(stated, int) and set(sizes) != {stated}:
                names = (axis for axis in runs[0][0] if [given[axis] for given, _ in runs] == sizes)
                output.shape = ir.Shape([*output.shape[:index], next(names, None), *output.shape[index + 1 :]])
                corrected = True
    if corrected:
        for value in (value for node in model.graph for value in node.outputs if not value.is_graph_output()):
            value.shape = None
        infer_shapes(model)


def _mismatch(case: str | None, problem: str) -> CheckFailedError:
    return CheckFailedError(
        f"The exported graph does not match PyTorch at {case}: {problem} Nothing was written.",
        "The trace may have frozen a size, or the model may be random or need particular inputs. "
        "Try --no-dynamic-seq or --no-dynamic-batch, or give real samples as dummy_inputs.",
    )


def _other_size(axis: str, traced: int, limit: AxisLimit) -> int:
    wanted: tuple[int, ...] = (3, 5) if axis == "batch" else (traced * 3 // 4 | 1, traced + 1)
    if axis in _IMAGE_AXES:
        wanted = (traced + IMAGE_STEP, traced - IMAGE_STEP)
    allowed = (size for size in wanted if size != traced and limit.min <= size <= (limit.max or size))
    return next(allowed, traced)


def _working_sizes(
    job: ExportJob, signature: Signature, limit: AxisLimit, axis: str, traced: Mapping[str, int]
) -> AxisLimit:
    """A convolution or a pooling step may need several positions."""
    size = limit.min
    while size < traced[axis]:
        with suppress(InputError):
            if all(np.isfinite(array).all() for array in _run_torch(job, _feed(signature, {**traced, axis: size}))):
                break
        size += IMAGE_STEP if axis in _IMAGE_AXES else max(1, size // 8)
    return replace(limit, min=min(size, traced[axis]))


def _warn_of_odd_sizes(job: ExportJob, signature: Signature, reference: CpuSession, sizes: Mapping[str, int]) -> None:
    """A model may pad such an image behind a branch, which a trace cannot follow."""
    feed = _feed(signature, {axis: size + 5 * (axis in _IMAGE_AXES) for axis, size in sizes.items()})
    tally = ErrorTally("")
    with suppress(InputError):
        for expected, actual in zip(_run_torch(job, feed), reference.run(feed).values(), strict=True):
            tally.add("", expected, actual, None)
        if not tally.judge(_LIMIT).passed:
            _log.warning("The graph differs from PyTorch unless image sizes change in steps of %d.", IMAGE_STEP)


def _feed(signature: Signature, sizes: Mapping[str, int]) -> Feed:
    sizes = with_sums(sizes)
    shapes = {
        spec.name: tuple(axis if isinstance(axis, int) else sizes.get(axis or "", 1) for axis in spec.axes)
        for spec in signature.inputs
    }
    # Drawn like any other input here: the source's own example says which values are valid.
    inputs = tuple(replace(spec, holds_shape=False) for spec in signature.inputs)
    return generate(replace(signature, inputs=inputs), shapes, np.random.default_rng(0))


def _run_torch(job: ExportJob, feed: Feed) -> list[np.ndarray]:
    inputs = {**job.examples, **{name: torch.from_numpy(array.copy()) for name, array in feed.items()}}
    try:
        return [tensor.numpy() for tensor in job.run(inputs).values()]
    except Exception as error:  # The model's own code, which may raise anything.
        raise InputError(f"PyTorch itself fails there: {first_line(error)}") from error
