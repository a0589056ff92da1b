"""Which axes of a job's inputs are dynamic, what they are called, and which sizes they may take."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch

from modelgym_cli.errors import ToolError
from modelgym_cli.export.job import Axes, ExportJob, Tensors
from modelgym_cli.graph.editing import all_values
from modelgym_cli.tensors.profiles import with_sums
from modelgym_cli.tensors.signature import AxisLimit

_log = logging.getLogger(__name__)


def likely_axes(examples: Tensors, dynamic_image_size: bool) -> Axes:
    """For a module that says nothing of its axes. A second axis may turn out to count features, not positions."""
    batched = [tensor for tensor in examples.values() if tensor.ndim]
    sequences = sorted((t for t in batched if t.ndim in (2, 3)), key=lambda t: t.is_floating_point())
    images = [tensor for tensor in batched if tensor.ndim > 3 and dynamic_image_size]
    axes: Axes = {name: {} for name in examples}
    for name, tensor in examples.items():
        if tensor.ndim and len(tensor) == len(batched[0]):
            axes[name][0] = "batch"
            if images and tensor.ndim > 2 and tensor.shape[-2:] == images[0].shape[-2:]:
                axes[name] |= {tensor.ndim - 2: "height", tensor.ndim - 1: "width"}
            elif tensor.ndim in (2, 3) and tensor.shape[1] == sequences[0].shape[1] > 1:
                axes[name][1] = "sequence"
    return axes


def settle_axes(job: ExportJob, dynamic_batch: bool, dynamic_seq: bool) -> tuple[Axes, Tensors]:
    """The axes to make dynamic, and the examples to trace."""
    fixed = {"batch"} if not dynamic_batch else set()
    fixed |= {"sequence", "encoder_sequence"} if not dynamic_seq else set()
    sizes = _sizes(job.examples, job.axes)
    if "batch" in sizes and (dynamic_batch or job.task):
        # torch.export takes any axis of size 1 for a constant.
        sizes["batch"] = max(sizes["batch"], 2) if dynamic_batch else 1
    if "batch" in sizes.keys() - fixed and not _takes_another_size(job, sizes, "batch"):
        # Beside a batch of 1, a single number such as a temperature looks like one for each sample.
        job = replace(
            job, axes={name: each if job.examples[name].numel() > 1 else {} for name, each in job.axes.items()}
        )
        if not any(job.axes.values()) or not _takes_another_size(job, sizes, "batch"):
            raise fixed_batch()
    if "sequence" in sizes.keys() - fixed and not _takes_another_size(job, sizes, "sequence"):
        fixed.add("sequence")
        if any("sequence" in job.axes[name].values() and not t.is_floating_point() for name, t in job.examples.items()):
            _log.warning(
                "The model fails in PyTorch at other lengths, so its sequence is fixed at %d.", sizes["sequence"]
            )

    def settled(axis: str) -> str:
        return " + ".join(str(sizes[term]) if term in fixed else term for term in axis.split(" + "))

    axes = {name: {i: settled(a) for i, a in each.items() if a not in fixed} for name, each in job.axes.items()}
    return axes, _resized(job, sizes)


def _sizes(examples: Tensors, axes: Axes) -> dict[str, int]:
    return {axis: examples[name].shape[index] for name, each in axes.items() for index, axis in each.items()}


def _resized(job: ExportJob, sizes: Mapping[str, int]) -> Tensors:
    tensors, sizes = dict(job.examples), with_sums(sizes)
    for name, each in job.axes.items():
        for index, axis in each.items():
            tensors[name] = tensors[name].index_select(index, torch.arange(sizes[axis]) % tensors[name].shape[index])
    return tensors


def _takes_another_size(job: ExportJob, sizes: Mapping[str, int], axis: str) -> bool:
    """Asked of PyTorch itself, since torch.export 2.13 can leave an axis dynamic that a weight fixes."""
    for other in (sizes[axis] + 1, sizes[axis] * 2, *([sizes[axis] // 2] if axis != "batch" else [])):
        with suppress(Exception):  # The model's own code, which may raise anything.
            job.run(_resized(job, {**sizes, axis: max(other, 1)}))
            return True
    return False


def fixed_batch() -> ToolError:
    return ToolError(
        "The model's code fixes the batch size, so that axis cannot be dynamic.",
        "Look for a reshape to a literal size, or len(x) in place of x.shape[0]. "
        "Or export with --no-dynamic-batch (dynamic_batch=False).",
    )


def name_axes(
    model: ir.Model, axes: Axes, constraints: Mapping[Any, Any], known: Mapping[str, AxisLimit]
) -> dict[str, AxisLimit]:
    """Replace torch's symbols, such as s18, and read the limits that the trace found for them."""
    names: dict[str, str] = {}
    for value in model.graph.inputs:
        for index, name in axes[value.name or ""].items():
            if value.shape is not None and not isinstance(axis := value.shape[index], int):
                names[str(axis)] = name
    frozen = {name for each in axes.values() for name in each.values()} - set(names.values())
    if "batch" in frozen:
        raise fixed_batch()
    for name in sorted(frozen - {"sequence"}):
        _log.warning("The model's code fixes the axis '%s', so it is not dynamic.", name)

    def renamed(axis: str) -> str:
        return names.get(axis) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), axis)

    for value in all_values(model):
        if value.shape is not None:
            value.shape = ir.Shape(a if isinstance(a, int) or a.value is None else renamed(str(a)) for a in value.shape)
    for value in model.graph.outputs:
        if value.shape is not None:
            # What a stack of convolutions makes of a length is no name to show anyone.
            value.shape = ir.Shape(f"{value.name}_{i}" if "(" in str(a) else a for i, a in enumerate(value.shape))
    limits = {name: known.get(name, AxisLimit()) for name in names.values()}
    for symbol, allowed in constraints.items():
        if name := names.get(str(symbol), ""):
            limit = limits[name]
            # A lower bound of 2 only reflects the trace's own assumption. The comparison tries less.
            low = int(allowed.lower) if allowed.lower > 2 and "+" not in name else 0
            highs = [size for size in (limit.max, int(allowed.upper) if allowed.upper.is_Integer else None) if size]
            limits[name] = replace(limit, min=max(low, limit.min), max=min(highs, default=None))
    return limits
