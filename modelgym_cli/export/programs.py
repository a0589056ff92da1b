"""Sources that are programs: a `torch.export` archive, or a function that makes a module."""

import inspect
import os
import runpy
import sys
import traceback
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from modelgym_cli.errors import InputError, MissingDependencyError, choices_hint, first_line
from modelgym_cli.export.job import Axes, ExportJob, Tensors, named_tensors
from modelgym_cli.export.modules import seen_ranges
from modelgym_cli.files.inputs import read_head
from modelgym_cli.tensors.signature import AxisLimit

_RETURNS = "Return (module, example), where the example is a tensor, a tuple, or a dict by argument name."


@contextmanager
def call_factory(file: Path, name: str | None) -> Iterator[tuple[torch.nn.Module, Any]]:
    """Its folder stays importable while the module is in use."""
    read_head(file, "Python file")
    sys.path.insert(0, folder := str(file.absolute().parent))
    try:
        with _explained(file), torch.random.fork_rng(devices=[]):
            # Seeded, so that a module made with fresh weights exports to the same file each time.
            torch.manual_seed(0)
            found = runpy.run_path(str(file), run_name=file.stem)
            functions = [key for key, value in found.items() if inspect.isfunction(value)]
            if not callable(found.get(name or "")):
                raise InputError(
                    f"{file} has no function '{name}'." if name else f"{file} needs a function's name after it.",
                    f"Write {file}:NAME. {choices_hint(name or '', functions, 'Its functions')}",
                )
            made = found[name or ""]()
        if not isinstance(made, tuple | list) or len(made) != 2 or not isinstance(made[0], torch.nn.Module):
            raise InputError(f"{file}:{name} returned a {type(made).__name__}.", _RETURNS)
        yield made[0], made[1]
    finally:
        sys.path.remove(folder)


@contextmanager
def _explained(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise MissingDependencyError(f"{file} cannot import: {first_line(error)}", "Install it with pip.") from error
    except (Exception, SystemExit) as error:  # The user's own code, which may raise anything.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}:{lines[-1]}" if lines else str(file)
        raise InputError(f"{place} raised {type(error).__name__}: {first_line(error)}", "Mend it there.") from error


def job_for_program(path: Path) -> ExportJob:
    """The axes that are dynamic in the archive are dynamic in the ONNX file."""
    program = _load(path)
    if not program.example_inputs:
        raise InputError(f"{path} holds no example inputs.", "Save it again without clearing example_inputs.")
    leaves, layout = pytree.tree_flatten(program.example_inputs)
    nodes = {node.name: node for node in program.graph.nodes}
    kinds = [spec for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    names = [spec.arg.name for spec in kinds]
    examples = {name: leaf.cpu() for name, leaf in zip(names, leaves, strict=True) if isinstance(leaf, torch.Tensor)}
    axes, limits = _dynamic_axes({name: nodes[name].meta["val"] for name in examples}, examples, program)

    def call(module: torch.nn.Module, inputs: Tensors) -> Tensors:
        given = [inputs.get(name, leaf) for name, leaf in zip(names, leaves, strict=True)]
        arguments, keywords = pytree.tree_unflatten(given, layout)
        return named_tensors(module(*arguments, **keywords))

    return ExportJob(
        program.module(), call, examples, path.name, axes=axes, limits=limits, value_ranges=seen_ranges(examples)
    )


def _load(path: Path) -> Any:
    read_head(path, "program")
    again = "Make one with torch.export.save(torch.export.export(module, example), 'model.pt2')."
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a torch.export archive, or is cut short.", again)
    try:
        # torch would otherwise fall back to unpickling anything in the archive.
        with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
            return torch.export.load(path)
    except Exception as error:  # It raises whatever its parsers do.
        raise InputError(f"PyTorch {torch.__version__} cannot load {path}: {first_line(error)}", again) from error


def _dynamic_axes(traced: Tensors, examples: Tensors, program: Any) -> tuple[Axes, Mapping[str, AxisLimit]]:
    allowed = {str(symbol): bounds for symbol, bounds in program.range_constraints.items()}
    titles: dict[str, str] = {}
    axes: Axes = {name: {} for name in traced}
    limits: dict[str, AxisLimit] = {}
    for name, tensor in traced.items():
        usual = ("batch", "channels", "height", "width") if tensor.ndim == 4 else ("batch", "sequence")
        for index, size in enumerate(tensor.shape):
            if isinstance(size, int):
                continue
            is_free = index < len(usual) and usual[index] not in titles.values()
            axes[name][index] = title = titles.setdefault(str(size), usual[index] if is_free else f"{name}_{index}")
            upper = getattr(allowed.get(str(size)), "upper", None)
            most = int(upper) if upper is not None and upper.is_Integer else None
            limits[title] = AxisLimit(1, most, None if title == "batch" else examples[name].shape[index])
    return axes, limits
