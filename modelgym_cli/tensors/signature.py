"""Describes a model's inputs and outputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from modelgym_cli.compat.python import Self
from modelgym_cli.files.json_records import from_record

# A size, the name of a dynamic axis, or None for a dynamic axis without a name.
Axis = int | str | None
# What exporters and hand-edited files put on every dynamic axis alike, so that it does not make two of them equal.
_NO_NAME = re.compile(r"[?*_.-]*|-1|none|null|unk|unknown|undefined|any|dyn|dynamic", re.IGNORECASE)


def axis_named(stated: int | str | None) -> Axis:
    """Return the axis that a file states. Some exporters write a dynamic axis as -1, or name every one '?'."""
    if isinstance(stated, int):
        return None if stated < 0 else stated
    return None if stated is None or _NO_NAME.fullmatch(stated.strip()) else stated


@dataclass(frozen=True)
class TensorSpec:
    """The name, type and shape of one input or output."""

    name: str
    """The tensor's name in the model."""
    dtype: str
    """NumPy's name for the type."""
    shape: tuple[Axis, ...] | None
    """Each axis as a size, a dynamic axis's name, or None if it has neither. None where even the rank is unknown."""
    holds_shape: bool = False
    """True for an input whose values decide the shapes of other tensors. JSON has it only where it is true."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The shape, or no axes where the rank is unknown."""
        return self.shape or ()

    @property
    def is_float(self) -> bool:
        """Whether the type is floating point, of any width."""
        return "float" in self.dtype

    def axis_name(self, index: int) -> str:
        """Return what flags and messages call the dynamic axis at `index`, even if the file leaves it unnamed."""
        axis = self.axes[index]
        return axis if isinstance(axis, str) else f"{self.name}[{index}]"

    def dynamic_axes(self) -> dict[int, str]:
        """Return the name of each dynamic axis, by its index."""
        return {index: self.axis_name(index) for index, axis in enumerate(self.axes) if not isinstance(axis, int)}

    def shape_text(self) -> str:
        """Return the shape as messages show it, such as `[batch, 3, ?]`."""
        if self.shape is None:
            return "unknown"
        return "[" + ", ".join("?" if axis is None else str(axis) for axis in self.shape) + "]"

    def to_json(self) -> dict[str, Any]:
        """Return the spec as manifests and `--json` hold it."""
        shape = None if self.shape is None else list(self.shape)
        record: dict[str, Any] = {"name": self.name, "dtype": self.dtype, "shape": shape}
        if self.holds_shape:
            record["holds_shape"] = True
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Read a `record` that `to_json` returned."""
        return from_record(record, cls)


@dataclass(frozen=True)
class AxisLimit:
    """The sizes that a model allows on one axis."""

    min: int = 1
    """The smallest size."""
    max: int | None = None
    """The largest size, if there is one."""
    default: int | None = None
    """The size to tune for when no flag gives one."""
    default_max: int | None = None
    """The largest size to build for when no flag gives one."""
    multiple: int = 1
    """Every size must be a multiple of this."""

    def __post_init__(self) -> None:
        if self.multiple < 1:
            raise ValueError(f"An axis cannot have a multiple of {self.multiple}.")

    def __str__(self) -> str:
        span = f"{self.min} or more" if self.max is None else f"{self.min} to {self.max}"
        return span if self.multiple == 1 else f"{span}, in multiples of {self.multiple}"

    def admits(self, size: int) -> bool:
        """Return whether the axis may have this size.

        Args:
            size: The size to test.
        """
        return self.at_least(size) == size

    def at_least(self, size: int) -> int:
        """Return the first allowed size from this one upwards, or the largest if there is none.

        Args:
            size: The size to round up.
        """
        return self.at_most(size + -size % self.multiple)

    def at_most(self, size: int) -> int:
        """Return the first allowed size from this one downwards, or the smallest if there is none.

        Args:
            size: The size to round down.
        """
        capped = size if self.max is None else min(size, self.max)
        return max(capped - capped % self.multiple, self.min + -self.min % self.multiple)

    def nearest(self, size: int) -> int:
        """Return the allowed size that is closest to this one. Of two, it is the larger.

        Args:
            size: The size to round.
        """
        return self.at_most(size + self.multiple // 2)

    def nearest_text(self, size: int) -> str:
        """Return the allowed sizes on either side of this one for a message, such as `224 or 256`.

        Args:
            size: A size that is not allowed.
        """
        return " or ".join(map(str, sorted({self.at_most(size), self.at_least(size)})))


@dataclass(frozen=True)
class ValueRange:
    """The values that an input may hold, both ends included."""

    low: int | float
    """The smallest value. It is a whole number for an integer input."""
    high: int | float
    """The largest value."""
    is_mask: bool = False
    """True for a mask that is 1 at real positions and 0 at hidden ones."""


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs, and what is known of the sizes and values that it accepts."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    axis_limits: Mapping[str, AxisLimit] = field(default_factory=dict)
    """The limits of dynamic axes, by axis name."""
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)
    """The valid values of inputs, by input name."""
    audio_axes: frozenset[str] = frozenset()
    """The dynamic axes that count a waveform's samples, for which no default size makes sense."""
    axis_aliases: Mapping[str, str] = field(default_factory=dict)
    """What the file calls each axis that is taken to have no name, such as '?'. Flags may call it that too."""

    def limit_of(self, axis: str) -> AxisLimit:
        """Return the sizes that a dynamic axis allows. One with no known limit allows any."""
        return self.axis_limits.get(axis, AxisLimit(min=0))

    @property
    def padding_mask(self) -> TensorSpec | None:
        """The input that marks real tokens with 1 and padding with 0."""
        for spec in self.inputs:
            values = self.value_ranges.get(spec.name)
            if values and values.is_mask and len(spec.axes) == 2:
                return spec
        return None
