"""Reads the JSON formats: ONNX Runtime's two, NVDLA's, ppq's, MQBench's and SNPE's."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from modelgym_cli.formats.tables.table import INT8_MAX, Table, TableError


@dataclass(frozen=True, kw_only=True)
class _Layout:
    format: str
    entries: Any
    """The part of the document that should map tensor names to entries."""
    scale_of: Callable[[Any], float]
    """Turns one entry into a scale."""


def parse_json(text: str) -> Table:
    """Parse a table in whichever of the JSON formats its structure shows."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise TableError(f"it is not valid JSON ({error.msg})", error.lineno) from None
    except (RecursionError, ValueError):
        raise TableError("its nesting or its numbers are beyond any table's") from None
    layout = _detect_layout(document)
    if not isinstance(layout.entries, dict) or not layout.entries:
        raise TableError("it has no entries")
    scales = {}
    for name, entry in layout.entries.items():
        try:
            scales[name] = layout.scale_of(entry)
        except (KeyError, TypeError, ValueError, OverflowError):
            problem = f"'{name}' has {json.dumps(entry)[:60]}, which is no range in {layout.format}"
            raise TableError(problem, _line_of(name, text)) from None
    return Table(layout.format, scales)


def _line_of(key: str, text: str) -> int | None:
    position = text.find(json.dumps(key, ensure_ascii=False))
    if position < 0:
        return None
    return text.count("\n", 0, position) + 1


def _detect_layout(document: Any) -> _Layout:
    match document:
        case {"CLS": "TensorsData", "data": entries}:
            return _Layout(format="ONNX Runtime JSON", entries=entries, scale_of=_scale_from_tensor_data)
        case {"act_quant_info": entries}:
            return _Layout(format="ppq JSON", entries=entries, scale_of=_scale_from_amax)
        case {"tensorrt": {"blob_range": entries}}:
            return _Layout(format="MQBench JSON", entries=entries, scale_of=_scale_from_amax)
        case {"activation_encodings": entries}:
            return _Layout(format="SNPE JSON", entries=entries, scale_of=_scale_from_snpe)
        case dict() if any(isinstance(entry, dict) and "scale" in entry for entry in document.values()):
            return _Layout(format="NVDLA JSON", entries=document, scale_of=_scale_from_nvdla)
        case dict() if not document or any(isinstance(entry, list) for entry in document.values()):
            return _Layout(format="ONNX Runtime JSON", entries=document, scale_of=_scale_from_min_and_max)
    # Bare numbers could be scales or ranges, which differ by a factor of 127.
    raise TableError("its JSON layout is none that mgym knows. {name: [min, max]} is the simplest")


def _scale_from_amax(entry: Any) -> float:
    amax = _number(entry)
    if amax < 0:
        raise ValueError(entry)
    return amax / INT8_MAX


def _scale_from_nvdla(entry: Any) -> float:
    """Read `{"scale": 0.5, ...}`."""
    return _scale_from_amax(entry["scale"]) * INT8_MAX


def _scale_from_tensor_data(entry: Any) -> float:
    """Read `{"lowest": {"data": [-1]}, "highest": {"data": [2]}}`."""
    return _scale_covering([*entry["lowest"]["data"], *entry["highest"]["data"]])


def _scale_from_snpe(entry: Any) -> float:
    """Read `[{"min": -1, "max": 2}, ...]`."""
    bounds = []
    for encoding in entry:
        bounds += [encoding["min"], encoding["max"]]
    return _scale_covering(bounds)


def _scale_from_min_and_max(entry: Any) -> float:
    """Read `[-1, 2]` or `[[-1], [2]]`."""
    low, high = entry
    return _scale_covering([_unwrapped(low), _unwrapped(high)])


def _unwrapped(bound: Any) -> Any:
    return bound[0] if isinstance(bound, list) and len(bound) == 1 else bound


def _scale_covering(bounds: list[Any]) -> float:
    return max(abs(_number(bound)) for bound in bounds) / INT8_MAX


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise TypeError(value)
    return float(value)
