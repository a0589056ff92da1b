"""Sizes that are not known until a run, in a form that can be compared.

Two sizes that compare equal are equal in every run. Two that do not may still be.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeGuard


@dataclass(frozen=True, kw_only=True)
class SymbolicSize:
    """An integer times some symbols, such as `12 * batch * sequence`. No symbol is ever negative."""

    factor: int
    symbols: tuple[int, ...]
    """Each symbol's number, in ascending order."""


Size = int | SymbolicSize
Dims = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    """Multiply sizes. The result is a plain integer where no symbol matters."""
    terms = [_as_symbolic(size) for size in sizes]
    symbols: list[int] = []
    for term in terms:
        symbols += term.symbols
    return _simplified(math.prod(term.factor for term in terms), symbols)


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """Divide two sizes, or return None unless the division is exact in every run."""
    top, bottom = _as_symbolic(dividend), _as_symbolic(divisor)
    if bottom.factor <= 0 or top.factor % bottom.factor:
        return None
    top_symbols, bottom_symbols = Counter(top.symbols), Counter(bottom.symbols)
    if bottom_symbols - top_symbols:
        return None
    return _simplified(top.factor // bottom.factor, list((top_symbols - bottom_symbols).elements()))


def is_non_negative(size: Size | None) -> TypeGuard[Size]:
    """Return whether a size is known to be at least 0 in every run."""
    return size is not None and _as_symbolic(size).factor >= 0


def fixed_sizes(sizes: Sequence[Size | None] | None) -> list[int] | None:
    """Return the sizes as integers, or None if any of them is symbolic or unknown."""
    if sizes is None:
        return None
    fixed = [size for size in sizes if isinstance(size, int)]
    return fixed if len(fixed) == len(sizes) else None


def _as_symbolic(size: Size) -> SymbolicSize:
    return size if isinstance(size, SymbolicSize) else SymbolicSize(factor=size, symbols=())


def _simplified(factor: int, symbols: Sequence[int]) -> Size:
    if factor == 0 or not symbols:
        return factor
    return SymbolicSize(factor=factor, symbols=tuple(sorted(symbols)))


class Symbols:
    """Names the results of arithmetic that `SymbolicSize` cannot hold. The same expression gets the same symbol."""

    def __init__(self) -> None:
        self._by_expression: dict[Hashable, SymbolicSize] = {}
        # For the result of a broadcast, the sizes that went into it.
        self._broadcast_from: dict[Size, frozenset[Size]] = {}
        # For `min(size, limit)` with a fixed limit above 1, that size.
        self._uncapped: dict[Size, Size] = {}

    def named(self, *expression: Hashable) -> SymbolicSize:
        """Return the symbol that stands for an expression, such as `("floor", a, b)`."""
        unused = SymbolicSize(factor=1, symbols=(len(self._by_expression),))
        return self._by_expression.setdefault(expression, unused)

    def fresh(self) -> SymbolicSize:
        """Return a symbol that equals no other."""
        return self.named(object())

    def total(self, sizes: Sequence[Size]) -> Size:
        """Add sizes. Their order does not matter."""
        fixed = sum(size for size in sizes if isinstance(size, int))
        symbolic = Counter(size for size in sizes if isinstance(size, SymbolicSize))
        if not symbolic:
            return fixed
        if len(symbolic) == 1 and not fixed:
            size, count = symbolic.popitem()
            return product([size, count])
        return self.named("sum", fixed, frozenset(symbolic.items()))

    def minimum(self, one: Size, other: Size) -> Size:
        """Return the smaller of two sizes."""
        if isinstance(one, int) and isinstance(other, int):
            return min(one, other)
        if one == other:
            return one
        capped = self.named("min", frozenset({one, other}))
        for size, limit in ((one, other), (other, one)):
            if isinstance(limit, int) and limit > 1:
                self._uncapped[capped] = size
        return capped

    def broadcast(self, shapes: Sequence[Dims]) -> Dims:
        """Return the shape that these shapes broadcast to."""
        rank = max(map(len, shapes))
        padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
        return tuple(self._broadcast_axis(sizes) for sizes in zip(*padded, strict=True))

    def _broadcast_axis(self, sizes: Sequence[Size]) -> Size:
        members: set[Size] = set()
        for size in sizes:
            members.update(self._broadcast_from.get(size, {size}))
        members.discard(1)
        # A position table cut to a length is 1 only when that length is, so the length decides.
        members -= {size for size in members if self._uncapped.get(size) in members}
        if not members:
            return 1
        if fixed := [size for size in members if isinstance(size, int)]:
            return max(fixed)
        if len(members) == 1:
            return members.pop()
        # Any of them may be 1 in a run, so the result is known to equal none of them.
        result = self.named("broadcast", frozenset(members))
        self._broadcast_from[result] = frozenset(members)
        return result
