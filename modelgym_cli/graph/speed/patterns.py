"""Matches a fixed group of nodes that is written as its formula.

    x = tensor()
    silu = op("Mul", x, op("Sigmoid", x), commutes=True)
    if found := match(silu, value):
        found[x]  # The ir.Value that stands for x.

`onnxscript.rewriter` reads much the same, but it replaces nodes with newly named ones, and users know
nodes by name. So this only matches, and each pass edits the graph itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of, op_of
from modelgym_cli.graph.speed.context import producer_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Pattern:
    """Stands for one tensor. Used twice in a formula, it must match the same tensor both times."""

    ops: tuple[str, ...] = ()
    operands: tuple["Pattern", ...] = ()
    commutes: bool = False
    is_constant: bool = False


def tensor() -> Pattern:
    """Return a pattern for any tensor."""
    return Pattern()


def constant() -> Pattern:
    """Return a pattern for any constant."""
    return Pattern(is_constant=True)


def op(name: str | tuple[str, ...], *operands: Pattern, commutes: bool = False) -> Pattern:
    """Return a pattern for the output of this operator, or of any of several. Further inputs are not looked at."""
    return Pattern(ops=(name,) if isinstance(name, str) else name, operands=operands, commutes=commutes)


_Bindings = Mapping[Pattern, ir.Value]


class Match:
    """The tensor that each part of a formula matched."""

    def __init__(self, bindings: _Bindings) -> None:
        self._bindings = bindings

    def __getitem__(self, pattern: Pattern) -> ir.Value:
        return self._bindings[pattern]

    def node(self, pattern: Pattern) -> ir.Node:
        """Return the node that an `op` pattern matched."""
        return producer_of(self[pattern])

    def nodes(self) -> list[ir.Node]:
        """Return every node that was matched."""
        return [self.node(pattern) for pattern in self._bindings if pattern.ops]


def match(pattern: Pattern, value: ir.Value) -> Match | None:
    """Match a formula against the nodes that compute `value`."""
    bindings = _bind(pattern, value, {})
    return None if bindings is None else Match(bindings)


def _bind(pattern: Pattern, value: ir.Value, bindings: _Bindings) -> _Bindings | None:
    if pattern in bindings:
        return bindings if bindings[pattern] is value else None
    if pattern.is_constant and value.const_value is None:
        return None
    bindings = {**bindings, pattern: value}
    if not pattern.ops:
        return bindings
    node = value.producer()
    if node is None or op_of(node) not in pattern.ops:
        return None
    bound = _bind_inputs(pattern.operands, node, bindings)
    if bound is None and pattern.commutes:
        return _bind_inputs(pattern.operands[::-1], node, bindings)
    return bound


def _bind_inputs(operands: Sequence[Pattern], node: ir.Node, bindings: _Bindings) -> _Bindings | None:
    inputs = inputs_of(node)
    if len(inputs) < len(operands):
        return None
    for operand, value in zip(operands, inputs, strict=False):
        bound = _bind(operand, value, bindings)
        if bound is None:
            return None
        bindings = bound
    return bindings
