"""Reads and writes just enough of protobuf's wire format to step over an ONNX file's weights.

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

# Wire types, which say how long a field is.
_VARINT = 0
_FIXED_64 = 1
_LENGTH_PREFIXED = 2
_FIXED_32 = 5


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(WireError):
    """A field runs past the end of the message."""


@dataclass(frozen=True)
class Span:
    """A run of bytes in a file."""

    offset: int
    length: int


@dataclass(kw_only=True, slots=True)  # Not frozen, which would slow the reading of a graph with many nodes.
class _Field:
    number: int | None
    """The field's number, if it is length-prefixed. No other kind is ever looked into."""
    whole: Span
    content: Span
    """The part after the tag and the length."""


def header(number: int, length: int) -> bytes:
    """Return the tag and the length that precede a length-prefixed field's content."""
    return _varint(number << 3 | _LENGTH_PREFIXED) + _varint(length)


def without_weights(file: BinaryIO, size: int) -> tuple[bytes, dict[int, Span]]:
    """Return the model without its large initializers' data, and where that data lies, by initializer index."""
    model = bytearray()
    data_spans: list[Span | None] = []
    for field in _fields(file, Span(0, size)):
        if field.number == MODEL_GRAPH:
            graph, spans = _graph_without_weights(file, field.content)
            model += header(MODEL_GRAPH, len(graph)) + graph
            data_spans += spans
        else:
            model += _read(file, field.whole)
    return bytes(model), {index: span for index, span in enumerate(data_spans) if span is not None}


def _graph_without_weights(file: BinaryIO, message: Span) -> tuple[bytearray, list[Span | None]]:
    """Return the graph, and for each initializer the span of the data that was left out, if any was."""
    graph = bytearray()
    data_spans = []
    for field in _fields(file, message):
        if field.number == GRAPH_INITIALIZER:
            tensor, span = _tensor_without_data(file, field.content)
            graph += header(GRAPH_INITIALIZER, len(tensor)) + tensor
            data_spans.append(span)
        else:
            graph += _read(file, field.whole)
    return graph, data_spans


def _tensor_without_data(file: BinaryIO, message: Span) -> tuple[bytearray, Span | None]:
    tensor = bytearray()
    data_span = None
    for field in _fields(file, message):
        if field.number == TENSOR_RAW_DATA and field.content.length > LARGE_TENSOR_BYTES:
            data_span = field.content
        else:
            tensor += _read(file, field.whole)
    return tensor, data_span


def _fields(file: BinaryIO, message: Span) -> Iterator[_Field]:
    """Yield where each field of a message lies, without reading its content."""
    start = message.offset
    end = message.offset + message.length
    while start < end:
        file.seek(start)
        number, wire_type = divmod(_read_varint(file), 8)
        if number == 0 or wire_type not in (_VARINT, _FIXED_64, _LENGTH_PREFIXED, _FIXED_32):
            raise WireError(f"no field starts at byte {start}")
        length = _read_content_length(file, wire_type)
        content = Span(file.tell(), length)
        stop = content.offset + length
        if stop > end:
            raise TruncatedError(f"a field at byte {start:,} runs to byte {stop:,}")
        yield _Field(
            number=number if wire_type == _LENGTH_PREFIXED else None, whole=Span(start, stop - start), content=content
        )
        start = stop


def _read_content_length(file: BinaryIO, wire_type: int) -> int:
    """Return how many bytes of a field remain. A varint's end shows only by reading it, so none of it does."""
    if wire_type == _LENGTH_PREFIXED:
        return _read_varint(file)
    if wire_type == _VARINT:
        _read_varint(file)
        return 0
    return 8 if wire_type == _FIXED_64 else 4


def _read(file: BinaryIO, span: Span) -> bytes:
    file.seek(span.offset)
    return file.read(span.length)


def _read_varint(file: BinaryIO) -> int:
    """Read a number stored seven bits a byte, lowest first. The top bit says that another byte follows."""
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
