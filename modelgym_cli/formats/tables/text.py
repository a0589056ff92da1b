"""Reads the formats that have one tensor a line: TensorRT's cache, dynamic-range text and ONNX Runtime's text."""

import math
import re
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from modelgym_cli.formats.tables.table import INT8_MAX, TENSORRT_CACHE, Table, TableError

_HEADER = re.compile(r"TRT-\w+-\w+|[0-9a-f]+", re.IGNORECASE)
_HEX = re.compile(r"[0-9a-f]{1,8}", re.IGNORECASE)
_DECIMAL = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf)", re.IGNORECASE)
# `3e010204` is also a decimal number, but no range is written with eight such digits.
_ENDS_IN_HEX_SCALE = re.compile(r": ?[34][0-9a-f]{7}$", re.IGNORECASE)
_ENDS_IN_SEVEN_DIGITS = re.compile(r": ?\w{7}$")


class _Line(NamedTuple):
    number: int
    text: str


def parse_text(text: str) -> Table:
    """Parse a table in whichever of the line formats its first line shows."""
    lines = [_Line(number, line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if not lines:
        raise TableError("it holds only blank lines")
    first = lines[0].text
    if _HEADER.fullmatch(first):
        return _parse_cache(lines, has_last_line_end=not text.endswith(lines[-1].text))
    if ":" in first:
        value = first.rpartition(":")[2].strip()
        if _HEX.fullmatch(value) and any(_ENDS_IN_HEX_SCALE.search(line.text) for line in lines):
            note = "It has no header line. Its values are read as a TensorRT cache's hexadecimal scales."
            return Table(TENSORRT_CACHE, _parse_entries(lines, ":", _scale_from_hex), notes=(note,))
        if _DECIMAL.fullmatch(value):
            return _from_amax("dynamic-range text", _parse_entries(lines, ":", _parse_amax))
    return from_onnxruntime("ONNX Runtime text", _parse_entries(lines, None, parse_decimal))


def _parse_cache(lines: Sequence[_Line], has_last_line_end: bool) -> Table:
    header, *entries = lines
    if not entries:
        raise TableError("it has a header and no entries", header.number)
    last = entries[-1]
    # Seven digits are a scale under 1e-28, which is likelier a lost digit where no line end follows.
    if not has_last_line_end and _ENDS_IN_SEVEN_DIGITS.search(last.text):
        raise TableError("its last value has seven digits and no line end, so the file seems cut", last.number)
    return Table(TENSORRT_CACHE, _parse_entries(entries, ":", _scale_from_hex), header=header.text)


def _parse_entries(
    lines: Iterable[_Line], separator: str | None, parse_value: Callable[[str], float]
) -> dict[str, float]:
    """Parse lines of a name, the separator and a value. A separator of None stands for whitespace."""
    entries: dict[str, float] = {}
    for line in lines:
        # Names hold colons and spaces themselves, so only the last one separates.
        parts = [part.strip() for part in line.text.rsplit(separator, 1)]
        if len(parts) != 2 or not parts[0]:
            raise TableError(f"{line.text[:60]!r} is not 'name{separator or ''} value'", line.number)
        name, value_text = parts
        try:
            value = parse_value(value_text)
        except TableError as error:
            raise TableError(str(error), line.number) from None
        if entries.setdefault(name, value) != value:
            raise TableError(f"'{name}' appears twice, with different values", line.number)
    return entries


def _scale_from_hex(text: str) -> float:
    if not _HEX.fullmatch(text):
        raise TableError(f"{text[:30]!r} is not a float32 in hexadecimal")
    scale: float = struct.unpack(">f", int(text, 16).to_bytes(4, "big"))[0]
    if math.isnan(scale) or scale < 0:
        raise TableError(f"{text} is {scale}, which cannot be a scale")
    # Digits are not padded, but six or fewer mean a scale under 1e-38. A cut line looks like that.
    if scale and len(text) < 7:
        raise TableError(f"{text} is too short for a scale, so the line seems cut")
    return scale


def parse_decimal(text: str) -> float:
    """Parse a decimal number or `inf`. Unlike `float`, this refuses `nan` and underscores."""
    if not _DECIMAL.fullmatch(text):
        raise TableError(f"{text[:30]!r} is not a number")
    return float(text)


def _parse_amax(text: str) -> float:
    value = parse_decimal(text)
    if value < 0:
        raise TableError(f"{text} is negative, which a range cannot be")
    return value


def _from_amax(format: str, ranges: Mapping[str, float], notes: tuple[str, ...] = ()) -> Table:
    return Table(format, {name: abs(amax) / INT8_MAX for name, amax in ranges.items()}, notes=notes)


def from_onnxruntime(format: str, ranges: Mapping[str, float]) -> Table:
    """Return the table for ONNX Runtime's text or flatbuffers, with a warning that they can be too narrow."""
    note = (
        "Recent ONNX Runtime writes each tensor's maximum here and not its largest magnitude, so negative values "
        "may be clipped. Use the calibration.json that it wrote beside this file."
    )
    # A negative maximum proves that the magnitude was lost, so there is no range to use.
    return _from_amax(format, {name: max(amax, 0.0) for name, amax in ranges.items()}, (note,))
