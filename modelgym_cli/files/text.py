"""Opens text as people really save it: UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends."""

import logging
from pathlib import Path
from typing import BinaryIO, TextIO

_log = logging.getLogger(__name__)

_SAMPLE_BYTES = 2**20
_WIDE_ENCODINGS = ["utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]


def open_text(path: Path) -> TextIO:
    """Open a text file in the encoding that charset-normalizer finds. Every line ends in a plain newline.

    Opening raises UnicodeError if no encoding fits, and reading does if the file changes encoding later on.
    """
    import charset_normalizer  # `inspect` loads this module for files that are not text.

    with path.open("rb") as file:
        sample = _read_sample(file)
    # Left to itself, the library takes a short line such as "£5" for Chinese in UTF-16, or for Windows-1252.
    # So it is offered unmarked UTF-16 where the text starts with zero bytes, and only there judges how it
    # looks. Elsewhere a chunk of one byte makes it take the first encoding that decodes the whole sample.
    has_zeros = b"\0" in sample[:16]
    match = charset_normalizer.from_bytes(
        sample,
        cp_isolation=["utf_8", "utf_16", *(_WIDE_ENCODINGS if has_zeros else ["cp1252"])],
        steps=1,
        chunk_size=4096 if has_zeros else 1,
        threshold=float("inf"),
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise UnicodeError("it is not text in UTF-8, UTF-16, UTF-32 or Windows-1252")
    refuse_zeros(str(match))
    if match.encoding == "utf_8":
        return path.open(encoding="utf-8-sig")
    if not match.bom:
        name = "Windows-1252" if match.encoding == "cp1252" else match.encoding.upper().replace("_", "-")
        _log.warning("%s is not UTF-8, so it is read as %s. Save it as UTF-8 if that is wrong.", path, name)
    return path.open(encoding=match.encoding)


def refuse_zeros(text: str) -> None:
    """Raise UnicodeError if the text has as many zero characters as lines, as UTF-16 has when it is read as UTF-8."""
    if text.count("\0") >= max(text.count("\n"), 2):
        raise UnicodeError("it is full of zero bytes")


def _read_sample(file: BinaryIO) -> bytes:
    """Read the head of a file, up to a whole character. Leading blocks of ASCII show nothing, and are skipped."""
    sample = bytearray(file.read(_SAMPLE_BYTES))
    while sample.isascii() and (block := file.read(_SAMPLE_BYTES)):
        sample = bytearray(block)
    # Steps of four bytes keep UTF-16 and UTF-32 aligned.
    while (following := file.read(4)) and _may_continue_character(following):
        sample += following
    return bytes(sample)


def _may_continue_character(data: bytes) -> bool:
    is_utf8_continuation = 0x80 <= data[0] <= 0xBF
    is_low_surrogate = any(0xDC <= byte <= 0xDF for byte in data[:2])
    return is_utf8_continuation or is_low_surrogate
