"""Just enough of protobuf's wire format to step over an ONNX file's weights.

The protobuf library can only parse or write a whole message, which holds every weight in memory
twice. With this, weights stay on disk until a pass asks for one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

# Field numbers from onnx.proto.
MODEL_GRAPH = 7
GRAPH_INITIALIZER = 5
TENSOR_RAW_DATA = 9

# Smaller tensors are mostly shapes and scalars, which shape inference needs to see.
LARGE_TENSOR_BYTES = 1024

_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(WireError):
    """A field runs past the end of the message."""


@dataclass(frozen=True)
class Span:
    offset: int
    length: int


def header(number: int, length: int) -> bytes:
    """What precedes a length-prefixed field's content."""
    return _varint(number << 3 | _LENGTH_PREFIXED) + _varint(length)


def without_weights(file: BinaryIO, size: int) -> tuple[bytes, dict[int, Span]]:
    """The model less its large initializers' data, and where that data lies, by initializer index."""
    spans: dict[int, Span] = {}
    model = bytearray()
    count = 0
    for number, whole, content in _fields(file, Span(0, size)):
        if number != MODEL_GRAPH:
            model += _read(file, whole)
            continue
        graph = bytearray()
        for graph_number, graph_field, tensor_span in _fields(file, content):
            if graph_number != GRAPH_INITIALIZER:
                graph += _read(file, graph_field)
                continue
            tensor = bytearray()
            for tensor_number, tensor_field, data in _fields(file, tensor_span):
                if tensor_number == TENSOR_RAW_DATA and data.length > LARGE_TENSOR_BYTES:
                    spans[count] = data
                else:
                    tensor += _read(file, tensor_field)
            graph += header(GRAPH_INITIALIZER, len(tensor)) + tensor
            count += 1
        model += header(MODEL_GRAPH, len(graph)) + graph
    return bytes(model), spans


def _fields(file: BinaryIO, message: Span) -> Iterator[tuple[int, Span, Span]]:
    """Each field's number (0 unless it is length-prefixed), its whole extent and its content."""
    start, end = message.offset, message.offset + message.length
    while start < end:
        file.seek(start)
        number, kind = divmod(_read_varint(file), 8)
        if number == 0 or kind not in (_VARINT, _LENGTH_PREFIXED, *_FIXED_SIZES):
            raise WireError(f"no field starts at byte {start}")
        value = _FIXED_SIZES.get(kind) or _read_varint(file)
        content = Span(file.tell(), 0 if kind == _VARINT else value)
        stop = content.offset + content.length
        if stop > end:
            raise TruncatedError(f"a field at byte {start:,} runs to byte {stop:,}")
        yield number if kind == _LENGTH_PREFIXED else 0, Span(start, stop - start), content
        start = stop


def _read(file: BinaryIO, span: Span) -> bytes:
    file.seek(span.offset)
    return file.read(span.length)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            raise TruncatedError("it ends inside a number")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise WireError("a number is longer than ten bytes")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
