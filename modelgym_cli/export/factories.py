"""Loads a module from `file.py:factory`, a user's function that returns it with example inputs."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from modelgym_cli.errors import InputError, MissingDependencyError, choices_hint, first_line
from modelgym_cli.files.inputs import read_head


@contextmanager
def call_factory(file: Path, name: str | None) -> Iterator[tuple[torch.nn.Module, Any]]:
    """Yield the module and the example that the function returns. The file's folder stays importable meanwhile."""
    read_head(file, "Python file")
    folder = str(file.absolute().parent)
    sys.path.insert(0, folder)
    try:
        with _explaining_errors(file), torch.random.fork_rng(devices=[]):
            # The seed makes a module with fresh weights export to the same file each time.
            torch.manual_seed(0)
            factory = _load_function(file, name or "")
            result = factory()
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not isinstance(result[0], torch.nn.Module):
            raise InputError(
                f"{file}:{name} returned a {type(result).__name__}.",
                "Return (module, example), where the example is a tensor, a tuple, or a dict by argument name.",
            )
        module, example = result
        yield module, example
    finally:
        sys.path.remove(folder)


def _load_function(file: Path, name: str) -> Any:
    namespace = runpy.run_path(str(file), run_name=file.stem)
    if callable(namespace.get(name)):
        return namespace[name]
    functions = [key for key, value in namespace.items() if inspect.isfunction(value)]
    problem = f"{file} has no function '{name}'." if name else f"{file} needs a function's name after it."
    raise InputError(problem, f"Write {file}:NAME. {choices_hint(name, functions, 'Its functions')}")


@contextmanager
def _explaining_errors(file: Path) -> Iterator[None]:
    """Turn whatever the user's file raises into an error that gives its line."""
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise MissingDependencyError(f"{file} cannot import: {first_line(error)}", "Install it with pip.") from error
    except (Exception, SystemExit) as error:  # The user's own code, which may raise anything.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}:{lines[-1]}" if lines else str(file)
        raise InputError(f"{place} raised {type(error).__name__}: {first_line(error)}", "Fix it there.") from error
