"""Finds attention: a product of two activations, then a Softmax, then another such product."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of, op_of

_ON_SCORES = frozenset({"Add", "Cast", "Div", "Flatten", "Max", "Mul", "Reshape", "Sub", "Tanh", "Where"})
_ON_WEIGHTS = frozenset({"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Where"})
_MOST_STEPS = 10


@dataclass(frozen=True)
class Attention:
    scores: ir.Node
    """The product of queries and keys."""
    steps: tuple[ir.Node, ...]
    """The scaling and masking between it and the Softmax."""
    softmax: ir.Node

    def operands(self) -> Iterator[tuple[ir.Node, int]]:
        """Where a mask, a bias or a factor meets the scores."""
        for previous, step in zip((self.scores, *self.steps), self.steps, strict=False):
            for index, value in enumerate(step.inputs):
                if value is not None and value is not previous.outputs[0] and op_of(step) != "Reshape":
                    yield step, index


def find_attention(graph: ir.Graph) -> list[Attention]:
    found = []
    for node in graph:
        if op_of(node) == "Softmax" and _is_multiplied(node.outputs[0], _MOST_STEPS // 2):
            paths = [[node]]
            for path in paths:
                if _multiplies_activations(path[0]):
                    found.append(Attention(path[0], tuple(path[1:-1]), node))
                    break
                if (path[0] is node or op_of(path[0]) in _ON_SCORES) and len(path) <= _MOST_STEPS:
                    paths += [[producer, *path] for producer in path[0].predecessors()]
    return found


def _multiplies_activations(node: ir.Node) -> bool:
    return op_of(node) == "MatMul" and all(value.const_value is None for value in inputs_of(node))


def _is_multiplied(weights: ir.Value, steps: int) -> bool:
    return any(
        _multiplies_activations(user)
        or (steps and op_of(user) in _ON_WEIGHTS and _is_multiplied(user.outputs[0], steps - 1))
        for user in weights.consumers()
    )
