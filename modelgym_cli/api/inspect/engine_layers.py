"""Reads an engine's layer records for what users ask: did attention fuse, is anything fp32, did Q/DQ fuse."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_FUSED_ATTENTION = re.compile(r"_mha_|fmha", re.IGNORECASE)
_LATER_PROFILE = re.compile(r"\[profile [1-9]")
_MATMUL_OR_CONV = re.compile(r"gemm|conv|correlation|matrixmultiply|fusion", re.IGNORECASE)
_QDQ_NODE = re.compile(r"QuantizeLinear|_Quantize", re.IGNORECASE)
_ONNX_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=\x1f|\x1e|\[ONNX|$)")
# A layer's name ends with its region and its number in it, as in _myl0_4.
_REGION = re.compile(r"_myl\d+_(?=\d+$)")
# TensorRT 10 gives a type inside a sentence, and later releases as one word.
_TYPES = {"8-bit": r"int8|fp8", "16-bit": r"half|fp16|bf16|bfloat", "fp32": r"float|fp32"}
# They order streams or work out shapes, and launch no kernel.
_BOOKKEEPING = frozenset({"signal", "wait", "shape_call", "NoOp", "Constant"})


@dataclass(frozen=True)
class EngineLayer:
    """One layer of a built engine."""

    name: str
    """TensorRT's name for it."""
    type: str | None
    """TensorRT's layer type. It is None, like the types below, where the engine keeps only names."""
    input_types: tuple[str, ...] | None
    """Which of '8-bit', '16-bit' and 'fp32' occur among its inputs and weights."""
    output_types: tuple[str, ...] | None
    """Which of them occur among its outputs."""
    nodes: tuple[str, ...]
    """The ONNX nodes that it computes."""


@dataclass(frozen=True)
class Verdicts:
    """How an engine was fused and typed. None stands for what could not be told."""

    attention_blocks: int | None
    """How many attention blocks the graph had."""
    attention_fused: int | None = None
    """How many fused attention kernels the engine has."""
    fp32_layers: tuple[str, ...] | None = None
    """The layers that run wholly in fp32."""
    unfused_qdq: tuple[str, ...] | None = None
    """The layers that quantize or dequantize outside any MatMul or Conv."""
    note: str = ""
    """Why something could not be told."""


def read_layers(records: Sequence[Any]) -> tuple[EngineLayer, ...]:
    """Return the layers of the first profile that launch a kernel. `records` is what `Engine.layers` gives."""
    later_profiles = {_region(record) for record in records if _LATER_PROFILE.search(str(record))}
    layers = []
    for record in records:
        if _region(record) in later_profiles:
            continue
        if isinstance(record, str):
            layers.append(EngineLayer(name=record, type=None, input_types=None, output_types=None, nodes=()))
        elif record.get("LayerType") not in _BOOKKEEPING:
            layers.append(_detailed_layer(record))
    return tuple(layers)


def _detailed_layer(record: Mapping[str, Any]) -> EngineLayer:
    # Its fp32 constants are factors such as alpha, which say nothing of its precision.
    weights = [tensor for tensor in record.get("Constants", ()) if _type_of(tensor) != "fp32"]
    return EngineLayer(
        name=record.get("Name", ""),
        type=record.get("LayerType", ""),
        input_types=_types_of([*record.get("Inputs", ()), *weights]),
        output_types=_types_of(record.get("Outputs", ())),
        nodes=tuple(_ONNX_NODE.findall(record.get("Metadata", ""))),
    )


def _region(record: Any) -> str:
    """Return the compiled region that a layer is part of. Only some of a region's layers name their profile."""
    name: str = record if isinstance(record, str) else record.get("Name", "")
    found = _REGION.search(name)
    return found[0] if found else name


def _type_of(tensor: Mapping[str, Any]) -> str | None:
    """Return '8-bit', '16-bit' or 'fp32', or None for a type such as int64 or bool."""
    text = str(tensor.get("Datatype") or tensor.get("Format/Datatype"))
    for name, pattern in _TYPES.items():
        if re.search(pattern, text, re.IGNORECASE):
            return name
    return None


def _types_of(tensors: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    types = {_type_of(tensor) for tensor in tensors}
    return tuple(sorted(name for name in types if name))


def judge_layers(layers: Sequence[EngineLayer], attention_blocks: int | None) -> Verdicts:
    """Return what the layers show. `attention_blocks` is how many the graph had, if that is known."""
    if not layers:
        return Verdicts(attention_blocks, note="The engine lists no layers. Build it without --profiling-verbosity.")
    fused = sum(map(_is_fused_attention, layers))
    if any(layer.type is None for layer in layers):
        note = "The engine keeps only its layers' names. Build it with --profiling-verbosity detailed."
        return Verdicts(attention_blocks, fused, note=note)
    return Verdicts(
        attention_blocks=attention_blocks,
        attention_fused=fused,
        fp32_layers=tuple(layer.name for layer in layers if _is_fp32(layer)),
        unfused_qdq=tuple(layer.name for layer in layers if _is_unfused_qdq(layer)),
    )


def _is_fused_attention(layer: EngineLayer) -> bool:
    return _FUSED_ATTENTION.search(layer.name) is not None


def _is_fp32(layer: EngineLayer) -> bool:
    return layer.output_types == ("fp32",) and layer.input_types in ((), ("fp32",))


def _is_unfused_qdq(layer: EngineLayer) -> bool:
    """Return whether a kernel only quantizes, or widens 8-bit values before a MatMul or Conv has used them."""
    if _MATMUL_OR_CONV.search(layer.type or "") or _is_fused_attention(layer):
        return False
    widens = "8-bit" in (layer.input_types or ()) and "8-bit" not in (layer.output_types or ())
    only_qdq = bool(layer.nodes) and all(_QDQ_NODE.search(node) for node in layer.nodes)
    return widens or only_qdq
