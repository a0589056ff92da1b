"""Reads the value that `--freeze` gives an input, and holds samples to it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import InputError, listing
from modelgym_cli.tensors.feeds import Array, Feed, conform
from modelgym_cli.tensors.signature import TensorSpec

_BOOLS = {"true": 1, "false": 0}


def frozen_value(text: str, spec: TensorSpec) -> Array:
    """Return the array that text such as 'true', '16000' or '640,480' stands for. One number fills a fixed shape."""
    takes = f"'{spec.name}' is {spec.dtype} {spec.shape_text()}."
    refusal = f"Cannot use --freeze {spec.name}={text}."
    try:
        any_shape = TensorSpec(spec.name, spec.dtype, None)
        flat = conform({spec.name: _numbers(text)}, [any_shape], round_floats=True)[spec.name]
    except (ValueError, TypeError):
        kind = "true or false" if spec.dtype == "bool" else "numbers of that type, with commas between them"
        raise InputError(refusal, f"{takes} Give {kind}.") from None
    if spec.shape is None:
        return flat.reshape(()) if flat.size == 1 else flat
    sizes = [axis for axis in spec.shape if isinstance(axis, int)]
    if len(sizes) < len(spec.shape):
        if len(spec.shape) > 1:
            raise InputError(refusal, f"{takes} Only a vector or an input of a fixed shape can be a constant.")
        return flat
    if flat.size not in (1, math.prod(sizes)):
        raise InputError(refusal, f"{takes} Give one value, or one for each element.")
    return np.resize(flat, sizes)


def _numbers(text: str) -> Array:
    return np.array([_number(word) for word in text.split(",")])


def _number(word: str) -> int | float:
    if word in _BOOLS:
        return _BOOLS[word]
    return int(word) if word.lstrip("+-").isdigit() else float(word)


@dataclass(frozen=True, kw_only=True)
class RemovedInputs:
    """The inputs that a model had before it was frozen or cut, and that its samples may still hold."""

    specs: tuple[TensorSpec, ...] = ()
    among: tuple[TensorSpec, ...] = ()
    """All of the file's inputs, in order, for samples that are told apart by position."""
    frozen: Mapping[str, Array] = field(default_factory=dict)
    """The values of those that became constants. The others were left unused."""

    @classmethod
    def frozen_at(cls, texts: Mapping[str, str]) -> Self:
        """Return the frozen inputs as a manifest has them, without their types. Fractions are taken to be fp32."""
        values = {name: _numbers(text) for name, text in texts.items()}
        rounded = {name: value.astype(np.float32) for name, value in values.items() if value.dtype.kind == "f"}
        return cls(frozen=values | rounded)

    def check(self, sample: Mapping[str, Any]) -> None:
        """Refuse a sample, or a stack of them, in which a frozen input has another value."""
        for name, value in self.frozen.items():
            if name in sample and not _repeats(np.asarray(sample[name]), value):
                raise InputError(
                    f"The input '{name}' is frozen at {listing(value.flat)}, and the samples give it another value.",
                    "Leave it out of the samples, or --freeze it at their value.",
                )

    def taken_from(self, sample: Mapping[str, Any]) -> Feed:
        """Check a sample, and return it without these inputs."""
        self.check(sample)
        names = {spec.name for spec in self.specs}
        return {name: array for name, array in sample.items() if name not in names}


def _repeats(given: Array, value: Array) -> bool:
    """Return whether an array is the value, once or several times."""
    if given.dtype.kind in "OSU" or not given.size or given.size % value.size:
        return False
    # NumPy saves float64 by default, which the model would get rounded.
    if value.dtype.kind in "fV":
        given = given.astype(value.dtype)
    return bool(np.all(given.reshape(-1, value.size) == value.ravel()))
