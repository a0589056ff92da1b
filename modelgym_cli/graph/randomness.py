"""Finds the nodes that draw random numbers, and makes them draw the same ones in every ONNX Runtime session."""

import onnx_ir as ir

from modelgym_cli.graph.editing import constant_scalar, input_at, op_of

_ALWAYS_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the nodes that draw random numbers, in the graph and in its functions."""
    nodes = list(model.graph.all_nodes())
    for function in model.functions.values():
        nodes += function.all_nodes()
    return [node for node in nodes if op_of(node) in _ALWAYS_RANDOM or _is_training_dropout(node)]


def _is_training_dropout(node: ir.Node) -> bool:
    training_mode = input_at(node, 2) if op_of(node) == "Dropout" else None
    return training_mode is not None and constant_scalar(training_mode) != 0


def seed_random_nodes(model: ir.Model, seed: int) -> None:
    """Give each random node a seed. Two sessions then draw the same numbers, as long as they make the same runs."""
    for index, node in enumerate(random_nodes(model)):
        number = 1000 * seed + index + 1
        is_integer = node.op_type == "Dropout"
        node.attributes["seed"] = ir.AttrInt64("seed", number) if is_integer else ir.AttrFloat32("seed", number)
