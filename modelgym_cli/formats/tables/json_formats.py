"""The JSON layouts: ONNX Runtime's two, NVDLA's, ppq's and MQBench's."""

import json
import math
from collections.abc import Callable
from typing import Any

from modelgym_cli.formats.tables.table import INT8_MAX, Table, TableError


def parse_json(text: str) -> Table:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise TableError(f"it is not valid JSON ({error.msg})", error.lineno) from None
    except (RecursionError, ValueError):
        raise TableError("its nesting or its numbers are beyond any table's") from None
    format, entries, scale_of = _layout(document)
    if not isinstance(entries, dict) or not entries:
        raise TableError("it has no entries")
    scales = {}
    for name, entry in entries.items():
        try:
            scales[name] = scale_of(entry)
        except (KeyError, TypeError, ValueError, OverflowError):
            position = text.find(json.dumps(name, ensure_ascii=False))
            line = text.count("\n", 0, position) + 1 if position >= 0 else None
            raise TableError(f"'{name}' has {json.dumps(entry)[:60]}, which is no range in {format}", line) from None
    return Table(format, scales)


def _layout(document: Any) -> tuple[str, Any, Callable[[Any], float]]:
    match document:
        case {"CLS": "TensorsData", "data": entries}:
            return "ONNX Runtime JSON", entries, lambda e: _span([*e["lowest"]["data"], *e["highest"]["data"]])
        case {"act_quant_info": entries}:
            return "ppq JSON", entries, _amax
        case {"tensorrt": {"blob_range": entries}}:
            return "MQBench JSON", entries, _amax
        case {"activation_encodings": entries}:
            return "SNPE JSON", entries, lambda e: _span([each[end] for each in e for end in ("min", "max")])
        case dict() if any(isinstance(entry, dict) and "scale" in entry for entry in document.values()):
            return "NVDLA JSON", document, lambda entry: _amax(entry["scale"]) * INT8_MAX
        case dict() if not document or any(isinstance(entry, list) for entry in document.values()):
            return "ONNX Runtime JSON", document, _pair
    # Bare numbers could be scales or ranges, which differ by a factor of 127.
    raise TableError("its JSON layout is none that mgym knows. {name: [min, max]} is the simplest")


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise TypeError(value)
    return float(value)


def _amax(value: Any) -> float:
    if _number(value) < 0:
        raise ValueError(value)
    return _number(value) / INT8_MAX


def _span(ends: list[Any]) -> float:
    return max(abs(_number(end)) for end in ends) / INT8_MAX


def _pair(entry: Any) -> float:
    low, high = (end[0] if isinstance(end, list) and len(end) == 1 else end for end in entry)
    return _span([low, high])
