"""Finds attention: `MatMul(Softmax(MatMul(queries, keys)), values)`, where all three are activations."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of, op_of

# What may lie on either side of the Softmax, and how many such nodes in a row.
_BEFORE_SOFTMAX = frozenset({"Add", "Cast", "Div", "Flatten", "Max", "Min", "Mul", "Reshape", "Sub", "Tanh", "Where"})
_AFTER_SOFTMAX = frozenset({"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Where"})
_MAX_STEPS_BEFORE = 9
_MAX_STEPS_AFTER = 5


@dataclass(frozen=True, kw_only=True)
class Attention:
    """The nodes that turn queries and keys into attention probabilities."""

    scores: ir.Node
    """The MatMul of queries and keys."""
    steps: tuple[ir.Node, ...]
    """The scaling and masking between it and the Softmax, in order."""
    softmax: ir.Node

    def operands(self) -> Iterator[tuple[ir.Node, int]]:
        """Yield each step and input index at which a mask, a bias or a factor meets the scores."""
        for previous, step in zip((self.scores, *self.steps), self.steps, strict=False):
            if op_of(step) == "Reshape":
                continue
            for index, value in enumerate(step.inputs):
                if value is not None and value is not previous.outputs[0]:
                    yield step, index


def find_attention(graph: ir.Graph) -> list[Attention]:
    """Return the attention blocks of this graph, without those of its subgraphs."""
    found = []
    for node in graph:
        if op_of(node) != "Softmax" or not _reaches_matmul(node.outputs[0], _MAX_STEPS_AFTER):
            continue
        if attention := _trace_to_scores(node):
            found.append(attention)
    return found


def _trace_to_scores(softmax: ir.Node) -> Attention | None:
    """Search backwards, breadth first, for the nearest MatMul of two activations."""
    paths = deque([producer] for producer in softmax.predecessors())
    while paths:
        path = paths.popleft()
        first = path[0]
        if _multiplies_activations(first):
            return Attention(scores=first, steps=tuple(path[1:]), softmax=softmax)
        if op_of(first) in _BEFORE_SOFTMAX and len(path) <= _MAX_STEPS_BEFORE:
            paths.extend([producer, *path] for producer in first.predecessors())
    return None


def _reaches_matmul(probabilities: ir.Value, steps_left: int) -> bool:
    for user in probabilities.consumers():
        if _multiplies_activations(user):
            return True
        if steps_left and op_of(user) in _AFTER_SOFTMAX and _reaches_matmul(user.outputs[0], steps_left - 1):
            return True
    return False


def _multiplies_activations(node: ir.Node) -> bool:
    return op_of(node) == "MatMul" and all(value.const_value is None for value in inputs_of(node))
