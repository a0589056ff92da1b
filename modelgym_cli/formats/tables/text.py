"""The line formats: TensorRT's cache, dynamic-range text and ONNX Runtime's text."""

import math
import re
import struct
from collections.abc import Callable, Iterable, Mapping

from modelgym_cli.formats.tables.table import INT8_MAX, TENSORRT_CACHE, Table, TableError

_HEADER = re.compile(r"TRT-\w+-\w+|[0-9a-f]+", re.IGNORECASE)
_HEX = re.compile(r"[0-9a-f]{1,8}", re.IGNORECASE)
_DECIMAL = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf)", re.IGNORECASE)

Line = tuple[int, str]


def parse_text(text: str) -> Table:
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if not lines:
        raise TableError("it holds only blank lines")
    number, first = lines[0]
    last_number, last = lines[-1]
    # Seven digits are a scale under 1e-28, which is likelier a lost digit where no line end follows.
    if len(lines) > 1 and _HEADER.fullmatch(first) and text.endswith(last) and re.search(r": ?\w{7}$", last):
        raise TableError("its last value has seven digits and no line end, so the file seems cut", last_number)
    if _HEADER.fullmatch(first):
        if len(lines) == 1:
            raise TableError("it has a header and no entries", number)
        return Table(TENSORRT_CACHE, _entries(lines[1:], ":", _scale_from_hex), header=first)
    if ":" in first and " " not in (value := first.rpartition(":")[2].strip()):
        # `3e010204` is also a decimal number, but no range is written with eight such digits.
        if any(re.search(r": ?[34][0-9a-f]{7}$", line, re.IGNORECASE) for _, line in lines) and _HEX.fullmatch(value):
            note = "It has no header line. Its values are read as a TensorRT cache's hexadecimal scales."
            return Table(TENSORRT_CACHE, _entries(lines, ":", _scale_from_hex), notes=(note,))
        if _DECIMAL.fullmatch(value):
            return _from_amax("dynamic-range text", _entries(lines, ":", _positive_decimal))
    return from_onnxruntime("ONNX Runtime text", _entries(lines, None, decimal))


def _entries(lines: Iterable[Line], separator: str | None, read: Callable[[str], float]) -> dict[str, float]:
    entries: dict[str, float] = {}
    for number, line in lines:
        # Names hold colons and spaces themselves, so only the last one separates.
        name, *rest = (part.strip() for part in line.rsplit(separator, 1))
        try:
            if not name or not rest:
                raise TableError(f"{line[:60]!r} is not 'name{separator or ''} value'")
            value = read(rest[0])
            if entries.setdefault(name, value) != value:
                raise TableError(f"'{name}' appears twice, with different values")
        except TableError as error:
            raise TableError(str(error), number) from None
    return entries


def _scale_from_hex(text: str) -> float:
    if not _HEX.fullmatch(text):
        raise TableError(f"{text[:30]!r} is not a float32 in hexadecimal")
    scale: float = struct.unpack(">f", int(text, 16).to_bytes(4))[0]
    if math.isnan(scale) or scale < 0:
        raise TableError(f"{text} is {scale}, which cannot be a scale")
    # Digits are not padded, but six or fewer mean a scale under 1e-38. A cut line looks like that.
    if scale and len(text) < 7:
        raise TableError(f"{text} is too short for a scale, so the line seems cut")
    return scale


def decimal(text: str) -> float:
    if not _DECIMAL.fullmatch(text):
        raise TableError(f"{text[:30]!r} is not a number")
    return float(text)


def _positive_decimal(text: str) -> float:
    if (value := decimal(text)) < 0:
        raise TableError(f"{text} is negative, which a range cannot be")
    return value


def _from_amax(format: str, ranges: Mapping[str, float], notes: tuple[str, ...] = ()) -> Table:
    return Table(format, {name: abs(amax) / INT8_MAX for name, amax in ranges.items()}, notes=notes)


def from_onnxruntime(format: str, ranges: Mapping[str, float]) -> Table:
    note = (
        "Recent ONNX Runtime writes each tensor's maximum here and not its largest magnitude, so negative values "
        "may be clipped. Use the calibration.json that it wrote beside this file."
    )
    # A negative maximum proves that the magnitude was lost, so there is no range to use.
    return _from_amax(format, {name: max(amax, 0.0) for name, amax in ranges.items()}, (note,))
