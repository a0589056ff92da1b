"""Reads ONNX Runtime's calibration.flatbuffers, which holds one vector of (key, value) strings."""

import struct

from modelgym_cli.formats.tables.table import Table, TableError
from modelgym_cli.formats.tables.text import from_onnxruntime, parse_decimal

_DAMAGED = "it is a damaged flatbuffer, or not a table at all"


def looks_like_flatbuffer(head: bytes) -> bool:
    """Return whether a file starts as a flatbuffer does, with the small, aligned offset of its root."""
    return len(head) >= 16 and head[0] in range(4, 64, 4) and head[1:4] == b"\0\0\0" and head[5] == 0


def parse_flatbuffer(data: bytes) -> Table:
    """Parse a table with ONNX Runtime's generated reader."""
    # ONNX Runtime is slow to import, and no other format needs it.
    from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable

    ranges = {}
    try:
        root = TrtTable.GetRootAs(data)
        for index in range(root.DictLength()):
            entry = root.Dict(index)
            ranges[_decoded(entry.Key(), data)] = parse_decimal(_decoded(entry.Value(), data))
    except (struct.error, TypeError, UnicodeDecodeError):
        raise TableError(_DAMAGED) from None
    if not ranges:
        raise TableError("it has no entries")
    return from_onnxruntime("ONNX Runtime flatbuffers", ranges)


def _decoded(string: bytes | None, data: bytes) -> str:
    # The reader cuts a string off at the end of the file without a word. A whole one is followed by a zero.
    if not string or b"\0" in string or data.endswith(string):
        raise TableError(_DAMAGED)
    return string.decode()
