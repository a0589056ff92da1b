"""ONNX Runtime's calibration.flatbuffers: a table that holds one vector of (key, value) strings."""

import struct

from modelgym_cli.formats.tables.table import Table, TableError
from modelgym_cli.formats.tables.text import decimal, from_onnxruntime


def looks_like_flatbuffer(head: bytes) -> bool:
    """It starts with the small, aligned offset of its root."""
    return len(head) >= 16 and head[0] in range(4, 64, 4) and head[1:4] == b"\0\0\0" and head[5] == 0


def parse_flatbuffer(data: bytes) -> Table:
    def number(kind: str, at: int) -> int:
        if at < 0:
            raise struct.error
        return int(struct.unpack_from(f"<{kind}", data, at)[0])

    def follow(at: int) -> int:
        return at + number("I", at)

    def field(table: int, index: int) -> int:
        offset = number("H", table - number("i", table) + 4 + 2 * index)
        if not offset:
            raise struct.error
        return follow(table + offset)

    def string(at: int) -> str:
        return bytes(struct.unpack_from(f"{number('I', at)}s", data, at + 4)[0]).decode()

    try:
        vector = field(follow(0), 0)
        pairs = (follow(vector + 4 + 4 * index) for index in range(number("I", vector)))
        ranges = {string(field(pair, 0)): decimal(string(field(pair, 1))) for pair in pairs}
    except (struct.error, UnicodeDecodeError):
        raise TableError("it is a damaged flatbuffer, or not a table at all") from None
    if not ranges:
        raise TableError("it has no entries")
    return from_onnxruntime("ONNX Runtime flatbuffers", ranges)
