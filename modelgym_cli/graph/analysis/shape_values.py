"""Evaluates the short integer vectors with which a graph works out shapes."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from modelgym_cli.graph.analysis.symbolic_sizes import (
    Dims,
    Size,
    Symbols,
    exact_quotient,
    fixed_sizes,
    is_non_negative,
    product,
)
from modelgym_cli.graph.editing import op_of

# The values of a vector, or of a scalar. None stands for one that is not known.
Entries = tuple[Size | None, ...]
# Longer vectors are data, not shapes.
MAX_ENTRIES = 16

_KEEPS_ENTRIES = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def evaluate(
    node: ir.Node, operands: Sequence[Entries | None], input_dims: Dims | None, symbols: Symbols
) -> Entries | None:
    """Return the entries of a node's scalar or vector output, or None if they cannot be followed.

    `operands` holds the entries of each input, and `input_dims` is the shape of the first.
    """
    op = op_of(node)
    if op == "Shape" and input_dims is not None:
        return input_dims[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    if not operands:
        return None
    if op in _KEEPS_ENTRIES or (op == "Cast" and node.attributes.get_int("to") in _INDEX_TYPES):
        return operands[0]
    known = [entries for entries in operands if entries is not None]
    return _compute(node, known, symbols) if len(known) == len(operands) else None


def _compute(node: ir.Node, known: Sequence[Entries], symbols: Symbols) -> Entries | None:
    """Evaluate an operator that needs the entries of all its inputs."""
    op = op_of(node)
    if op == "Concat":
        return _concatenate(known)
    if op == "Gather":
        return _gather(known[0], known[1])
    if op == "Slice":
        return _slice(known[0], _concatenate(known[1:]))
    if op == "ConstantOfShape":
        return _fill(node, known[0])
    if op == "Where" or op in _ARITHMETIC:
        return _elementwise(op, known, symbols)
    return None


def _concatenate(vectors: Sequence[Entries]) -> Entries:
    return sum(vectors, ())


def _gather(data: Entries, indices: Entries) -> Entries | None:
    fixed = fixed_sizes(indices)
    if fixed is None or not all(-len(data) <= index < len(data) for index in fixed):
        return None
    return tuple(data[index] for index in fixed)


def _slice(data: Entries, bounds: Entries) -> Entries | None:
    """Slice a vector. `bounds` holds the start and the end, and then the axis and the step if they are given."""
    fixed = fixed_sizes(bounds)
    if fixed is None or fixed[3:] not in ([], [1]):
        return None
    start, end = fixed[:2]
    return data[start:end]


def _fill(node: ir.Node, shape: Entries) -> Entries | None:
    if len(shape) != 1 or not isinstance(shape[0], int) or shape[0] > MAX_ENTRIES:
        return None
    fill = node.attributes.get_tensor("value")
    if fill is None or not fill.dtype.is_integer():
        return None
    return (int(fill.numpy().item()),) * shape[0]


def _elementwise(op: str, operands: Sequence[Entries], symbols: Symbols) -> Entries | None:
    if not all(operands):
        return None
    length = max(map(len, operands))
    broadcast = [entries * length if len(entries) == 1 else entries for entries in operands]
    return tuple(_one_entry(op, column, symbols) for column in zip(*broadcast, strict=False))


def _one_entry(op: str, operands: Entries, symbols: Symbols) -> Size | None:
    if op == "Where":
        condition, if_true, if_false = operands
        if not isinstance(condition, int):
            return None
        return if_true if condition else if_false
    left, right = operands
    if left is None or right is None:
        return None
    return _ARITHMETIC[op](left, right, symbols)


# A symbol is never negative, so none of these may give one to a result that could be.


def _add(left: Size, right: Size, symbols: Symbols) -> Size | None:
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    return symbols.total([left, right]) if is_non_negative(left) and is_non_negative(right) else None


def _subtract(left: Size, right: Size, _: Symbols) -> Size | None:
    if isinstance(left, int) and isinstance(right, int):
        return left - right
    return left if right == 0 else None


def _multiply(left: Size, right: Size, _: Symbols) -> Size:
    return product([left, right])


def _divide(left: Size, right: Size, symbols: Symbols) -> Size | None:
    if not is_non_negative(left) or not is_non_negative(right) or right == 0:
        return None
    if isinstance(left, int) and isinstance(right, int):
        return left // right
    return exact_quotient(left, right) or symbols.named("floor", left, right)


def _equal(left: Size, right: Size, _: Symbols) -> Size | None:
    if left == right:
        return 1
    if isinstance(left, int) and isinstance(right, int):
        return 0
    # PyTorch's `expand` compares each size with -1.
    if -1 in (left, right) and (is_non_negative(left) or is_non_negative(right)):
        return 0
    return None


_ARITHMETIC: dict[str, Callable[[Size, Size, Symbols], Size | None]] = {
    "Add": _add,
    "Div": _divide,
    "Equal": _equal,
    "Mul": _multiply,
    "Sub": _subtract,
}
