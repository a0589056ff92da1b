"""Chooses the shapes to which the parts of a ragged run are padded."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from modelgym_cli.errors import InputError
from modelgym_cli.settings.shapes import ShapeProfile
from modelgym_cli.tensors.padding import LENGTH_STEP

# What a run costs before its first token, in tokens: about this for BERT-base on an H100.
_OVERHEAD_TOKENS = 1000
# A profile for one exact shape gets faster kernels than a range does.
_EXACT_SHAPE_DISCOUNT = 0.75
# The step between lengths grows by LENGTH_STEP each time that the length passes a multiple of this.
_STEP_GROWS_EVERY = 128


def run_cost(tokens: int, *, is_exact: bool) -> float:
    """Estimate what a run of this many tokens costs, on a profile for exactly its shape or on a range."""
    return (_OVERHEAD_TOKENS + tokens) * (_EXACT_SHAPE_DISCOUNT if is_exact else 1)


class PartShape(NamedTuple):
    """The shape of one part's mask."""

    rows: int
    length: int


class PartShapes:
    """A few of the shapes that an engine takes, each with an estimate of what a run at it costs.

    They are few because each new shape costs a kernel compilation and a CUDA graph. Each length is a
    multiple of `multiple`.
    """

    def __init__(self, mask_bounds: Iterable[ShapeProfile], multiple: int = 1) -> None:
        self._costs: dict[PartShape, float] = {}
        for bounds in mask_bounds:
            for shape in _shapes_within(bounds, multiple):
                cost = run_cost(shape.rows * shape.length, is_exact=bounds.min == bounds.max)
                self._costs[shape] = min(cost, self._costs.get(shape, cost))
        self.lengths = {shape.length for shape in self._costs}
        self.cheapest = functools.lru_cache(4096)(self._cheapest)

    def _cheapest(self, rows: int, length: int) -> PartShape:
        """Return the shape of at least this length that costs least for each of the `rows` that it takes."""
        cost_per_row = {
            shape: cost / min(shape.rows, rows) for shape, cost in self._costs.items() if shape.length >= length
        }
        if not cost_per_row:
            raise InputError(
                f"A row has {length} tokens, and the engine takes {max(self.lengths)}.",
                "Cut the text, or build with a larger --seq-len.",
            )
        return min(cost_per_row, key=lambda shape: (cost_per_row[shape], shape))

    def shortest_and_longest(self) -> tuple[PartShape, PartShape]:
        """Return the shortest and the longest of the shapes with the fewest rows."""
        shortest = min(self._costs)
        return shortest, max(shape for shape in self._costs if shape.rows == shortest.rows)


def _shapes_within(bounds: ShapeProfile, multiple: int) -> list[PartShape]:
    min_rows, min_length = bounds.min
    max_rows, max_length = bounds.max
    lengths = _ladder(min_length, max_length, _next_length)
    if len(lengths) == 1:
        # The range is under one step. A ragged run needs two lengths, so add one if the range has room.
        lengths = sorted({max(min_length, max_length // 2), max_length})
    lengths = sorted({length + -length % multiple for length in lengths})
    shapes: list[PartShape] = []
    for rows in _ladder(min_rows, max_rows, _next_power_of_two):
        shapes.extend(PartShape(rows, length) for length in lengths)
    return shapes


def _ladder(low: int, high: int, step: Callable[[int], int]) -> list[int]:
    """Return the sizes from `low` on that repeated steps from 0 reach, ending with `high` itself."""
    sizes = []
    size = step(0)
    while size < high:
        if size >= low:
            sizes.append(size)
        size = step(size)
    return [*sizes, high]


def _next_power_of_two(size: int) -> int:
    return max(1, 2 * size)


def _next_length(length: int) -> int:
    return length + LENGTH_STEP * (1 + length // _STEP_GROWS_EVERY)
