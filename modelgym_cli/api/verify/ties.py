"""Finds outputs that are the indices of the largest or smallest scores, where a tie makes two answers right."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of, op_of
from modelgym_cli.tensors.feeds import Array

_KEEPS_ORDER = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# The operators that give indices, each with the position of that output.
_INDEX_OUTPUTS = (("TopK", 1), ("ArgMax", 0), ("ArgMin", 0))


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The scores that an output's indices point into."""

    scores: ir.Value
    axis: int

    def forgive_ties(self, scores: Array, expected: Array, actual: Array, tolerance: float) -> Array:
        """Return `actual`, with each index that points at an equally good score replaced by the expected index."""
        if expected.shape != actual.shape or not scores.size or np.array_equal(expected, actual):
            return actual
        shape = list(scores.shape)
        shape[self.axis] = -1
        wanted = expected.astype(np.int64).reshape(shape)
        given = actual.astype(np.int64).reshape(shape)
        has_no_repeats = (np.diff(np.sort(given, self.axis), axis=self.axis) != 0).all(self.axis, keepdims=True)
        is_valid = (given >= 0) & (given < scores.shape[self.axis]) & has_no_repeats

        values = scores.astype(np.float64)
        best = np.take_along_axis(values, wanted, self.axis)
        picked = np.take_along_axis(values, np.where(is_valid, given, 0), self.axis)
        margin = tolerance * np.abs(best).max(self.axis, keepdims=True) if scores.dtype.kind == "f" else 0
        is_tie = is_valid & (np.abs(picked - best) <= margin)
        return np.where(is_tie.reshape(actual.shape), expected.astype(actual.dtype), actual)


def find_rankings(model: ir.Model) -> dict[str, Ranking]:
    """Return the ranking behind each output that holds the indices of a TopK, an ArgMax or an ArgMin."""
    found = {}
    for output in model.graph.outputs:
        value = output
        while (node := value.producer()) is not None and op_of(node) in _KEEPS_ORDER:
            value = inputs_of(node)[0]
        if node is not None and (op_of(node), value.index()) in _INDEX_OUTPUTS:
            axis = node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)
            found[output.name or ""] = Ranking(scores=inputs_of(node)[0], axis=axis)
    return found
