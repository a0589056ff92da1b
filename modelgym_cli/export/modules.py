"""Prepares a user's own module for export."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from modelgym_cli.errors import InputError, choices_hint, first_line
from modelgym_cli.export.axes import likely_axes
from modelgym_cli.export.job import ExportJob, Tensors, image_limit, named_tensors
from modelgym_cli.tensors.signature import AxisLimit, ValueRange

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@contextmanager
def job_for_module(
    module: torch.nn.Module,
    input_shape: Sequence[int] | None,
    dummy_inputs: Any,
    output_names: Sequence[str] | None,
    dynamic_image_size: bool,
) -> Iterator[ExportJob]:
    if not isinstance(module, torch.nn.Module):
        raise InputError(
            f"The model is a {type(module).__name__}, not a torch.nn.Module.",
            "For a Hub id or a folder, use OnnxExporter.from_huggingface.",
        )
    if (input_shape is None) == (dummy_inputs is None):
        raise InputError(
            "An export needs one example: input_shape or dummy_inputs, not both.",
            "Such as input_shape=(1, 3, 224, 224), or dummy_inputs={'input_ids': ids}.",
        )
    with for_inference(module) as prepared:
        candidates = [dummy_inputs] if input_shape is None else _made_up_examples(prepared, input_shape)
        failures = []
        for example in candidates:
            job = _job(prepared, example, output_names, input_shape is None, dynamic_image_size)
            try:
                job.run(job.examples)
            except InputError:
                raise
            except Exception as error:  # The user's own forward, which may raise anything.
                failures.append(error)
            else:
                yield job
                return
        raise InputError(
            f"The module does not run on the example in PyTorch: {first_line(failures[0])}",
            "Pass dummy_inputs that it accepts, as a dict by argument name.",
        ) from failures[0]


@contextmanager
def for_inference(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """In eval mode, and in fp32 on the CPU so that the reference can run."""
    tensors = list(itertools.chain(module.parameters(), module.buffers()))
    if any(t.device.type != "cpu" or t.dtype in (torch.float16, torch.bfloat16) for t in tensors):
        module = copy.deepcopy(module).cpu().float()
    modes = {part: part.training for part in module.modules()}
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # nn.TransformerEncoder's fast path, which no trace takes, gives other values under the padding.
        torch.backends.mha.set_fastpath_enabled(False)
        # A module from a torch.export archive has its mode built in, and refuses to change it.
        with suppress(NotImplementedError):
            module.eval()
        yield module
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
        for part, training in modes.items():
            part.training = training


def _made_up_examples(module: torch.nn.Module, shape: Sequence[int]) -> list[torch.Tensor]:
    """Token ids first where the module has an embedding, else floats."""
    if not shape or not all(isinstance(size, int) and size > 0 for size in shape):
        raise InputError(f"input_shape is {shape!r}.", "Give positive sizes, such as (1, 3, 224, 224).")
    generator = torch.Generator().manual_seed(0)
    dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    floats = torch.randn(tuple(shape), generator=generator, dtype=dtype)
    tables = [part.num_embeddings for part in module.modules() if isinstance(part, torch.nn.Embedding)]
    return [torch.randint(min(tables), tuple(shape), generator=generator), floats] if tables else [floats]


def _job(
    module: torch.nn.Module, example: Any, output_names: Sequence[str] | None, is_real: bool, dynamic_image_size: bool
) -> ExportJob:
    parameters = inspect.signature(module.forward).parameters
    by_name = isinstance(example, Mapping)
    if by_name:
        arguments = dict(example)
        if not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
            for name in arguments.keys() - parameters.keys():
                raise InputError(
                    f"The module's forward has no argument '{name}'.",
                    choices_hint(name, parameters, "Arguments"),
                )
    else:
        values = list(example) if isinstance(example, tuple | list) else [example]
        names = [name for name, each in parameters.items() if each.kind in _POSITIONAL]
        names += [f"input_{index}" for index in range(len(names), len(values))]
        arguments = dict(zip(names, values, strict=False))
    # A tensor inside a list or a dict is an input too, and must not be traced as a constant.
    paths, layout = pytree.tree_flatten_with_path(arguments)
    leaves = {"_".join(map(_step_name, path)): leaf for path, leaf in paths}
    examples = {name: _on_cpu(leaf) for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor | np.ndarray)}
    if not examples or len(leaves) < len(paths):
        raise InputError(
            "dummy_inputs holds no tensor, or two of one name.", "Give a tensor for each input of the model."
        )

    def call(model: torch.nn.Module, inputs: Tensors) -> Tensors:
        given = pytree.tree_unflatten([inputs.get(name, leaf) for name, leaf in leaves.items()], layout)
        return named_tensors(model(**given) if by_name else model(*given.values()), output_names)

    axes = likely_axes(examples, dynamic_image_size)
    limits = {
        axis: AxisLimit(default=size) if axis == "sequence" else image_limit(size)
        for name, each in axes.items()
        for index, axis in each.items()
        if axis != "batch" and (size := examples[name].shape[index])
    }
    source = f"{type(module).__module__}.{type(module).__qualname__}"
    ranges = seen_ranges(examples) if is_real else {}
    return ExportJob(module, call, examples, source, axes=axes, limits=limits, value_ranges=ranges)


def _step_name(step: Any) -> str:
    return str(next(getattr(step, field) for field in ("key", "idx", "name") if hasattr(step, field)))


def seen_ranges(examples: Tensors) -> dict[str, ValueRange]:
    return {name: found for name, tensor in examples.items() if (found := _seen_range(tensor))}


def _on_cpu(value: Any) -> torch.Tensor:
    # A copy, since torch.export takes one tensor passed twice for a single input.
    tensor = torch.as_tensor(value).detach().cpu().clone()
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _seen_range(example: torch.Tensor) -> ValueRange | None:
    """Integers are trusted as far as the example went. Floats only if it suggests they must be positive."""
    if example.numel() == 0 or example.dtype == torch.bool:
        return None
    low, high = example.min().item(), example.max().item()
    if example.is_floating_point() and not 0 <= low < high:
        return None
    return ValueRange(low, high)
