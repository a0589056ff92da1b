"""What was measured to rewrite a graph, and what the rewrite did. The manifest keeps both."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from modelgym_cli.compat.python import Self
from modelgym_cli.files.json_records import from_record

# These compute nothing in a float type, so a report's `nodes` leaves them out.
UNCOUNTED_OPS = frozenset({"Cast", "DequantizeLinear", "QuantizeLinear", "Shape", "Size"})


@dataclass(frozen=True)
class Measurements:
    """Everything a rewrite took from data, so that `verify` can repeat it without that data."""

    peaks: Mapping[str, float] = field(default_factory=dict)
    """The amax (largest magnitude) of each tensor that came near a 16-bit type's limits."""
    scales: Mapping[str, float] = field(default_factory=dict)
    """amax / 127 of each tensor to quantize, after any smoothing."""
    smoothing: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Each channel's divisor, in quarter powers of 2."""
    harmful: Mapping[str, float] = field(default_factory=dict)
    """The sensitive tensors, which stay in float, each with the output error that quantizing it alone caused."""
    widened: tuple[str, ...] = ()
    """The nodes, as the speed rewrites leave them, that stay in fp32 because 16 bits changed the outputs."""

    def to_json(self) -> dict[str, Any]:
        """Return the record that a manifest holds."""
        return asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Read a `record` that `to_json` returned."""
        return from_record(record, cls)


@dataclass(frozen=True)
class SdkCapabilities:
    """Which kinds of layer an SDK runs correctly. The defaults are those that NVIDIA documents."""

    int8_conv: bool = True
    """Conv layers in INT8."""
    fp8_conv: bool = True
    """Conv layers in FP8."""
    per_channel_matmul: bool = True
    """INT8 activations times weights with one fp16 scale for each channel."""
    bf16_conv_transpose: bool = True
    """ConvTranspose layers in bf16."""
    no_fp16: tuple[str, ...] = ()
    """The operators that it cannot build in fp16. 'LSTM with sequence_lens' means only those with that input."""
    no_bf16: tuple[str, ...] = ()
    """The same for bf16."""
    cast_into_recurrent: bool = True
    """An fp32 GRU, LSTM or RNN that reads a Cast from 16 bits."""
    fp32_attention: bool = True
    """The Attention operator in fp32."""
    fitted_gelu: bool = False
    """The fitted GELU is known to be faster than erf, and so is the default."""
    repairs: tuple[str, ...] = ()
    """The names of the repair rules that it needs."""

    def unsupported_in(self, precision: str) -> tuple[str, ...]:
        """Return the operators that the SDK cannot build in `precision`, which is 'fp16' or 'bf16'."""
        if precision == "fp16":
            return self.no_fp16
        return self.no_bf16 if self.bf16_conv_transpose else (*self.no_bf16, "ConvTranspose")


@dataclass(frozen=True)
class FloatLayer:
    """A MatMul or Conv layer that computes in float in a quantized build."""

    name: str
    """The node's name."""
    op: str
    """Its ONNX operator."""
    weights_quantized: bool
    """Whether its weights are stored in 8 bits all the same."""
    reason: str
    """Why it was not quantized."""


@dataclass(frozen=True)
class QuantizationReport:
    """How much of a model was quantized. A weight layer is a MatMul or Conv layer that has weights."""

    type: str
    """The 8-bit type: 'int8' or 'fp8'."""
    products: int
    """How many weight layers the model has."""
    quantized: int
    """How many of them have both inputs in 8 bits."""
    share: float
    """Those layers' share of all weight layers' MACs, at the profile's opt shape."""
    weights_only_share: float
    """The share of MACs in layers that have only their weights in 8 bits."""
    smoothed: int
    """How many activations were smoothed before they were quantized."""
    left: tuple[FloatLayer, ...]
    """The weight layers that compute in float."""

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Read the record that a manifest holds."""
        return from_record(record, cls)


@dataclass(frozen=True)
class KeptNode:
    """A node that runs in a wider type than was asked for."""

    name: str
    """The node's name."""
    op: str
    """Its ONNX operator."""
    type: str
    """The type that it runs in."""
    reason: str
    """Why it needs that type."""


@dataclass(frozen=True)
class SpeedRewrite:
    """What one speed pass did to the graph."""

    name: str
    """The pass's name."""
    applied: int
    """In how many places it changed the graph."""
    declined: Mapping[str, int] = field(default_factory=dict)
    """In how many places it found its pattern and left it, by reason."""
    max_error: float | None = None
    """The most by which it changes a value, before rounding. None for a pass that keeps the function."""


@dataclass(frozen=True)
class Repair:
    """What one repair rule did to the graph."""

    name: str
    """The rule's name."""
    nodes: tuple[str, ...]
    """The names of the nodes that it replaced."""
    declined: Mapping[str, str] = field(default_factory=dict)
    """The nodes that fit its pattern and that it left, by name, each with the reason."""
    error: float | None = None
    """The largest relative L2 error of its results against the source's. None if they were not compared, or only
    together with an inexact rule's, which then has the error."""
    limit: float | None = None
    """The error that it is allowed. None for a rule that keeps the function."""


@dataclass(frozen=True)
class PrecisionReport:
    """What precision the graph really got."""

    effective: str
    """The narrowest type that the graph computes in."""
    nodes: Mapping[str, int]
    """How many nodes compute in each float type. Casts are not counted."""
    kept: tuple[KeptNode, ...] = ()
    """The nodes that run in a wider type than was asked for."""
    notes: tuple[str, ...] = ()
    """Remarks on the rewrite, for the user."""
    quantization: QuantizationReport | None = None
    """How much was quantized. None for a graph that is all float."""
    rewrites: tuple[SpeedRewrite, ...] = ()
    """What each speed pass did."""
    attention: int = 0
    """How many attention blocks the graph has."""
    repairs: tuple[Repair, ...] = ()
    """What each repair rule did."""

    def to_json(self) -> dict[str, Any]:
        """Return the record that a manifest holds."""
        return asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Read a `record` that `to_json` returned."""
        return from_record(record, cls)
