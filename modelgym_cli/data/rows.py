"""Reads the rows of a text data set, in constant memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from modelgym_cli.data.text_records import read_records
from modelgym_cli.errors import InputError


class Row(NamedTuple):
    """One sample of a text data set."""

    texts: tuple[str, ...]
    """One text or a pair, stripped. A row with a problem has none."""
    line: int
    """Where the row starts, counted from 1. In Parquet or a JSON array, it is the row's number."""
    label: object | None = None
    """As the file holds it: a string in a table, and any value in JSON or Parquet. None if it is absent or blank."""
    problem: InputError | None = None
    """Why this row cannot be used. The rows after it still can."""


def read_rows(path: Path, column: str | None, *, label_column: str | None = None) -> Iterator[Row]:
    """Yield the rows of a file, and skip blank ones."""
    for number, texts in enumerate(read_records(path, column), start=1):
        yield Row(texts, number)
