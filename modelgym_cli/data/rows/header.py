"""Works out a table's layout from its first lines: the delimiter, the header and the text's column."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from modelgym_cli.data.rows.columns import is_usual_heading, no_text_column, numbered_columns, text_columns
from modelgym_cli.errors import InputError

_log = logging.getLogger(__name__)

_DELIMITERS = "\t,;|"
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")
_LONGEST_HEADING = 40


@dataclass(frozen=True, kw_only=True)
class Header:
    """The layout of a table."""

    line: int
    """The line that holds the headings, or 0 if there is none. The names are then the columns' numbers."""
    delimiter: str
    names: list[str]
    text_columns: list[int]


def find_header(top: Sequence[str], name: str, column: str | None) -> Header:
    """Return the layout of the table that starts with these lines, or say what would make it clear."""
    delimiter, width = _commonest_split(top)
    rows = {number: _cells(line, delimiter) for number, line in enumerate(top, start=1)}
    line, first = next(((number, row) for number, row in rows.items() if _filled(row) and len(row) >= width), (0, []))
    # pandas heads unnamed columns 0, 1, 2, and a number then means its heading.
    has_numbers_as_names = [cell for cell in first if cell] == [str(index) for index in range(max(_filled(first), 1))]
    if not has_numbers_as_names and (indices := numbered_columns(column, width)):
        if _are_headings(first, [row for number, row in rows.items() if number > line and _filled(row)]):
            _log.warning("Line %d of %s is taken as its header, and not as a sample.", line, name)
            return Header(line=line, delimiter=delimiter, names=first, text_columns=indices)
        return Header(line=0, delimiter=delimiter, names=[str(n + 1) for n in range(width)], text_columns=indices)
    if header := named_header(top, column):
        if _rows_above(top, header):
            _log.warning("Line %d of %s is taken as its header, and what is above it as a title.", header.line, name)
        return header
    if not first:
        raise InputError(f"{name} holds no samples.", "Give at least one.")
    longest = max(first, key=len)
    if (_has_number(first) or len(longest) > _LONGEST_HEADING) and not has_numbers_as_names:
        raise InputError(
            f"{name} has no header that names {f'a column {column!r}' if column else 'the text'}.",
            f"Give the column's number. The longest in line {line} is --column {first.index(longest) + 1}.",
        )
    error = no_text_column(name, [cell.strip() for cell in first], column)
    raise InputError(error.message, f"{error.hint} With no header, give a number, such as --column 1.")


def named_header(top: Sequence[str], column: str | None) -> Header | None:
    """Return the first line that names the text's column and is neither a title nor a row of data."""
    candidates = [header for number in range(1, len(top) + 1) if (header := _as_header(top, number, column))]
    if not candidates or (column is None and _is_data(top, candidates[0])):
        return None
    if len(candidates) > 1 and _is_title(top, *candidates[:2]):
        return candidates[1]
    return candidates[0]


def _are_headings(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Return whether a table's first row has a usual heading, or words where every row below has a number."""
    is_above_numbers = bool(below) and all(cells) and all(map(_has_number, below))
    return not _has_number(cells) and (is_above_numbers or any(map(is_usual_heading, cells)))


def _as_header(top: Sequence[str], line: int, column: str | None) -> Header | None:
    """Split a line by the delimiter that gives the most names, if one of them is the text's."""
    headers = []
    for delimiter in _DELIMITERS:
        names = _cells(top[line - 1], delimiter)
        if indices := text_columns(names, column):
            headers.append(Header(line=line, delimiter=delimiter, names=names, text_columns=indices))
    # A single column is read as CSV, whose quotes are never text.
    return max(headers, key=lambda header: (len(header.names), header.delimiter == ","), default=None)


def _rows_above(top: Sequence[str], header: Header) -> list[str]:
    """Return the lines above the header that are wide enough to be rows of its table."""
    return [line for line in top[: header.line - 1] if _filled(_cells(line, header.delimiter)) >= _filled(header.names)]


def _is_data(top: Sequence[str], header: Header) -> bool:
    """Return whether a line that says "text" is only a row of a table that began above it."""
    line = top[header.line - 1]
    delimiter, width = _commonest_split(top)
    if header.line > 1 and delimiter != header.delimiter and len(_cells(line, delimiter)) == width > 1:
        return True
    above = _rows_above(top, header)
    if not above or _has_number(header.names):
        return bool(above)
    if len(header.names) == 1:
        return len(above) > 1 and not all(" " in each for each in above)
    has_gap_above = not _filled(_cells(top[header.line - 2], header.delimiter))
    is_set_apart = has_gap_above and any(each.strip() for each in top[header.line : header.line + 1])
    # A title has a space after its comma, where a table has none.
    spaced = f"{header.delimiter} "
    are_titles = spaced not in line and all(spaced in each for each in above)
    return not (is_set_apart or are_titles or sum(map(is_usual_heading, header.names)) > 1)


def _is_title(top: Sequence[str], first: Header, second: Header) -> bool:
    """Return whether a lone word, which is also a column's name, stands above the real header."""
    is_table = _commonest_split(top) == (second.delimiter, len(second.names))
    is_prose = f"{second.delimiter} " in top[second.line - 1]
    return _filled(first.names) == 1 < _filled(second.names) and is_table and not is_prose


def _commonest_split(top: Sequence[str]) -> tuple[str, int]:
    """Return the delimiter that splits the most lines alike, and their width. That is 1 if none splits them."""
    lines = [line for line in top if line.strip()]
    text = "".join(lines)
    splits: Counter[tuple[str, int]] = Counter()
    for delimiter in _DELIMITERS:
        widths = [len(_cells(line, delimiter)) for line in lines]
        is_punctuation = delimiter != "\t" and text.count(delimiter) == text.count(f"{delimiter} ")
        is_stray = 2 * widths.count(1) > len(widths) and widths[0] == 1
        if not is_stray and (not is_punctuation or len(set(widths)) == 1):
            # The last lines come first, so that a title does not win a tie.
            splits.update((delimiter, width) for width in reversed(widths) if width > 1)
    return splits.most_common(1)[0][0] if splits else (",", 1)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return line.rstrip("\n").split(delimiter)


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _has_number(cells: Sequence[str]) -> bool:
    return any(map(_NUMBER.fullmatch, cells))
