"""A calibration table, whatever file it came from."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

INT8_MAX = 127
TENSORRT_CACHE = "TensorRT cache"


@dataclass(frozen=True)
class Table:
    format: str
    scales: Mapping[str, float]
    """Each tensor's amax / 127. Some are 0 or infinite, mostly on attention masks."""
    header: str | None = None
    notes: tuple[str, ...] = ()

    def large_ranges(self) -> dict[str, float]:
        """The tensors that the table itself shows to be near fp16's limit. Masks go far beyond, and are left out."""
        return {name: amax for name, scale in self.scales.items() if 1e3 < (amax := scale * INT8_MAX) < 1e30}

    def to_cache(self) -> bytes:
        """TensorRT's own format: the scale's float32 bits in hex."""
        lines = [self.header or "TRT-100300-EntropyCalibration2"]
        lines += [f"{name}: {int.from_bytes(struct.pack('>f', scale)):x}" for name, scale in self.scales.items()]
        return "\n".join([*lines, ""]).encode()


class TableError(ValueError):
    """What is wrong with a table, and where."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line
