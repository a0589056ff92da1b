"""Reads the rows of JSON Lines, or of one JSON array."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from modelgym_cli.data.rows import columns
from modelgym_cli.data.rows.row import Row, bad_row, row_of
from modelgym_cli.errors import InputError, first_line

NOT_JSON = object()


def parse(line: str) -> Any:
    """Return the value on a line, or NOT_JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return NOT_JSON


def json_line_rows(lines: Iterable[str], name: str, column: str | None, label_column: str | None) -> Iterator[Row]:
    """Yield a row for each line, which holds a string, a pair of them or an object."""
    records = _Records(name, "line", column, label_column)
    return (records.row(parse(line), number) for number, line in enumerate(lines, start=1) if line.strip())


def json_file_rows(lines: Iterator[str], name: str, column: str | None, label_column: str | None) -> Iterator[Row]:
    """Yield the items of an array, which is read whole. Many a .json file holds JSON Lines, which are streamed."""
    top = list(itertools.islice(lines, 20))
    filled = [line.strip() for line in top if line.strip()]
    if not filled or not filled[0].startswith("[") or (len(filled) > 1 and parse(filled[0]) is not NOT_JSON):
        return json_line_rows(itertools.chain(top, lines), name, column, label_column)
    document = "".join([*top, *lines])
    try:
        items = json.loads(document)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {first_line(error)}.", "Give one array of texts or objects.") from None
    records = _Records(name, "item", column, label_column)
    return (records.row(item, number) for number, item in enumerate(items, start=1))


class _Records:
    """Turns the values of one file into rows."""

    def __init__(self, name: str, unit: str, column: str | None, label_column: str | None) -> None:
        self._name = name
        self._place = f"{name}, {unit}"
        self._column = column
        self._label_column = label_column
        # The latest object's keys and what they say, since the next one nearly always has the same.
        self._keys: list[str] = []
        self._named: list[int] | None = None
        self._label_at: int | None = None
        self._first_text_key: str | None = None

    def row(self, value: Any, number: int) -> Row:
        if isinstance(value, dict):
            return self._object_row(value, number)
        if value is NOT_JSON:
            return bad_row(self._place, number, "is not JSON", "Put one JSON string or object on each line.")
        texts = value if isinstance(value, list) else [value]
        if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
            return bad_row(self._place, number, "holds no text", "Give a string, a pair of them, or an object.")
        return row_of(texts, None, self._place, number)

    def _object_row(self, record: dict[str, Any], number: int) -> Row:
        keys, values = list(record), list(record.values())
        if keys != self._keys:
            self._keys = keys
            self._named = columns.text_columns(keys, self._column)
            self._label_at = columns.label_index(keys, self._label_column)
        indices = self._named or self._only_text(keys, values)
        if indices is None:
            return Row((), number, None, columns.no_text_column(f"{self._place} {number},", keys, self._column))
        if self._label_column is not None and self._label_at is None:
            return Row((), number, None, columns.no_label_column(f"{self._place} {number},", keys, self._label_column))
        if self._first_text_key is None:
            self._first_text_key = keys[indices[0]]
            if self._column is None:
                columns.warn_of_half_a_pair(self._name, keys, indices)
        label = None if self._label_at is None else values[self._label_at]
        return row_of([values[index] for index in indices], label, self._place, number)

    def _only_text(self, keys: list[str], values: list[Any]) -> list[int] | None:
        """Return the index of an object's one string, unless there is a sign that the text is elsewhere or missing."""
        strings = [index for index, value in enumerate(values) if isinstance(value, str)]
        if self._column is not None or len(strings) != 1:
            return None
        key = keys[strings[0]]
        if key == self._first_text_key or columns.names_prose(key):
            return strings
        has_rival = any(map(columns.names_prose, keys)) or any(map(_holds_strings, values))
        return None if self._first_text_key or has_rival or columns.names_metadata(key) else strings


def _holds_strings(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(isinstance(item, str | list | dict) for item in items)
