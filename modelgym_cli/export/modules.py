"""Prepares a user's own module for export."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from modelgym_cli.errors import InputError, choices_hint, first_line
from modelgym_cli.export.axes import guess_axes
from modelgym_cli.export.job import Axes, ExportJob, Tensors, usual_limit
from modelgym_cli.export.outputs import named_tensors
from modelgym_cli.tensors.signature import AxisLimit, ValueRange

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
HALF_TYPES = (torch.float16, torch.bfloat16)


@contextmanager
def job_for_module(
    module: torch.nn.Module,
    *,
    input_shape: Sequence[int] | None = None,
    dummy_inputs: Any = None,
    output_names: Sequence[str] | None = None,
    dynamic_image_size: bool = False,
) -> Iterator[ExportJob]:
    """Yield a job for the module, and restore its mode afterwards. The arguments are `OnnxExporter.export`'s."""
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
        candidates = [dummy_inputs] if input_shape is None else _generated_examples(prepared, input_shape)
        job = _first_that_runs([_job(prepared, example, output_names, dynamic_image_size) for example in candidates])
        # Only the user's own example says anything of which values are valid.
        if input_shape is None:
            job = replace(job, value_ranges=observed_ranges(job.examples))
        yield job


@contextmanager
def for_inference(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield the module in eval mode. If it is in 16 bits or on a GPU, yield an fp32 copy on the CPU instead."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    if any(tensor.device.type != "cpu" or tensor.dtype in HALF_TYPES for tensor in tensors):
        module = copy.deepcopy(module).cpu().float()
    was_training = {layer: layer.training for layer in module.modules()}
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # nn.TransformerEncoder's fast path, which no trace takes, gives other values under the padding.
        torch.backends.mha.set_fastpath_enabled(False)
        # A module from a torch.export archive has its mode built in, and refuses to change it.
        with suppress(NotImplementedError):
            module.eval()
        yield module
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for layer, training in was_training.items():
            layer.training = training


def observed_ranges(examples: Tensors) -> dict[str, ValueRange]:
    """Return the values that real examples suggest are valid.

    Integers are trusted as far as the example goes, except pixels, which may be any. Floats are limited only if it
    suggests that they must be positive.
    """
    ranges = {}
    for name, tensor in examples.items():
        is_pixels = tensor.dtype == torch.uint8 and tensor.ndim > 3 and "mask" not in name.lower()
        if tensor.numel() == 0 or tensor.dtype == torch.bool or is_pixels:
            continue
        low = tensor.min().item()
        high = tensor.max().item()
        if not tensor.is_floating_point() or 0 <= low < high:
            ranges[name] = ValueRange(low, high)
    return ranges


def _generated_examples(module: torch.nn.Module, shape: Sequence[int]) -> list[torch.Tensor]:
    """Return the examples to try in turn: token ids if the module has an embedding, and then floats."""
    if not shape or not all(isinstance(size, int) and size > 0 for size in shape):
        raise InputError(f"input_shape is {shape!r}.", "Give positive sizes, such as (1, 3, 224, 224).")
    generator = torch.Generator().manual_seed(0)
    dtype = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)
    floats = torch.randn(tuple(shape), generator=generator, dtype=dtype)
    vocabulary_sizes = [layer.num_embeddings for layer in module.modules() if isinstance(layer, torch.nn.Embedding)]
    if not vocabulary_sizes:
        return [floats]
    ids = torch.randint(min(vocabulary_sizes), tuple(shape), generator=generator)
    return [ids, floats]


def _first_that_runs(jobs: Sequence[ExportJob]) -> ExportJob:
    failures = []
    for job in jobs:
        try:
            job.run(job.examples)
        except InputError:
            raise
        except Exception as error:  # The user's own forward, which may raise anything.
            failures.append(error)
        else:
            return job
    raise InputError(
        f"The module does not run on the example in PyTorch: {first_line(failures[0])}",
        "Pass dummy_inputs that it accepts, as a dict by argument name.",
    ) from failures[0]


def _job(
    module: torch.nn.Module, example: Any, output_names: Sequence[str] | None, dynamic_image_size: bool
) -> ExportJob:
    by_keyword = isinstance(example, Mapping)
    arguments = _keyword_arguments(module, example) if by_keyword else _positional_arguments(module, example)
    # A tensor inside a list or a dict is an input too, and must not be traced as a constant.
    paths, layout = pytree.tree_flatten_with_path(arguments)
    leaves = {_leaf_name(path): leaf for path, leaf in paths}
    examples = {name: cpu_copy(leaf) for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor | np.ndarray)}
    if not examples or len(leaves) < len(paths):
        raise InputError(
            "dummy_inputs holds no tensor, or two of one name.", "Give a tensor for each input of the model."
        )

    def call(model: torch.nn.Module, inputs: Tensors) -> Tensors:
        given = pytree.tree_unflatten([inputs.get(name, leaf) for name, leaf in leaves.items()], layout)
        result = model(**given) if by_keyword else model(*given.values())
        return named_tensors(result, output_names)

    axes = guess_axes(examples, dynamic_image_size)
    source = f"{type(module).__module__}.{type(module).__qualname__}"
    return ExportJob(
        module=module,
        call=call,
        examples=examples,
        source=source,
        axes=axes,
        limits=_limits(examples, axes),
        has_guessed_axes=True,
    )


def _keyword_arguments(module: torch.nn.Module, example: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(module.forward).parameters
    takes_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    unknown = [name for name in example if name not in parameters]
    if unknown and not takes_any_keyword:
        raise InputError(
            f"The module's forward has no argument '{unknown[0]}'.", choices_hint(unknown[0], parameters, "Arguments")
        )
    return dict(example)


def _positional_arguments(module: torch.nn.Module, example: Any) -> dict[str, Any]:
    """Name each value after the parameter that it fills, or `input_N` where it goes into `*args`."""
    values = list(example) if isinstance(example, tuple | list) else [example]
    parameters = inspect.signature(module.forward).parameters
    names = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
    names += [f"input_{index}" for index in range(len(names), len(values))]
    return dict(zip(names, values, strict=False))


def _leaf_name(path: Sequence[Any]) -> str:
    """Join the keys, indices and attributes that lead to a value: `levels[0]` is named `levels_0`."""
    words = []
    for step in path:
        attribute = next(name for name in ("key", "idx", "name") if hasattr(step, name))
        words.append(str(getattr(step, attribute)))
    return "_".join(words)


def cpu_copy(value: Any) -> torch.Tensor:
    """Return a tensor or an array as an example: on the CPU, and in fp32 if it is in 16 bits."""
    # It is always a copy, since torch.export takes one tensor passed twice for a single input.
    tensor = torch.as_tensor(value).detach().cpu().clone()
    return tensor.float() if tensor.dtype in HALF_TYPES else tensor


def _limits(examples: Tensors, axes: Axes) -> dict[str, AxisLimit]:
    limits = {}
    for name, input_axes in axes.items():
        for position, axis in input_axes.items():
            limits[axis] = usual_limit(axis, examples[name], position)
    return limits
