"""Holds a calibration table, whatever file it came from."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

INT8_MAX = 127
TENSORRT_CACHE = "TensorRT cache"
_DEFAULT_HEADER = "TRT-100300-EntropyCalibration2"
# An amax from here on is near fp16's limit. One past the second bound belongs to an attention mask.
_LARGE_AMAX = 1e3
_MASK_AMAX = 1e30


@dataclass(frozen=True)
class Table:
    """The INT8 scale of each tensor in a model."""

    format: str
    """The name of the format that the file had."""
    scales: Mapping[str, float]
    """Each tensor's amax / 127. Some are 0 or infinite, mostly on attention masks."""
    header: str | None = None
    """The first line of a TensorRT cache."""
    notes: tuple[str, ...] = ()
    """Warnings about how the file was read."""

    def large_ranges(self) -> dict[str, float]:
        """Return the amax of each tensor that is near fp16's limit. Masks go far beyond it, and are left out."""
        ranges = {name: scale * INT8_MAX for name, scale in self.scales.items()}
        return {name: amax for name, amax in ranges.items() if _LARGE_AMAX < amax < _MASK_AMAX}

    def to_cache(self) -> bytes:
        """Return the table in TensorRT's own format, which has each scale's float32 bits in hexadecimal."""
        lines = [self.header or _DEFAULT_HEADER]
        for name, scale in self.scales.items():
            bits = int.from_bytes(struct.pack(">f", scale), "big")
            lines.append(f"{name}: {bits:x}")
        return ("\n".join(lines) + "\n").encode()


class TableError(ValueError):
    """What is wrong with a table, and where."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line
