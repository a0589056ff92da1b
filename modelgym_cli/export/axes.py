"""Decides, before tracing, which axes of a job's inputs are dynamic."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from modelgym_cli.errors import InputError, ToolError
from modelgym_cli.export.job import Axes, ExportJob, Tensors, height_position
from modelgym_cli.tensors.axes import with_sums
from modelgym_cli.tensors.signature import AxisLimit

_log = logging.getLogger(__name__)


def guess_axes(examples: Tensors, dynamic_image_size: bool) -> Axes:
    """Guess the batch, sequence and image axes from the examples' shapes, for a module that states none.

    An axis taken for the sequence may count features instead. `choose_dynamic_axes` finds that out.
    """
    axes: Axes = {name: {} for name in examples}
    batched = {name: tensor for name, tensor in examples.items() if tensor.ndim}
    if not batched:
        return axes
    batch = len(next(iter(batched.values())))
    length = _sequence_length(batched)
    image_size = _image_size(batched) if dynamic_image_size else None
    for name, tensor in batched.items():
        if len(tensor) != batch:
            continue
        axes[name][0] = "batch"
        height = height_position(tensor)
        if tensor.ndim > 2 and tensor.shape[height : height + 2] == image_size:
            axes[name] |= {height: "height", height + 1: "width"}
        elif tensor.ndim in (2, 3) and tensor.shape[1] == length > 1:
            axes[name][1] = "sequence"
    return axes


def _sequence_length(examples: Tensors) -> int:
    """Return the length of the first input that could be a sequence, preferring token ids to floats."""
    sequences = [tensor for tensor in examples.values() if tensor.ndim in (2, 3)]
    sequences.sort(key=torch.is_floating_point)
    return sequences[0].shape[1] if sequences else 0


def _image_size(examples: Tensors) -> torch.Size | None:
    return next((tensor.shape[height_position(tensor) :][:2] for tensor in examples.values() if tensor.ndim > 3), None)


def choose_dynamic_axes(job: ExportJob, dynamic_batch: bool, dynamic_seq: bool) -> tuple[Axes, Tensors]:
    """Return the axes to make dynamic, and the examples resized for tracing."""
    fixed = set()
    if not dynamic_batch:
        fixed.add("batch")
    if not dynamic_seq:
        fixed |= {"sequence", "encoder_sequence"}
    if conflict := min(fixed & job.stated_axes.keys(), default=None):
        flag = "--no-dynamic-batch" if conflict == "batch" else "--no-dynamic-seq"
        raise InputError(f"The axis '{conflict}' is stated as dynamic, and {flag} fixes it.", "Drop one of the two.")
    sizes = axis_sizes(job.examples, job.axes)
    if "batch" in sizes and dynamic_batch and _has_outputs_for_each_sample(job, sizes):
        fixed.add("batch")
    # torch.export takes any axis of size 1 for a constant.
    for axis in sizes.keys() & {"batch", *job.stated_axes} - fixed:
        sizes[axis] = max(sizes[axis], 2)
    if "batch" in sizes and "batch" not in fixed:
        job = _with_working_batch_axis(job, sizes)
    elif "batch" in sizes and job.task:
        # A Hugging Face model's examples are made up, so their batch size is not the user's choice.
        sizes["batch"] = 1
    for axis in job.stated_axes.keys() - {"batch"}:
        if not _runs_at_another_size(job, sizes, axis):
            raise fixed_axis_error(axis)
    if "sequence" in sizes and dynamic_seq and not _runs_at_another_size(job, sizes, "sequence"):
        fixed.add("sequence")
        _warn_of_fixed_sequence(job, sizes["sequence"])
    return _without_fixed_axes(job.axes, fixed, sizes), resized_examples(job, sizes)


def axis_sizes(examples: Tensors, axes: Axes) -> dict[str, int]:
    """Return the size that each named axis has in the examples."""
    sizes = {}
    for name, input_axes in axes.items():
        for index, axis in input_axes.items():
            sizes[axis] = examples[name].shape[index]
    return sizes


def _has_outputs_for_each_sample(job: ExportJob, sizes: Mapping[str, int]) -> bool:
    """Return whether a guessed batch must be fixed, because a larger one gives more outputs, as in a detector."""
    if not job.has_guessed_axes or "batch" in job.stated_axes:
        return False
    with suppress(Exception):  # The model's own code, which may raise anything.
        larger = resized_examples(job, {**sizes, "batch": sizes["batch"] + 1})
        if len(job.run(larger)) != len(job.run(job.examples)):
            _log.warning(
                "The model returns separate tensors for each sample, so its batch is fixed at %d.", sizes["batch"]
            )
            return True
    return False


def _with_working_batch_axis(job: ExportJob, sizes: Mapping[str, int]) -> ExportJob:
    """Return the job with a batch axis that PyTorch lets vary, or raise an error if it has none."""
    if _runs_at_another_size(job, sizes, "batch"):
        return job
    # Beside a batch of 1, a single number such as a temperature looks like one for each sample.
    axes = {name: input_axes if job.examples[name].numel() > 1 else {} for name, input_axes in job.axes.items()}
    job = replace(job, axes=axes)
    if any(axes.values()) and _runs_at_another_size(job, sizes, "batch"):
        return job
    raise fixed_batch_error()


def _warn_of_fixed_sequence(job: ExportJob, length: int) -> None:
    # In floats the second axis often counts features, so a fixed size is no surprise there.
    token_inputs = [name for name, tensor in job.examples.items() if not tensor.is_floating_point()]
    if any("sequence" in job.axes[name].values() for name in token_inputs):
        _log.warning("The model fails in PyTorch at other lengths, so its sequence is fixed at %d.", length)


def _without_fixed_axes(axes: Axes, fixed: set[str], sizes: Mapping[str, int]) -> Axes:
    """Drop the fixed axes, and write their sizes into sums: `past_sequence + sequence` -> `past_sequence + 1`."""

    def with_sizes(axis: str) -> str:
        return " + ".join(str(sizes[term]) if term in fixed else term for term in axis.split(" + "))

    dynamic: Axes = {}
    for name, input_axes in axes.items():
        dynamic[name] = {index: with_sizes(axis) for index, axis in input_axes.items() if axis not in fixed}
    return dynamic


def resized_examples(job: ExportJob, sizes: Mapping[str, int]) -> Tensors:
    """Cut or repeat the examples along each named axis, so that they keep valid values."""
    sizes = with_sums(sizes)
    tensors = dict(job.examples)
    for name, input_axes in job.axes.items():
        for index, axis in input_axes.items():
            positions = torch.arange(sizes[axis]) % tensors[name].shape[index]
            tensors[name] = tensors[name].index_select(index, positions)
    return tensors


def _runs_at_another_size(job: ExportJob, sizes: Mapping[str, int], axis: str) -> bool:
    """Try other sizes in PyTorch itself, since torch.export 2.13 can leave an axis dynamic that a weight fixes."""
    limit = job.limits.get(axis, AxisLimit())
    candidates = [sizes[axis] + limit.multiple, sizes[axis] * 2]
    if axis != "batch":
        candidates.append(sizes[axis] // 2)
    if limit.multiple > 1 or limit.max == sizes[axis]:
        candidates.append(sizes[axis] - limit.multiple)
    for size in candidates:
        with suppress(Exception):  # The model's own code, which may raise anything.
            job.run(resized_examples(job, {**sizes, axis: max(size, 1)}))
            return True
    return False


def fixed_axis_error(axis: str) -> ToolError:
    """Return the error for an axis that the user stated as dynamic, and that has only one size."""
    return ToolError(
        f"The model works at only one size of the axis '{axis}', so it cannot be dynamic.",
        "Check the axis's position, which counts from 0. Or look for a weight or a reshape of that literal size.",
    )


def fixed_batch_error() -> ToolError:
    """Return the error for a model that was asked for a dynamic batch and cannot have one."""
    return ToolError(
        "The model's code fixes the batch size, so that axis cannot be dynamic.",
        "Look for a reshape to a literal size, or len(x) in place of x.shape[0]. "
        "Or export with --no-dynamic-batch (dynamic_batch=False).",
    )
