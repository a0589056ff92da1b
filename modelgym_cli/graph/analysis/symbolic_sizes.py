"""Sizes that are not known until a run, in a form that can be compared.

Two sizes that compare equal are equal in every run. Two that do not may still be.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Unknown:
    """A whole number times some symbols, none of which is negative."""

    factor: int
    symbols: tuple[int, ...]


Size = int | Unknown
Dims = tuple[Size, ...]


def product(sizes: Iterable[Size]) -> Size:
    parts = [size if isinstance(size, Unknown) else Unknown(size, ()) for size in sizes]
    symbols = sorted(symbol for part in parts for symbol in part.symbols)
    factor = math.prod(part.factor for part in parts)
    return Unknown(factor, tuple(symbols)) if symbols and factor else factor


def exact_quotient(whole: Size, part: Size) -> Size | None:
    top, bottom = (size if isinstance(size, Unknown) else Unknown(size, ()) for size in (whole, part))
    if bottom.factor <= 0 or top.factor % bottom.factor or Counter(bottom.symbols) - Counter(top.symbols):
        return None
    left = Counter(top.symbols) - Counter(bottom.symbols)
    return product([Unknown(top.factor // bottom.factor, tuple(left.elements()))])


def is_natural(size: Size | None) -> bool:
    return size is not None and (size.factor if isinstance(size, Unknown) else size) >= 0


class Symbols:
    """Gives the same symbol to the same expression."""

    def __init__(self) -> None:
        self._by_expression: dict[Hashable, Unknown] = {}
        self._members: dict[Size, frozenset[Size]] = {}
        self._uncapped: dict[Size, Size] = {}

    def named(self, *expression: Hashable) -> Unknown:
        return self._by_expression.setdefault(expression, Unknown(1, (len(self._by_expression),)))

    def fresh(self) -> Unknown:
        return self.named(object())

    def total(self, sizes: Sequence[Size]) -> Size:
        known = sum(size for size in sizes if isinstance(size, int))
        rest = Counter(size for size in sizes if isinstance(size, Unknown))
        if not rest:
            return known
        if len(rest) == 1 and not known:
            return product(rest.popitem())
        return self.named("sum", known, frozenset(rest.items()))

    def smaller(self, one: Size, other: Size) -> Size:
        if isinstance(one, int) and isinstance(other, int):
            return min(one, other)
        if one == other:
            return one
        capped = self.named("min", frozenset({one, other}))
        for size, cap in ((one, other), (other, one)):
            if isinstance(cap, int) and cap > 1:
                self._uncapped[capped] = size
        return capped

    def broadcast(self, shapes: Sequence[Dims]) -> Dims:
        rank = max(map(len, shapes))
        padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
        return tuple(self._widest(sizes) for sizes in zip(*padded, strict=True))

    def _widest(self, sizes: Sequence[Size]) -> Size:
        members = {member for size in sizes for member in self._members.get(size, {size})} - {1}
        # A position table cut to a length is 1 only when that length is.
        members -= {size for size in members if self._uncapped.get(size) in members}
        if fixed := [size for size in members if isinstance(size, int)]:
            return max(fixed)
        if len(members) < 2:
            return members.pop() if members else 1
        widest = self.named("broadcast", frozenset(members))
        self._members[widest] = frozenset(members)
        return widest
