"""Decides which texts share a row of a packed model, and which rows share a run."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
    """The rows of one run, as pieces that follow each other with no gap. A piece is a text, or a row's empty tail."""

    texts: list[int]
    """Each piece's number in the batch. A tail has 0."""
    lengths: list[int]
    segments: list[int]
    """Each piece's number in its row, from 1. A tail has 0."""
    rows: int


def place(lengths: Array, row_length: int, most: RunSize, ladder: Sequence[int] = ()) -> Iterator[Placement]:
    """Place the texts first-fit, longest first, and yield one run at a time. Each length is from 1 to `row_length`.

    Filling one row after another with the longest text that still fits gives the same rows as first-fit, and a run is
    ready before the later ones have been thought about. `ladder` has the row counts that runs are rounded up to.
    """
    sizes = lengths.tolist()
    waiting: defaultdict[int, list[int]] = defaultdict(list)
    for text in reversed(range(len(sizes))):
        waiting[sizes[text]].append(text)
    # Bit n is set while a text of n tokens is left, so the longest that fits is found without a search.
    left = sum(1 << length for length in waiting)
    tokens_left = sum(sizes)
    while left:
        most_rows = _rows_to_take(-(-tokens_left // row_length), ladder) or most.rows
        texts: list[int] = []
        piece_lengths: list[int] = []
        segments: list[int] = []
        rows, free_places = 0, most.texts
        while left and free_places and rows < most_rows:
            room, segment = row_length, 0
            while free_places and (length := (left & ((2 << room) - 1)).bit_length() - 1) > 0:
                same_length = waiting[length]
                texts.append(same_length.pop())
                if not same_length:
                    left ^= 1 << length
                segment += 1
                segments.append(segment)
                piece_lengths.append(length)
                room -= length
                free_places -= 1
            if room:
                texts.append(0)
                segments.append(0)
                piece_lengths.append(room)
            rows += 1
            tokens_left -= row_length - room
        yield Placement(texts=texts, lengths=piece_lengths, segments=segments, rows=rows)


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
