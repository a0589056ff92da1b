"""Finds and names the tensors in whatever a module returns."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from modelgym_cli.errors import InputError
from modelgym_cli.export.job import Tensors


def named_tensors(result: Any, names: Sequence[str] | None = None) -> Tensors:
    """Return the tensors in a module's result, under `names` or else named after their keys and positions.

    For example, `{"sum": a, "parts": (b, c)}` gives `sum`, `parts_0` and `parts_1`.
    """
    tensors: Tensors = {}
    for name, tensor in _flatten(result, ""):
        unique_name = f"{name}_{len(tensors)}" if name in tensors else name
        tensors[unique_name] = tensor
    if not tensors:
        raise InputError(f"The model returns {type(result).__name__}, with no tensor in it.", "Return tensors.")
    if names is None:
        return tensors
    if len(set(names)) != len(tensors):
        raise InputError(
            f"output_names has {len(set(names))} different names for {len(tensors)} outputs.", "Give one for each."
        )
    return dict(zip(names, tensors.values(), strict=True))


def _flatten(result: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(result, torch.Tensor):
        yield name or "output", result
        return
    for key, child in _children(result, is_outermost=not name).items():
        yield from _flatten(child, f"{name}_{key}" if name else str(key))


def _children(container: Any, is_outermost: bool) -> Mapping[Any, Any]:
    """Return the items of a dict, a dataclass, a named tuple or a sequence. Anything else has none."""
    if isinstance(container, Mapping):
        return container
    if dataclasses.is_dataclass(container):
        return {field.name: getattr(container, field.name) for field in dataclasses.fields(container)}
    if not isinstance(container, tuple | list):
        return {}
    if field_names := getattr(container, "_fields", None):
        return dict(zip(field_names, container, strict=True))
    prefix = "output_" if is_outermost else ""
    return {f"{prefix}{index}": child for index, child in enumerate(container)}
