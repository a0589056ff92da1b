"""Decides which texts share a row of a packed model, and which rows share a run."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modelgym_cli.tensors.feeds import Array

# Starting a run costs about as much as this many rows.
_ROWS_WORTH_A_RUN = 8


@dataclass(frozen=True, kw_only=True)
class RunSize:
    """The rows and texts of one run, or the most that a profile takes."""

    rows: int
    texts: int


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The texts of one run, in the order in which they lie in its rows."""

    texts: Array
    """Each text's number in the batch."""
    starts: Array
    """Where each text starts, as an index into the flattened rows."""
    rows: int


def place(lengths: Array, row_length: int, most: RunSize, ladder: Sequence[int] = ()) -> Iterator[Placement]:
    """Place the texts first-fit, longest first, and yield one run at a time. Each length is from 1 to `row_length`.

    Filling one row after another with the longest text that still fits gives the same rows as first-fit, and a run is
    ready before the later ones have been thought about. `ladder` has the row counts that runs are rounded up to.
    """
    by_length = np.argsort(lengths, kind="stable").tolist()
    counts = np.bincount(lengths)
    ends = counts.cumsum().tolist()
    upcoming = [0, *ends[:-1]]
    # Bit n is set while a text of n tokens is left, so the longest that fits is found without a search.
    left = int.from_bytes(np.packbits(counts > 0, bitorder="little").tobytes(), "little")
    tokens_left = int(lengths.sum())
    while left:
        most_rows = _rows_to_take(-(-tokens_left // row_length), ladder) or most.rows
        texts: list[int] = []
        starts: list[int] = []
        rows, room = 1, row_length
        while left and len(texts) < most.texts:
            length = (left & ((2 << room) - 1)).bit_length() - 1
            if length < 0:
                if rows == most_rows:
                    break
                rows, room = rows + 1, row_length
                continue
            texts.append(by_length[upcoming[length]])
            starts.append(rows * row_length - room)
            room -= length
            upcoming[length] += 1
            if upcoming[length] == ends[length]:
                left ^= 1 << length
        placed = np.array(texts)
        tokens_left -= int(lengths[placed].sum())
        yield Placement(texts=placed, starts=np.array(starts), rows=rows)


def _rows_to_take(needed: int, ladder: Sequence[int]) -> int | None:
    """Return the step below the rows that are needed, if it and a second run cost less than the step above."""
    index = bisect_left(ladder, needed)
    if index in (0, len(ladder)):
        return None
    below, above = ladder[index - 1], ladder[index]
    rest = ladder[bisect_left(ladder, needed - below)]
    return below if below + rest + _ROWS_WORTH_A_RUN < above else None


def rounded_up(needed: RunSize, ladder: Sequence[RunSize], most: RunSize) -> RunSize:
    """Return the size to run at. Each new size costs a kernel compilation and a CUDA graph, so there are few.

    Rows go up to the first step of the ladder that has room, or else to a power of two, as texts always do.
    """
    for step in ladder:
        if needed.rows <= step.rows and needed.texts <= step.texts:
            return RunSize(rows=step.rows, texts=min(_power_of_two(needed.texts), step.texts))
    return RunSize(rows=min(_power_of_two(needed.rows), most.rows), texts=min(_power_of_two(needed.texts), most.texts))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
