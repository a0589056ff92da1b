"""Reads a calibration table of any known format, told by its content."""

import logging
from pathlib import Path

from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import PLAN_MAGIC, StrPath, read_head, refuse_wrong_file_type
from modelgym_cli.files.text import encoding_of, open_text
from modelgym_cli.formats.tables.flatbuffer import looks_like_flatbuffer, parse_flatbuffer
from modelgym_cli.formats.tables.json_formats import parse_json
from modelgym_cli.formats.tables.table import Table, TableError
from modelgym_cli.formats.tables.text import parse_text

_log = logging.getLogger(__name__)

# Real tables are under a megabyte, except those that carry ONNX Runtime's histograms.
LARGEST_TABLE_BYTES = 256 * 2**20
_MAKE_ONE = "Get the table again, or make one with: mgym calibrate MODEL.onnx --data SAMPLES -o TABLE"


def looks_like_table(head: bytes) -> bool:
    return looks_like_flatbuffer(head) or _is_text(head)


def _is_text(head: bytes) -> bool:
    return all(letter >= " " or letter in "\t\r\n" for letter in head.decode(encoding_of(head), "ignore"))


def read_table(path: StrPath) -> Table:
    path = Path(path)
    head = read_head(path, "calibration table")
    refuse_wrong_file_type(path, head, "a calibration table")
    try:
        if head[:4] in PLAN_MAGIC or not looks_like_table(head):
            raise TableError("it is a binary file of another kind")
        if path.stat().st_size > LARGEST_TABLE_BYTES:
            raise TableError(f"it is over {LARGEST_TABLE_BYTES // 2**20} MiB")
        table = _parse_text_file(path) if _is_text(head) else parse_flatbuffer(path.read_bytes())
    except (TableError, UnicodeError) as error:
        line = f", line {error.line}" if isinstance(error, TableError) and error.line else ""
        raise InputError(f"Cannot read the calibration table {path}{line}: {error}.", _MAKE_ONE) from None
    for note in table.notes:
        _log.warning("%s: %s", path, note)
    return table


def _parse_text_file(path: Path) -> Table:
    with open_text(path) as file:
        text = file.read()
    return parse_json(text) if text.lstrip().startswith("{") else parse_text(text)
