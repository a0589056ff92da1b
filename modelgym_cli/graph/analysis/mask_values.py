"""Works out which numbers an attention mask can hold, such as 0 and -3.4e38, without running the graph."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.magnitudes import Magnitudes, fill_value, is_float
from modelgym_cli.graph.editing import MOVES_VALUES, inputs_of, is_one_minus, op_of
from modelgym_cli.tensors.feeds import Array

# Every number that a tensor can hold, or None where they are many or not known.
Values = frozenset[float] | None

# A mask is made in a few steps, from a few numbers. Anything beyond these is a bias or another part of the network.
_MAX_DEPTH = 32
_MAX_VALUES = 16

_FLAGS = frozenset({0.0, 1.0})
_ARITHMETIC: dict[str, np.ufunc] = {
    "Add": np.add,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Sub": np.subtract,
    "Sum": np.add,
}


class MaskValues:
    """Follows the numbers from a mask's constants. A padding mask is taken to hold zeros and ones."""

    def __init__(self, magnitudes: Magnitudes) -> None:
        self._magnitudes = magnitudes
        self._known: dict[ir.Value, Values] = {}

    def of(self, value: ir.Value, depth_left: int = _MAX_DEPTH) -> Values:
        """Return every number that the tensor can hold."""
        if value not in self._known:
            self._known[value] = self._evaluate(value, depth_left) if depth_left else None
        return self._known[value]

    def _evaluate(self, value: ir.Value, depth_left: int) -> Values:
        if value.const_value is not None:
            return _distinct(value.const_value.numpy())
        if not is_float(value):
            return _FLAGS
        node = value.producer()
        if node is None or value in self._magnitudes.activations:
            return None
        values = _evaluate_node(node, functools.partial(self.of, depth_left=depth_left - 1))
        return _FLAGS if values is None and is_one_minus(node) else values


def _evaluate_node(node: ir.Node, values_of: Callable[[ir.Value], Values]) -> Values:
    op, inputs = op_of(node), inputs_of(node)
    if op in MOVES_VALUES or (op == "Cast" and node.outputs[0].dtype == ir.DataType.FLOAT):
        return values_of(inputs[0])
    if op in _ARITHMETIC:
        return functools.reduce(functools.partial(_combine, _ARITHMETIC[op]), map(values_of, inputs))
    zero = frozenset({0.0})
    match op:
        case "ConstantOfShape":
            return frozenset({fill_value(node)})
        case "Neg":
            return _combine(np.subtract, zero, values_of(inputs[0]))
        case "Trilu":
            return _union([zero, values_of(inputs[0])])
        case "Where" if _is_cast_of(inputs[0], inputs[2]):
            # In `x.masked_fill(x.bool(), lowest)`, only the zeros of x are left.
            return _union([zero, values_of(inputs[1])])
        case "Concat" | "ScatterND" | "Where" if node.attributes.get_string("reduction", "none") == "none":
            return _union([values_of(each) for each in inputs if is_float(each)])
    return None


def _is_cast_of(condition: ir.Value, source: ir.Value) -> bool:
    node = condition.producer()
    while node is not None and op_of(node) == "Cast":
        if node.inputs[0] is source:
            return True
        node = inputs_of(node)[0].producer()
    return False


def _combine(operation: np.ufunc, left: Values, right: Values) -> Values:
    if left is None or right is None:
        return None
    # In fp32, as in the graph, two masks of the lowest float add up to -inf.
    with np.errstate(over="ignore", invalid="ignore"):
        return _distinct(operation.outer(np.array([*left], np.float32), np.array([*right], np.float32)))


def _union(parts: Sequence[Values]) -> Values:
    known = [part for part in parts if part is not None]
    return frozenset().union(*known) if len(known) == len(parts) else None


def _distinct(array: Array) -> Values:
    numbers = np.unique(array.astype(np.float32))
    return None if numbers.size > _MAX_VALUES or np.isnan(numbers).any() else frozenset(numbers.tolist())
