"""Describes one module that is ready to trace, wherever it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from modelgym_cli.data.synthetic import is_channels_last
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.settings.dynamic_axes import DynamicAxis
from modelgym_cli.tensors.signature import AxisLimit, Signature, ValueRange

Tensors = dict[str, torch.Tensor]
# The axes that may vary, as {input: {position: name}}.
Axes = dict[str, dict[int, str]]
# Runs a module on named inputs, and names its outputs.
Call = Callable[[Any, Tensors], Tensors]
# Lets code outside this folder name the type without importing PyTorch.
TorchModule = torch.nn.Module

# Networks halve an image five times, and many take only sizes that allow it.
IMAGE_STEP = 32


@dataclass(frozen=True, kw_only=True)
class ExportJob:
    """A module, how to call it, and example inputs: all that one ONNX file is made from."""

    module: torch.nn.Module
    call: Call
    examples: Tensors
    source: str
    """The model's name, for messages and the file's metadata."""
    revision: str | None = None
    task: str | None = None
    component: str | None = None
    axes: Axes = field(default_factory=dict)
    limits: Mapping[str, AxisLimit] = field(default_factory=dict)
    has_guessed_axes: bool = False
    """Whether the axes come from the examples' shapes alone."""
    stated_axes: Mapping[str, DynamicAxis] = field(default_factory=dict)
    """The axes that the user asked for, by name. They are met or refused."""
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)
    """The valid values that the source knows of. What the graph's own embedding tables say takes precedence."""
    missing_weights: tuple[str, ...] = ()
    """The weights that the checkpoint lacks, whether or not this job uses them."""
    write_processor: Callable[[Path], object] | None = None
    """Saves the tokenizer or processor into a folder."""

    def run(self, inputs: Tensors) -> Tensors:
        """Run the module in PyTorch, without gradients."""
        with torch.no_grad():
            return self.call(self.module, inputs)

    def signature(self, model: ir.Model) -> Signature:
        """Return the exported graph's signature, with the value ranges that only the source knows."""
        detected = read_signature(model)
        known = {spec.name: self.value_ranges[spec.name] for spec in detected.inputs if spec.name in self.value_ranges}
        return replace(detected, value_ranges={**known, **detected.value_ranges})


def axis_names(axes: Axes) -> set[str]:
    """Return the names of all the inputs' dynamic axes."""
    names: set[str] = set()
    for input_axes in axes.values():
        names.update(input_axes.values())
    return names


def height_position(images: torch.Tensor) -> int:
    """Return the position of a batch of images' height, which the width follows. The channels may be first or last."""
    return images.ndim - (3 if is_channels_last(tuple(images.shape)) else 2)


def usual_limit(axis: str, example: torch.Tensor, position: int) -> AxisLimit:
    """Return the limit of an axis of which only an example is known. `build` tunes for that size, except in a batch."""
    if axis == "batch":
        return AxisLimit()
    is_image_edge = example.ndim > 3 and position - height_position(example) in (0, 1)
    if is_image_edge or axis in ("height", "width"):
        return image_limit(example.shape[position])
    return AxisLimit(default=example.shape[position])


def image_limit(usual: int) -> AxisLimit:
    """Return the limit of a dynamic height or width, which is built for up to twice its usual size."""
    return AxisLimit(min=min(IMAGE_STEP, usual), default=usual, default_max=2 * usual)
