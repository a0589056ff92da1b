"""Loads the function that a user names as `file.py:function`."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modelgym_cli.errors import InputError, MissingDependencyError, choices_hint, first_line
from modelgym_cli.files.inputs import read_head


@contextmanager
def importing_beside(file: Path) -> Iterator[None]:
    """Let a Python file, which must exist, import the modules in its folder."""
    read_head(file, "Python file")
    folder = str(file.absolute().parent)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def load_function(file: Path, name: str) -> Any:
    """Run the file, and return the function of this name that it defines."""
    namespace = runpy.run_path(str(file), run_name=file.stem)
    if callable(namespace.get(name)):
        return namespace[name]
    functions = [key for key, value in namespace.items() if inspect.isfunction(value)]
    problem = f"{file} has no function '{name}'." if name else f"{file} needs a function's name after it."
    raise InputError(problem, f"Write {file}:NAME. {choices_hint(name, functions, 'Its functions')}")


@contextmanager
def explaining_errors(file: Path) -> Iterator[None]:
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
