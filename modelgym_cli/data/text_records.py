"""Reads text samples from .txt, .jsonl, .csv and .tsv files."""

import csv
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from modelgym_cli.errors import InputError, choices_hint, listing
from modelgym_cli.files.text import open_text

TEXT_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv")
_USUAL_COLUMNS = ("text", "sentence")
_DELIMITERS = ",;\t|"
# A title and a few notes may stand above the header.
_LINES_BEFORE_HEADER = 20

# One text, or a pair of them.
Record = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class _Header:
    """The header row of a .csv or .tsv file."""

    line_number: int
    delimiter: str
    names: list[str]
    text_columns: list[int]


def read_records(path: Path, column: str | None) -> Iterator[Record]:
    """Yield the texts in a file, stripped, and skip blank ones. `column` is the value of `--column`."""
    try:
        with open_text(path) as file:
            for record in _raw_records(path, file, column):
                stripped = tuple(text.strip() for text in record)
                if any(stripped):
                    yield stripped
    except UnicodeError as error:
        raise InputError(f"{path} is not text in an encoding that mgym knows.", "Save it as UTF-8.") from error


def _raw_records(path: Path, file: TextIO, column: str | None) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _table_records(path, file, column)
    if suffix == ".txt":
        return ((line,) for line in file)
    return _json_records(path, file, column)


def _text_columns(names: Sequence[str], column: str | None) -> list[int] | None:
    """Return the index of the text among these names, or the two of a pair. Return None if that is not clear."""
    folded = [name.strip().casefold() for name in names]
    if column is None:
        usual = [index for index, name in enumerate(folded) if name in _USUAL_COLUMNS]
        return usual if len(usual) == 1 else None
    # A name may hold a comma itself, so it is tried whole before it is tried as a pair.
    for wanted in ([column], column.split(",", 1)):
        keys = [name.strip().casefold() for name in wanted]
        if all(folded.count(key) == 1 for key in keys):
            return [folded.index(key) for key in keys]
    return None


def _no_column_error(place: object, names: Sequence[str], column: str | None) -> InputError:
    if column is None:
        return InputError(f"{place} does not show which column is the text.", f"Add --column: {listing(names)}.")
    return InputError(f"{place} has no one column '{column}'.", choices_hint(column, names, "It has"))


def _json_records(path: Path, file: TextIO, column: str | None) -> Iterator[Record]:
    for number, line in enumerate(file, start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number},"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            raise InputError(f"{place} is not JSON.", "Put one JSON string or object on each line.") from None
        if isinstance(record, dict):
            record = _texts_in_object(record, column, place)
        texts = record if isinstance(record, list) else [record]
        if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
            raise InputError(f"{place} holds no text.", "Give a string, a pair of them, or an object with --column.")
        yield tuple(texts)


def _texts_in_object(record: dict[str, Any], column: str | None, place: str) -> list[Any]:
    keys = list(record)
    values = list(record.values())
    indices = _text_columns(keys, column)
    if indices is not None:
        return ["" if values[index] is None else values[index] for index in indices]
    strings = [value for value in values if isinstance(value, str)]
    if column is None and len(strings) == 1:
        return strings
    raise _no_column_error(place, keys, column)


def _table_records(path: Path, file: TextIO, column: str | None) -> Iterator[Record]:
    top = list(itertools.islice(file, _LINES_BEFORE_HEADER))
    header = _find_header(top, column)
    if header is None:
        raise _no_column_error(path, _first_row(top), column)
    body = itertools.chain(top[header.line_number :], file)
    rows = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            yield _texts_in_row(row, header)
    except csv.Error as error:
        raise InputError(
            f"Cannot read {path}, line {header.line_number + rows.line_num}: {error}.",
            f'Put a text that holds {header.delimiter!r} or " in double quotes, and double the quotes inside it.',
        ) from None


def _find_header(lines: Sequence[str], column: str | None) -> _Header | None:
    """Find the first line that names the text column, with the delimiter that splits it into the most names."""
    for number, line in enumerate(lines, start=1):
        candidates = []
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter), [])
            if text_columns := _text_columns(names, column):
                candidates.append(
                    _Header(line_number=number, delimiter=delimiter, names=names, text_columns=text_columns)
                )
        if candidates:
            return max(candidates, key=lambda header: len(header.names))
    return None


def _first_row(lines: Sequence[str]) -> list[str]:
    """Return the cells of the first line that is not blank, split at its commonest delimiter."""
    line = next((line for line in lines if line.strip()), "")
    delimiter = max(_DELIMITERS, key=line.count)
    return [cell.strip() for cell in line.split(delimiter)]


def _texts_in_row(row: list[str], header: _Header) -> Record:
    width = len(header.names)
    if width == 1:
        # With one column, a delimiter can only be part of the text.
        return (header.delimiter.join(row),)
    if any(cell.strip() for cell in row[width:]):
        raise csv.Error(f"it has {len(row)} cells under {width} headings")
    if row == header.names:
        # Files that were joined together repeat their header.
        return ()
    return tuple(row[index] if index < len(row) else "" for index in header.text_columns)
