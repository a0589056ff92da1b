"""Picks the reader for a file of text samples, or for standard input."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from modelgym_cli.data.rows.header import named_header
from modelgym_cli.data.rows.json_rows import json_file_rows, json_line_rows, parse
from modelgym_cli.data.rows.parquet import parquet_rows
from modelgym_cli.data.rows.row import BlankTextError, Row
from modelgym_cli.data.rows.tables import TOP_LINES, table_rows
from modelgym_cli.errors import InputError
from modelgym_cli.files.stdin import STDIN, open_stdin
from modelgym_cli.files.text import open_text, refuse_zeros

_log = logging.getLogger(__name__)

TEXT_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv")
_ROWS_JUDGED = 100


def read_rows(
    path: Path, column: str | None, *, label_column: str | None = None, on_blank: Callable[[], None] | None = None
) -> Iterator[Row]:
    """Yield the rows of a file, or of standard input for `-`, and skip blank ones.

    A row that is bad by itself is yielded with its problem. A file that is bad as a whole raises InputError.

    Args:
        path: The file.
        column: The text's column, by name or by number from 1. Two, with a comma between, make a pair.
        label_column: The label's column, by name or number. "label" also finds a usual heading such as "score".
        on_blank: Called for each blank line that is skipped.
    """
    if path.suffix.lower() == ".parquet":
        rows = parquet_rows(path, column, label_column)
    else:
        rows = _text_rows(path, column, label_column, on_blank)
    first = list(itertools.islice(rows, _ROWS_JUDGED))
    problems = [row.problem for row in first if row.problem and not isinstance(row.problem, BlankTextError)]
    if problems and len(problems) == len(first):
        # With no good row, the fault is in the file's format or in --column.
        raise problems[0]
    yield from first
    yield from rows


def _text_rows(
    path: Path, column: str | None, label_column: str | None, on_blank: Callable[[], None] | None
) -> Iterator[Row]:
    name = "Standard input" if path == STDIN else str(path)
    try:
        with open_stdin() if path == STDIN else open_text(path) as file:
            top = list(itertools.islice(file, TOP_LINES))
            suffix = _suffix_for(top, column) if path == STDIN else path.suffix.lower()
            lines: Iterator[str] = itertools.chain(top, file)
            read = _READERS.get(suffix, json_line_rows)
            if on_blank and read is table_rows:
                read = functools.partial(table_rows, on_blank=on_blank)
            elif on_blank and read is not json_file_rows:
                lines = _noting_blanks(lines, on_blank)
            yield from read(lines, name, column, label_column)
    except UnicodeError as error:
        hint = "Pipe in UTF-8 text. Other data must be a file." if path == STDIN else "Save it as UTF-8."
        raise InputError(f"{name} is not text in an encoding that mgym knows.", hint) from error
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.", "Check the path and its permissions.") from error


def _noting_blanks(lines: Iterable[str], on_blank: Callable[[], None]) -> Iterator[str]:
    for line in lines:
        if line.isspace():
            on_blank()
        yield line


def _suffix_for(top: list[str], column: str | None) -> str:
    """Return the suffix that standard input would have as a file, by its first lines."""
    refuse_zeros("".join(top))
    lines = [line.strip() for line in top if line.strip()]
    values = [parse(line) for line in lines]
    if not lines:
        return ".txt"
    is_one_array = len(values) == 1 and isinstance(values[0], list)
    # Two strings on a line are a pair, as in any JSON Lines.
    if lines[0] == "[" or (is_one_array and list(map(type, values[0])) != [str, str]):
        return ".json"
    if any(isinstance(value, dict) for value in values[:2]) or all(isinstance(value, str | list) for value in values):
        return ".jsonl"
    if column is not None:
        return ".csv"
    header = named_header(top, None)
    if header and (header.line == 1 or len(header.names) > 1):
        _log.warning("Standard input is read as a table, since line %d is a header.", header.line)
        return ".csv"
    if all("\t" in line for line in lines):
        _log.warning("Each line of standard input is read as one text, with its tabs. For a table, add --column.")
    return ".txt"


def _line_rows(lines: Iterable[str], name: str, column: str | None, label_column: str | None) -> Iterator[Row]:
    if label_column is not None:
        raise InputError(f"{name} is plain lines, which have no labels.", "Give a .csv, .tsv, .jsonl or .parquet file.")
    if column is not None:
        _log.warning("--column has no effect on %s, where each line is one text. A table ends in .csv or .tsv.", name)
    numbered = enumerate(lines, start=1)
    return (Row((text,), number, None, None, line.find(text[0])) for number, line in numbered if (text := line.strip()))


_READERS: dict[str, Callable[..., Iterator[Row]]] = {
    ".txt": _line_rows,
    ".csv": table_rows,
    ".tsv": table_rows,
    ".json": json_file_rows,
}
