"""Reads a calibration table of any known format, detected from its content."""

import codecs
import logging
from pathlib import Path

from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import PLAN_MAGIC, StrPath, read_head, refuse_wrong_file_type
from modelgym_cli.files.text import open_text
from modelgym_cli.formats.tables.flatbuffer import looks_like_flatbuffer, parse_flatbuffer
from modelgym_cli.formats.tables.json_formats import parse_json
from modelgym_cli.formats.tables.table import Table, TableError
from modelgym_cli.formats.tables.text import parse_text

_log = logging.getLogger(__name__)

# Real tables are under a megabyte, except those that carry ONNX Runtime's histograms.
LARGEST_TABLE_BYTES = 256 * 2**20
_MAKE_ONE = "Get the table again, or make one with: mgym calibrate MODEL.onnx --data SAMPLES -o TABLE"
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def looks_like_table(head: bytes) -> bool:
    """Return whether a file that starts with these bytes could be a calibration table."""
    return looks_like_flatbuffer(head) or _is_text(head)


def _is_text(head: bytes) -> bool:
    if head.startswith(_BYTE_ORDER_MARKS):
        return True
    # UTF-16 and UTF-32 have zeros beside each Latin letter.
    letters = head.replace(b"\0", b"")
    return bool(letters) and all(byte >= ord(" ") or byte in b"\t\r\n" for byte in letters)


def read_table(path: StrPath) -> Table:
    """Read a calibration table.

    Args:
        path: A TensorRT cache, dynamic-range text, or a table from ONNX Runtime, NVDLA, ppq, MQBench or SNPE.
            The format is detected from the content, whatever the file is called.
    """
    path = Path(path)
    head = read_head(path, "calibration table")
    refuse_wrong_file_type(path, head, "a calibration table")
    try:
        table = _parse_file(path, head)
    except TableError as error:
        place = f"{path}, line {error.line}" if error.line else path
        raise InputError(f"Cannot read the calibration table {place}: {error}.", _MAKE_ONE) from None
    for note in table.notes:
        _log.warning("%s: %s", path, note)
    return table


def _parse_file(path: Path, head: bytes) -> Table:
    if head[:4] in PLAN_MAGIC or not looks_like_table(head):
        raise TableError("it is a binary file of another kind")
    if path.stat().st_size > LARGEST_TABLE_BYTES:
        raise TableError(f"it is over {LARGEST_TABLE_BYTES // 2**20} MiB")
    if not _is_text(head):
        return parse_flatbuffer(path.read_bytes())
    try:
        with open_text(path) as file:
            text = file.read()
    except UnicodeError as error:
        raise TableError(str(error)) from None
    return parse_json(text) if text.lstrip().startswith("{") else parse_text(text)
