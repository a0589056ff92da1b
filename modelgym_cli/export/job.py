"""One module, ready to trace, wherever it came from."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from modelgym_cli.errors import InputError
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.tensors.signature import AxisLimit, Signature, ValueRange

Tensors = dict[str, torch.Tensor]
# The axes that may vary, as {input: {position: name}}.
Axes = dict[str, dict[int, str]]
# Networks halve an image five times, and many take only sizes that allow it.
IMAGE_STEP = 32

# Lets code outside this folder name the type without importing PyTorch.
TorchModule = torch.nn.Module


@dataclass(frozen=True)
class ExportJob:
    module: torch.nn.Module
    call: Callable[[torch.nn.Module, Tensors], Tensors]
    """Runs the module on named inputs, and names its outputs."""
    examples: Tensors
    source: str
    revision: str | None = None
    task: str | None = None
    component: str | None = None
    axes: Axes = field(default_factory=dict)
    limits: Mapping[str, AxisLimit] = field(default_factory=dict)
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)
    """What the source knows of valid values. The graph's own tables win over it."""
    missing_weights: tuple[str, ...] = ()
    """Those that the checkpoint lacks, whether or not this job uses them."""
    write_processor: Callable[[Path], object] | None = None

    def run(self, inputs: Tensors) -> Tensors:
        with torch.no_grad():
            return self.call(self.module, inputs)

    def signature(self, model: ir.Model) -> Signature:
        """The exported graph's signature, with what the source knows added."""
        found = read_signature(model)
        known = {spec.name: self.value_ranges[spec.name] for spec in found.inputs if spec.name in self.value_ranges}
        return dataclasses.replace(found, value_ranges={**known, **found.value_ranges})


def image_limit(usual: int) -> AxisLimit:
    return AxisLimit(min(IMAGE_STEP, usual), None, usual, 2 * usual)


def named_tensors(result: Any, names: Sequence[str] | None = None) -> Tensors:
    """The tensors in whatever a module returned, named by their keys and positions."""
    found: Tensors = {}
    for name, tensor in _flatten(result, ""):
        found[f"{name}_{len(found)}" if name in found else name] = tensor
    if not found:
        raise InputError(f"The model returns {type(result).__name__}, with no tensor in it.", "Return tensors.")
    if names is None:
        return found
    if len(set(names)) != len(found):
        raise InputError(
            f"output_names has {len(set(names))} different names for {len(found)} outputs.",
            "Give one for each.",
        )
    return dict(zip(names, found.values(), strict=True))


def _flatten(result: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    parts: Mapping[Any, Any] = {}
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping):
        parts = result
    elif dataclasses.is_dataclass(result):
        parts = {each.name: getattr(result, each.name) for each in dataclasses.fields(result)}
    elif isinstance(result, tuple | list):
        keys = getattr(result, "_fields", None) or [i if name else f"output_{i}" for i in range(len(result))]
        parts = dict(zip(keys, result, strict=True))
    for key, part in parts.items():
        yield from _flatten(part, f"{name}_{key}" if name else str(key))
