"""What was measured to rewrite a graph, and what the rewrite did. The manifest keeps both."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Measurements:
    """Everything a rewrite took from data, so that `verify` can repeat it without that data."""

    peaks: Mapping[str, float] = field(default_factory=dict)
    """The largest magnitude seen, for the tensors that came near a 16-bit type's limits."""
    scales: Mapping[str, float] = field(default_factory=dict)
    """amax / 127 of each tensor to quantize, after any smoothing."""
    smoothing: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Each channel's divisor, in quarter powers of 2."""
    harmful: Mapping[str, float] = field(default_factory=dict)
    """Tensors left in float, each with the output error that rounding it alone caused."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(**record)


@dataclass(frozen=True)
class SdkCapabilities:
    """The forms that an SDK runs correctly. The defaults are those that NVIDIA documents."""

    int8_conv: bool = True
    fp8_conv: bool = True
    per_channel_matmul: bool = True
    """INT8 activations times weights with one fp16 scale for each channel."""
    bf16_conv_transpose: bool = True


@dataclass(frozen=True)
class FloatLayer:
    """A weight product that computes in float in an 8-bit build."""

    name: str
    op: str
    weights_quantized: bool
    reason: str


@dataclass(frozen=True)
class QuantizationReport:
    type: str
    products: int
    quantized: int
    """The products with both inputs in 8 bits."""
    share: float
    """Their share of all weight products' multiply-adds, at the profile's opt shape."""
    weights_only_share: float
    smoothed: int
    left: tuple[FloatLayer, ...]

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{**record, "left": tuple(FloatLayer(**each) for each in record["left"])})


@dataclass(frozen=True)
class KeptNode:
    """A node that runs in a wider type than was asked for."""

    name: str
    op: str
    type: str
    reason: str


@dataclass(frozen=True)
class SpeedRewrite:
    name: str
    applied: int
    """In how many places."""
    declined: Mapping[str, int] = field(default_factory=dict)
    """The places where its pattern was found and left, by reason."""


@dataclass(frozen=True)
class PrecisionReport:
    """What precision the graph really got."""

    effective: str
    """The narrowest type that the graph computes in."""
    nodes: Mapping[str, int]
    """How many nodes compute in each float type. Casts are not counted."""
    kept: tuple[KeptNode, ...] = ()
    notes: tuple[str, ...] = ()
    quantization: QuantizationReport | None = None
    rewrites: tuple[SpeedRewrite, ...] = ()
    attention: int = 0
    """How many attention blocks the graph has."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        kept = tuple(KeptNode(**node) for node in record["kept"])
        quantization = record["quantization"] and QuantizationReport.from_json(record["quantization"])
        rewrites = tuple(SpeedRewrite(**each) for each in record["rewrites"])
        notes = tuple(record["notes"])
        return cls(record["effective"], record["nodes"], kept, notes, quantization, rewrites, record["attention"])
