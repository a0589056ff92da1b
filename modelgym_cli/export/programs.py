"""Prepares a `.pt2` archive, which holds a `torch.export` program, for export."""

import os
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from modelgym_cli.errors import InputError, first_line
from modelgym_cli.export.job import Axes, ExportJob, Tensors
from modelgym_cli.export.modules import observed_ranges
from modelgym_cli.export.outputs import named_tensors
from modelgym_cli.export.symbols import upper_bound
from modelgym_cli.files.inputs import read_head
from modelgym_cli.tensors.signature import AxisLimit


def job_for_program(path: Path) -> ExportJob:
    """Return a job whose dynamic axes are those of the archive."""
    program = _load(path)
    if not program.example_inputs:
        raise InputError(f"{path} holds no example inputs.", "Save it again without clearing example_inputs.")
    values, layout = pytree.tree_flatten(program.example_inputs)
    names = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    leaves = dict(zip(names, values, strict=True))
    examples = {name: leaf.cpu() for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    axes, limits = _dynamic_axes(program, examples)

    def call(module: torch.nn.Module, inputs: Tensors) -> Tensors:
        arguments, keywords = pytree.tree_unflatten([inputs.get(name, leaf) for name, leaf in leaves.items()], layout)
        return named_tensors(module(*arguments, **keywords))

    return ExportJob(
        module=program.module(),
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


def _dynamic_axes(program: Any, examples: Tensors) -> tuple[Axes, dict[str, AxisLimit]]:
    """Name each of the program's symbolic sizes, and return the named axes with their limits."""
    nodes = {node.name: node for node in program.graph.nodes}
    max_sizes = {str(symbol): upper_bound(bounds) for symbol, bounds in program.range_constraints.items()}
    names_by_symbol: dict[str, str] = {}
    axes: Axes = {name: {} for name in examples}
    limits = {}
    for name, example in examples.items():
        for index, size in enumerate(nodes[name].meta["val"].shape):
            if isinstance(size, int):
                continue
            symbol = str(size)
            if symbol not in names_by_symbol:
                names_by_symbol[symbol] = _axis_name(name, index, example.ndim, taken=names_by_symbol.values())
            axis = names_by_symbol[symbol]
            axes[name][index] = axis
            default = None if axis == "batch" else example.shape[index]
            limits[axis] = AxisLimit(max=max_sizes.get(symbol), default=default)
    return axes, limits


def _axis_name(input_name: str, index: int, rank: int, taken: Collection[str]) -> str:
    """Return the usual name for an axis at this position, unless another axis has it already."""
    usual = ("batch", "channels", "height", "width") if rank == 4 else ("batch", "sequence")
    if index < len(usual) and usual[index] not in taken:
        return usual[index]
    return f"{input_name}_{index}"
