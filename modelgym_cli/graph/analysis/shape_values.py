"""Follows the values of the short vectors with which a graph works out shapes."""

from collections.abc import Sequence

import onnx_ir as ir

from modelgym_cli.graph.analysis.symbolic_sizes import Dims, Size, Symbols, exact_quotient, is_natural, product
from modelgym_cli.graph.editing import op_of

# None stands for an entry that is not known.
Contents = tuple[Size | None, ...]
# Longer vectors are data, not shapes.
MOST_ENTRIES = 16


def compute_contents(
    node: ir.Node, operands: Sequence[Contents | None], input_dims: Dims | None, symbols: Symbols
) -> Contents | None:
    """For a node whose output is a scalar or a vector."""
    op = op_of(node)
    if op == "Shape" and input_dims is not None:
        return input_dims[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    known = [entries for entries in operands if entries is not None]
    if not known or operands[0] is None:
        return None
    first = known[0]
    if op in ("Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return first
    if op == "Cast":
        return first if node.attributes.get_int("to") in (ir.DataType.INT32, ir.DataType.INT64) else None
    if len(known) < len(operands):
        return None
    if op == "Concat":
        return tuple(entry for entries in known for entry in entries)
    numbers = [entry for entries in known[1:] for entry in entries if isinstance(entry, int)]
    has_numbers = len(numbers) == sum(map(len, known[1:]))
    if op == "Gather" and has_numbers and all(-len(first) <= index < len(first) for index in numbers):
        return tuple(first[index] for index in numbers)
    if op == "Slice" and has_numbers and numbers[3:] in ([], [1]):
        return first[numbers[0] : numbers[1]]
    if op == "ConstantOfShape" and len(first) == 1 and isinstance(first[0], int) and first[0] <= MOST_ENTRIES:
        fill = node.attributes.get_tensor("value")
        return (int(fill.numpy().item()),) * first[0] if fill is not None and fill.dtype.is_integer() else None
    if op in ("Add", "Div", "Equal", "Mul", "Sub", "Where") and all(known):
        length = max(map(len, known))
        columns = zip(*(entries * length if len(entries) == 1 else entries for entries in known), strict=False)
        return tuple(_entry(op, column, symbols) for column in columns)
    return None


def _entry(op: str, operands: Contents, symbols: Symbols) -> Size | None:
    if op == "Where":
        return operands[1 if operands[0] else 2] if isinstance(operands[0], int) else None
    left, right = operands
    if left is None or right is None:
        return None
    are_numbers, are_natural = isinstance(left, int) and isinstance(right, int), all(map(is_natural, operands))
    if op == "Mul":
        return product([left, right])
    if op == "Equal":
        differ = are_numbers or (-1 in operands and any(map(is_natural, operands)))
        return 1 if left == right else 0 if differ else None
    if op == "Add":
        return symbols.total([left, right]) if are_numbers or are_natural else None
    if op == "Sub":
        return symbols.total([left, product([-1, right])]) if are_numbers or right == 0 else None
    if not are_natural or right == 0:
        return None
    if isinstance(left, int) and isinstance(right, int):
        return left // right
    return exact_quotient(left, right) or symbols.named("floor", left, right)
