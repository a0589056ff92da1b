"""Opens text as people really save it: with a BOM, as UTF-16, or in a Windows code page."""

import codecs
import logging
from pathlib import Path
from typing import TextIO

_log = logging.getLogger(__name__)

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(head: bytes) -> str:
    """The Unicode encoding that a file's first bytes show, else UTF-8."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero beside each Latin letter.
    even, odd = head[0:64:2], head[1:64:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros and zeros.count(0) > 0.8 * len(zeros) and not letters.count(0):
            return encoding
    return "utf-8"


def open_text(path: Path) -> TextIO:
    """Lines end in \\n whatever the file uses. Reading may raise UnicodeError."""
    with path.open("rb") as file:
        encoding = encoding_of(file.read(64))
        file.seek(0)
        try:
            if encoding == "utf-8":
                for _ in codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), encoding):
                    pass
        except UnicodeDecodeError:
            _log.warning("%s is not UTF-8, so it is read as Windows-1252. Save it as UTF-8 if that is wrong.", path)
            encoding = "cp1252"
    return path.open(encoding=encoding)
