"""What goes into a model and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

# A size, the name of a dynamic axis, or None for a dynamic axis without a name.
Axis = int | str | None


def axis_named(stated: int | str | None) -> Axis:
    """Some exporters write a dynamic axis as -1, or name every one '?'."""
    is_unnamed = stated < 0 if isinstance(stated, int) else stated in ("", "?", "-1", "None")
    return None if is_unnamed else stated


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    """NumPy's name for the type."""
    shape: tuple[Axis, ...] | None
    """None where even the rank is unknown."""
    holds_shape: bool = False
    """True for an input whose values decide the shapes of other tensors."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.shape or ()

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def axis_name(self, index: int) -> str:
        """What flags and messages call a dynamic axis, also one that the file leaves unnamed."""
        axis = self.axes[index]
        return axis if isinstance(axis, str) else f"{self.name}[{index}]"

    def dynamic_axes(self) -> dict[int, str]:
        return {i: self.axis_name(i) for i, axis in enumerate(self.axes) if not isinstance(axis, int)}

    def shape_text(self) -> str:
        if self.shape is None:
            return "unknown"
        return "[" + ", ".join("?" if axis is None else str(axis) for axis in self.shape) + "]"

    def to_json(self) -> dict[str, Any]:
        shape = None if self.shape is None else list(self.shape)
        extra = {"holds_shape": True} if self.holds_shape else {}
        return {"name": self.name, "dtype": self.dtype, "shape": shape, **extra}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        shape = None if record["shape"] is None else tuple(record["shape"])
        return cls(record["name"], record["dtype"], shape, record.get("holds_shape", False))


@dataclass(frozen=True)
class AxisLimit:
    """The sizes that a model allows on one axis."""

    min: int = 1
    max: int | None = None
    default: int | None = None
    """The size to tune for when no flag gives one."""
    default_max: int | None = None
    """The largest size to build for when no flag gives one."""


@dataclass(frozen=True)
class ValueRange:
    """The values that an input may hold, both ends included."""

    low: float
    high: float
    is_mask: bool = False


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    axis_limits: Mapping[str, AxisLimit] = field(default_factory=dict)
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)

    @property
    def padding_mask(self) -> TensorSpec | None:
        """The input that marks real tokens with 1 and padding with 0."""
        masks = {name for name, values in self.value_ranges.items() if values.is_mask}
        return next((spec for spec in self.inputs if spec.name in masks and len(spec.axes) == 2), None)
