"""Reads an engine's layer records for what users ask: did attention fuse, is anything fp32, did Q/DQ fuse."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_FUSED_ATTENTION = re.compile(r"_mha_|fmha", re.IGNORECASE)
_LATER_PROFILE = re.compile(r"\[profile [1-9]")
_PRODUCT = re.compile(r"gemm|conv|correlation|matrixmultiply|fusion", re.IGNORECASE)
_QDQ_NODE = re.compile(r"QuantizeLinear|_Quantize", re.IGNORECASE)
# TensorRT 10 gives a type inside a sentence, and later releases as one word.
_TYPES = {"8-bit": r"int8|fp8", "16-bit": r"half|fp16|bf16|bfloat", "fp32": r"float|fp32"}
# They order streams or work out shapes, and launch no kernel.
_BOOKKEEPING = frozenset({"signal", "wait", "shape_call", "NoOp", "Constant"})


@dataclass(frozen=True)
class EngineLayer:
    name: str
    type: str | None
    """None, like the types below, where the engine keeps only names."""
    input_types: tuple[str, ...] | None
    output_types: tuple[str, ...] | None
    nodes: tuple[str, ...]
    """The ONNX nodes that it computes."""


@dataclass(frozen=True)
class Verdicts:
    """None stands for what could not be told, and `note` says why."""

    attention_blocks: int | None
    attention_fused: int | None = None
    fp32_layers: tuple[str, ...] | None = None
    unfused_qdq: tuple[str, ...] | None = None
    note: str = ""


def read_layers(records: Sequence[Any]) -> tuple[EngineLayer, ...]:
    """Those of the first profile."""
    later = {_region(record) for record in records if _LATER_PROFILE.search(str(record))}
    layers = []
    for record in records:
        if _region(record) in later:
            continue
        if isinstance(record, str):
            layers.append(EngineLayer(record, None, None, None, ()))
        elif record.get("LayerType") not in _BOOKKEEPING:
            # Its fp32 constants are factors such as alpha, which say nothing of its precision.
            weights = [each for each in record.get("Constants", ()) if _kind(each) != "fp32"]
            inputs, outputs = _kinds([*record.get("Inputs", ()), *weights]), _kinds(record.get("Outputs", ()))
            nodes = tuple(re.findall(r"\[ONNX Layer: (.*?)\](?=\x1f|\x1e|\[ONNX|$)", record.get("Metadata", "")))
            layers.append(EngineLayer(record.get("Name", ""), record.get("LayerType", ""), inputs, outputs, nodes))
    return tuple(layers)


def _region(record: Any) -> str:
    """The compiled region that a layer is part of. Only some of its layers name their profile."""
    name: str = record if isinstance(record, str) else record.get("Name", "")
    found = re.search(r"_myl\d+_(?=\d+$)", name)
    return found[0] if found else name


def _kind(tensor: Mapping[str, Any]) -> str | None:
    text = str(tensor.get("Datatype") or tensor.get("Format/Datatype"))
    return next((kind for kind, pattern in _TYPES.items() if re.search(pattern, text, re.IGNORECASE)), None)


def _kinds(tensors: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    return tuple(sorted({kind for tensor in tensors if (kind := _kind(tensor))}))


def judge_layers(layers: Sequence[EngineLayer], attention_blocks: int | None) -> Verdicts:
    """`attention_blocks` is how many the graph had, if that is known."""
    if not layers:
        return Verdicts(attention_blocks, note="The engine lists no layers. Build it without --profiling-verbosity.")
    fused = sum(bool(_FUSED_ATTENTION.search(layer.name)) for layer in layers)
    if any(layer.type is None for layer in layers):
        note = "The engine keeps only its layers' names. Build it with --profiling-verbosity detailed."
        return Verdicts(attention_blocks, fused, note=note)
    fp32 = [layer.name for layer in layers if layer.output_types == ("fp32",) and layer.input_types in ((), ("fp32",))]
    return Verdicts(attention_blocks, fused, tuple(fp32), tuple(layer.name for layer in layers if _is_loose_qdq(layer)))


def _is_loose_qdq(layer: EngineLayer) -> bool:
    """A kernel that only quantizes, or one that widens 8-bit values before any product has used them."""
    if _PRODUCT.search(layer.type or "") or _FUSED_ATTENTION.search(layer.name):
        return False
    widens = "8-bit" in (layer.input_types or ()) and "8-bit" not in (layer.output_types or ())
    return widens or (bool(layer.nodes) and all(map(_QDQ_NODE.search, layer.nodes)))
