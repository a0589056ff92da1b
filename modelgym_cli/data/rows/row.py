"""One sample of a text data set."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from modelgym_cli.errors import InputError


class BlankTextError(InputError):
    """A row's text is blank or null. Work that needs no result for each row passes over it."""


class ClassLabel(int):
    """A class number that the data set also names. A model may give the same name another number."""

    name: str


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
    indent: int = 0
    """How many characters were stripped from the start of the first text."""


def row_of(values: Sequence[Any], label: object, place: str, line: int) -> Row:
    """Return the row that holds these values as its texts. `place` goes before its number, as in "a.csv, line"."""
    try:
        texts = tuple(["" if value is None else value.strip() for value in values])
        "".join(texts).encode()
    except (AttributeError, TypeError):
        return bad_row(place, line, "holds no text", "Give a string, or name another column with --column.")
    except UnicodeEncodeError:
        return bad_row(place, line, "holds half of a character, such as an emoji cut in two", "Remove that half.")
    if not any(texts):
        return Row((), line, None, BlankTextError(f"{place} {line}, has a blank text.", "Fill it in, or remove it."))
    return Row(texts, line, label, None, values[0].find(texts[0][:1]) if values[0] else 0)


def bad_row(place: str, line: int, fault: str, hint: str) -> Row:
    """Return a row that has a problem in place of its texts."""
    return Row((), line, None, InputError(f"{place} {line}, {fault}.", hint))
