"""Outputs that are the indices of a largest or smallest value, where a tie makes two answers right."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of, op_of
from modelgym_cli.tensors.feeds import Array

_KEEPS_ORDER = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Ranking:
    scores: ir.Value
    axis: int

    def forgive_ties(self, scores: Array, expected: Array, actual: Array, closeness: float) -> Array:
        """`actual`, with each index that points at an equally good score replaced by the expected one."""
        if expected.shape != actual.shape or not scores.size or np.array_equal(expected, actual):
            return actual
        shape = list(scores.shape)
        shape[self.axis] = -1
        want, got = (array.astype(np.int64).reshape(shape) for array in (expected, actual))
        is_distinct = (np.diff(np.sort(got, self.axis), axis=self.axis) != 0).all(self.axis, keepdims=True)
        is_valid = (got >= 0) & (got < scores.shape[self.axis]) & is_distinct
        values = scores.astype(np.float64)
        picked, best = (np.take_along_axis(values, each, self.axis) for each in (np.where(is_valid, got, 0), want))
        margin = closeness * np.abs(best).max(self.axis, keepdims=True) if scores.dtype.kind == "f" else 0
        is_tie = is_valid & (np.abs(picked - best) <= margin)
        return np.where(is_tie.reshape(actual.shape), expected.astype(actual.dtype), actual)


def rankings(model: ir.Model) -> dict[str, Ranking]:
    found = {}
    for output in model.graph.outputs:
        value = output
        while (node := value.producer()) is not None and op_of(node) in _KEEPS_ORDER:
            value = inputs_of(node)[0]
        if node is not None and (op_of(node), value.index()) in (("TopK", 1), ("ArgMax", 0), ("ArgMin", 0)):
            axis = node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)
            found[output.name or ""] = Ranking(inputs_of(node)[0], axis)
    return found
