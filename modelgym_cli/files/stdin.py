"""Opens standard input, which `-` names in place of a file."""

import io
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO, BinaryIO, TextIO

from modelgym_cli.errors import InputError

STDIN = Path("-")
# It is the same file as one that the shell redirects in, which an output must not replace.
STDIN_FILE = Path("/dev/stdin")

_copies: dict[TextIO, IO[bytes]] = {}


def open_stdin() -> TextIO:
    """Open standard input as UTF-8 text. It can be opened only once, unless `keep_stdin` came first."""
    if copy := _copies.get(sys.stdin):
        return Path(copy.name).open(encoding="utf-8-sig")
    return io.TextIOWrapper(_unread_stdin(), encoding="utf-8-sig")


def keep_stdin() -> None:
    """Copy standard input to a temporary file, which lasts as long as the process, for work that reads it twice."""
    if sys.stdin not in _copies:
        copy = tempfile.NamedTemporaryFile(prefix="mgym-stdin-")  # noqa: SIM115
        shutil.copyfileobj(_unread_stdin(), copy)
        copy.flush()
        _copies[sys.stdin] = copy


def _unread_stdin() -> BinaryIO:
    if sys.stdin is None or sys.stdin.closed:
        raise InputError("Standard input is closed, or has been read already.", "Save the samples to a file.")
    if sys.stdin.isatty():
        raise InputError("The data is '-', but nothing is piped in.", "Pipe the samples in, or name a file.")
    return sys.stdin.buffer
