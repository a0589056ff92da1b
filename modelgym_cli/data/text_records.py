"""Reads text samples from .txt, .jsonl, .csv and .tsv files."""

import csv
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from modelgym_cli.errors import InputError, choices_hint, listing
from modelgym_cli.files.text import open_text

TEXT_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv")
_USUAL_COLUMNS = ("text", "sentence")
_DELIMITERS = ",;\t|"
# A title and a few notes may stand above the header.
_LINES_BEFORE_HEADER = 20

# One text, or a pair of them.
Record = tuple[str, ...]


def read_records(path: Path, column: str | None) -> Iterator[Record]:
    suffix = path.suffix.lower()
    try:
        with open_text(path) as file:
            if suffix in (".csv", ".tsv"):
                records = _table_records(path, file, column)
            elif suffix == ".txt":
                records = ((line,) for line in file)
            else:
                records = _json_records(path, file, column)
            for record in records:
                if any(cleaned := tuple(text.strip() for text in record)):
                    yield cleaned
    except UnicodeError as error:
        raise InputError(f"{path} is not text in an encoding that mgym knows.", "Save it as UTF-8.") from error


def _chosen(names: Sequence[str], column: str | None) -> list[int] | None:
    """Where the text is among these names, if that is clear."""
    folded = [name.strip().casefold() for name in names]
    if column is None:
        usual = [index for index, name in enumerate(folded) if name in _USUAL_COLUMNS]
        return usual if len(usual) == 1 else None
    for wanted in ([column], column.split(",", 1)):
        keys = [name.strip().casefold() for name in wanted]
        if all(folded.count(key) == 1 for key in keys):
            return [folded.index(key) for key in keys]
    return None


def _no_column(place: object, names: Sequence[str], column: str | None) -> InputError:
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
            keys, values = list(record), list(record.values())
            strings = [index for index, value in enumerate(values) if isinstance(value, str)]
            picked = _chosen(keys, column) or (strings if column is None and len(strings) == 1 else None)
            if picked is None:
                raise _no_column(place, keys, column)
            record = ["" if values[index] is None else values[index] for index in picked]
        texts = record if isinstance(record, list) else [record]
        if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
            raise InputError(f"{place} holds no text.", "Give a string, a pair of them, or an object with --column.")
        yield tuple(texts)


def _table_records(path: Path, file: TextIO, column: str | None) -> Iterator[Record]:
    top = list(itertools.islice(file, _LINES_BEFORE_HEADER))
    headers = [
        (number, delimiter, names, picked)
        for number, line in enumerate(top)
        for delimiter in _DELIMITERS
        if (picked := _chosen(names := next(csv.reader([line], delimiter=delimiter), []), column))
    ]
    if not headers:
        first = next((line for line in top if line.strip()), "")
        raise _no_column(path, [name.strip() for name in first.split(max(_DELIMITERS, key=first.count))], column)
    number, delimiter, names, picked = min(headers, key=lambda header: (header[0], -len(header[2])))
    rows = csv.reader(itertools.chain(top[number + 1 :], file), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            if len(names) == 1:
                yield (delimiter.join(row),)
            elif any(cell.strip() for cell in row[len(names) :]):
                raise csv.Error(f"it has {len(row)} cells under {len(names)} headings")
            elif row != names:
                yield tuple(row[index] if index < len(row) else "" for index in picked)
    except csv.Error as error:
        raise InputError(
            f"Cannot read {path}, line {number + 1 + rows.line_num}: {error}.",
            f'Put a text that holds {delimiter!r} or " in double quotes, and double the quotes inside it.',
        ) from None
