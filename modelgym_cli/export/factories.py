"""Loads a module from `file.py:factory`, a user's function that returns it with example inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from modelgym_cli.errors import InputError
from modelgym_cli.files.user_code import explaining_errors, importing_beside, load_function


@contextmanager
def call_factory(file: Path, name: str | None) -> Iterator[tuple[torch.nn.Module, Any]]:
    """Yield the module and the example that the function returns. The file's folder stays importable meanwhile."""
    with importing_beside(file):
        with explaining_errors(file), torch.random.fork_rng(devices=[]):
            # The seed makes a module with fresh weights export to the same file each time.
            torch.manual_seed(0)
            factory = load_function(file, name or "")
            result = factory()
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not isinstance(result[0], torch.nn.Module):
            raise InputError(
                f"{file}:{name} returned a {type(result).__name__}.",
                "Return (module, example), where the example is a tensor, a tuple, or a dict by argument name.",
            )
        module, example = result
        yield module, example
