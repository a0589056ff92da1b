"""Prepares a `.pt2` archive, which holds a `torch.export` program, for export."""

import logging
import os
import zipfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from modelgym_cli.errors import InputError, first_line
from modelgym_cli.export.job import Axes, ExportJob, Tensors, height_position, usual_limit
from modelgym_cli.export.modules import HALF_TYPES, cpu_copy, observed_ranges
from modelgym_cli.export.outputs import named_tensors
from modelgym_cli.export.symbols import upper_bound
from modelgym_cli.files.inputs import read_head
from modelgym_cli.tensors.signature import AxisLimit

_log = logging.getLogger(__name__)


def job_for_program(path: Path) -> ExportJob:
    """Return a job whose dynamic axes are those of the archive."""
    program = _load(path)
    if not program.example_inputs:
        raise InputError(f"{path} holds no example inputs.", "Save it again without clearing example_inputs.")
    values, layout = pytree.tree_flatten(program.example_inputs)
    names = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    leaves = dict(zip(names, values, strict=True))
    examples = {name: cpu_copy(leaf) for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    axes, limits = _dynamic_axes(program, examples)

    def call(module: torch.nn.Module, inputs: Tensors) -> Tensors:
        arguments, keywords = pytree.tree_unflatten([inputs.get(name, leaf) for name, leaf in leaves.items()], layout)
        return named_tensors(module(*arguments, **keywords))

    return ExportJob(
        module=_in_fp32(program.module()),
        call=call,
        examples=examples,
        source=path.name,
        axes=axes,
        limits=limits,
        value_ranges=observed_ranges(examples),
    )


def _load(path: Path) -> Any:
    read_head(path, "program")
    hint = "Make one with torch.export.save(torch.export.export(module, example), 'model.pt2')."
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a torch.export archive, or is cut short.", hint)
    try:
        # torch would otherwise fall back to unpickling anything in the archive.
        with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
            return torch.export.load(path)
    except Exception as error:  # It raises whatever its parsers do.
        raise InputError(f"PyTorch {torch.__version__} cannot load {path}: {first_line(error)}", hint) from error


def _in_fp32(module: torch.nn.Module) -> torch.nn.Module:
    """Widen the module in place. Its graph names 16-bit types too, in casts and assertions, and holds constants."""

    def widened(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF_TYPES else value

    for layer in module.modules():
        # Not `module.float()`: an archive's weights are views, whose bases would keep their type.
        weights = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
        for name, value in [*weights, *vars(layer).items()]:
            if isinstance(value, torch.Tensor) and value.dtype in HALF_TYPES:
                wide = value.detach().float()
                setattr(layer, name, torch.nn.Parameter(wide) if isinstance(value, torch.nn.Parameter) else wide)
        if isinstance(layer, torch.fx.GraphModule):
            for node in layer.graph.nodes:
                node.args = tuple(map(widened, node.args))
                node.kwargs = {key: widened(value) for key, value in node.kwargs.items()}
            layer.recompile()
    return module


def _dynamic_axes(program: Any, examples: Tensors) -> tuple[Axes, dict[str, AxisLimit]]:
    """Name each of the program's symbolic sizes, and return the named axes with their limits."""
    nodes = {node.name: node for node in program.graph.nodes}
    constraints = {str(size): bounds for size, bounds in program.range_constraints.items()}
    names_by_size: dict[str, str] = {}
    axes: Axes = {name: {} for name in examples}
    limits = {}
    for name, example in examples.items():
        for index, size in enumerate(nodes[name].meta["val"].shape):
            if isinstance(size, int):
                continue
            # A size is a symbol, or a formula such as `32*h` or `n + 1`.
            offset, term = size.node.expr.as_coeff_Add()
            multiple = int(term.as_coeff_Mul()[0])
            if offset % multiple:
                _log.warning("Axis %d of '%s' is %s, which is no plain multiple, so it is fixed.", index, name, size)
                continue
            if str(size) not in names_by_size:
                names_by_size[str(size)] = _axis_name(name, index, example, taken=names_by_size.values())
            axis = axes[name][index] = names_by_size[str(size)]
            limit = replace(usual_limit(axis, example, index), multiple=multiple)
            limits[axis] = _within(limit, constraints.get(str(size)))
    return axes, limits


def _within(limit: AxisLimit, bounds: Any) -> AxisLimit:
    """Return the limit with the program's own bounds. If they have a maximum, `build` covers all of them."""
    # A lower bound of 2 only reflects torch.export's own assumption.
    if bounds is not None and bounds.lower > 2:
        limit = replace(limit, min=int(bounds.lower))
    if bounds is not None and (largest := upper_bound(bounds)):
        limit = replace(limit, max=largest, default_max=None)
    return replace(limit, min=limit.at_least(limit.min))


def _axis_name(input_name: str, index: int, example: torch.Tensor, taken: Collection[str]) -> str:
    """Return the usual name for an axis at this position, unless another axis has it already."""
    usual = ["batch", "sequence"]
    if example.ndim == 4:
        usual = ["batch", "height", "width"]
        usual.insert(1 if height_position(example) == 2 else 3, "channels")
    if index < len(usual) and usual[index] not in taken:
        return usual[index]
    return f"{input_name}_{index}"
