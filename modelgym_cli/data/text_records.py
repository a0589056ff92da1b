"""Reads texts for work that needs good samples, and no result for each row."""

from collections.abc import Iterator
from pathlib import Path

from modelgym_cli.data.rows import BlankTextError, read_rows

# One text, or a pair of them.
Record = tuple[str, ...]


def read_records(path: Path, column: str | None) -> Iterator[Record]:
    """Yield the texts in a file. A row with a blank text is skipped, and any other bad row raises its problem."""
    for row in read_rows(path, column):
        if row.problem is None:
            yield row.texts
        elif not isinstance(row.problem, BlankTextError):
            raise row.problem
