"""Reads the rows of a CSV or TSV file."""

import csv
import itertools
import logging
from collections.abc import Callable, Iterator

from modelgym_cli.data.rows.columns import label_index, no_label_column, warn_of_half_a_pair
from modelgym_cli.data.rows.header import Header, find_header
from modelgym_cli.data.rows.row import Row, row_of
from modelgym_cli.errors import InputError

_log = logging.getLogger(__name__)

# A title and a few notes may stand above the header.
TOP_LINES = 20
# This bounds the memory that a quote which never closes can take.
_LONGEST_CELL = 2**24


def table_rows(
    lines: Iterator[str],
    name: str,
    column: str | None,
    label_column: str | None,
    on_blank: Callable[[], None] = lambda: None,
) -> Iterator[Row]:
    """Yield the rows of a table, whatever its delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    top = list(itertools.islice(lines, TOP_LINES))
    header = find_header(top, name, column)
    names, place, width = header.names, f"{name}, line", len(header.names)
    label_at = label_index(names, label_column)
    if label_column is not None and label_at is None:
        raise no_label_column(name, names, label_column)
    if column is None:
        warn_of_half_a_pair(name, names, header.text_columns)
    for line, cells in _split(itertools.chain(top[header.line :], lines), name, header):
        if not "".join(cells).strip():
            on_blank()
            continue
        # Files that were joined together repeat their header.
        if header.line and width > 1 and cells == names:
            continue
        if "".join(cells[width:]).strip() or (len(cells) < width and not header.line):
            fault = f"{place} {line}: it has {len(cells)} cells, and the table has {width} columns."
            yield Row((), line, None, InputError(f"Cannot read {fault}", _quoting_hint(header)))
            continue
        cells += [""] * (width - len(cells))
        label = None if label_at is None else cells[label_at].strip() or None
        yield row_of([cells[index] for index in header.text_columns], label, place, line)


def _split(lines: Iterator[str], name: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and its cells. A quoted cell may run over several lines."""
    number = header.line + 1
    # A TSV file of one column has no tabs to show where its rows end.
    warns_of_joins = len(header.names) == 1 and name.lower().endswith(".tsv")
    for line in lines:
        taken = [line]
        try:
            cells = _quoted_cells(taken, lines, header) if '"' in line else _plain_cells(line, header)
        except csv.Error as error:
            if header.delimiter != "\t":
                raise InputError(f"Cannot read {name}, line {number}: {error}.", _quoting_hint(header)) from None
            # Many programs write TSV with no quoting at all.
            _log.warning("%s has a stray quote in line %d, so from there on its quotes are read as text.", name, number)
            yield from enumerate((_plain_cells(each, header) for each in itertools.chain(taken, lines)), start=number)
            return
        if len(taken) > 1 and header.delimiter == "\t" and _are_whole_rows([taken[0], taken[-1]], header):
            raise InputError(
                f"In {name}, lines {number} to {number + len(taken) - 1} are either one quoted text or rows with "
                "stray quotes.",
                _quoting_hint(header) + " Or give the samples as .jsonl or .txt.",
            )
        if len(taken) > 1 and warns_of_joins:
            _log.warning("A quote in line %d of %s joins lines. For one text a line, use .txt.", number, name)
            warns_of_joins = False
        yield number, cells
        number += len(taken)


def _plain_cells(line: str, header: Header) -> list[str]:
    # With one column, a delimiter can only be part of the text.
    return [line] if len(header.names) == 1 else line.rstrip("\n").split(header.delimiter)


def _quoted_cells(taken: list[str], lines: Iterator[str], header: Header) -> list[str]:
    """Split the row that starts with the line in `taken`, and add to that list any further lines that it takes."""

    def row_lines() -> Iterator[str]:
        yield taken[0]
        for line in lines:
            taken.append(line)
            yield line

    if len(header.names) == 1 and not taken[0].lstrip().startswith('"'):
        return taken[:1]
    cells = next(csv.reader(row_lines(), delimiter=header.delimiter, skipinitialspace=True, strict=True))
    return ["".join(taken)] if len(header.names) == 1 < len(cells) else cells


def _are_whole_rows(lines: list[str], header: Header) -> bool:
    return all(len(_plain_cells(line, header)) == len(header.names) for line in lines)


def _quoting_hint(header: Header) -> str:
    return f'Put a text that holds {header.delimiter!r} or " in double quotes, and double the quotes inside it.'
