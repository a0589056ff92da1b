"""Finds the groups of nodes that lose their accuracy in 16 bits, though each alone looks harmless."""

import onnx_ir as ir

from modelgym_cli.graph.editing import MOVES_VALUES, inputs_of, op_of, users_of

_KEEPS_PROBABILITY = MOVES_VALUES | {"Add", "Clip", "Div", "Max", "Mul", "ReduceMean", "ReduceSum", "Sub"}
# A longer chain after a Softmax or a Sigmoid is a network's own, such as a gated residual stream.
_LONGEST_PROBABILITY_CHAIN = 8


def is_square(node: ir.Node) -> bool:
    """Return whether the node is `x * x`."""
    return op_of(node) == "Mul" and node.inputs[0] is node.inputs[1]


def bias_after(layer: ir.Node) -> ir.Node | None:
    """Return the Add of a constant that alone reads the layer's result, if there is one."""
    users = users_of(layer.outputs[0])
    if len(users) != 1 or op_of(users[0]) != "Add":
        return None
    return users[0] if any(value.const_value is not None for value in inputs_of(users[0])) else None


def find_centering(model: ir.Model) -> set[ir.Node]:
    """Return the ReduceMean and the Sub of each `(x - mean(x)) ** 2`.

    In 16 bits a large mean would swallow the differences.
    """
    found = set()
    for node in model.graph.all_nodes():
        if op_of(node) != "Sub" or node.inputs[1] is None:
            continue
        mean = node.inputs[1].producer()
        if mean is not None and op_of(mean) == "ReduceMean" and _is_squared(node.outputs[0]):
            found.update([mean, node])
    return found


def _is_squared(value: ir.Value) -> bool:
    """Return whether a square or a power reads the tensor, directly or through one Cast."""
    users = users_of(value)
    for cast in [user for user in users if op_of(user) == "Cast"]:
        users += users_of(cast.outputs[0])
    return any(op_of(user) == "Pow" or is_square(user) for user in users)


def find_logs_of_probabilities(model: ir.Model) -> set[ir.Node]:
    """Return each Softmax or Sigmoid that leads to a Log, with that Log and the arithmetic between them."""
    chains: dict[ir.Value, set[ir.Node]] = {}
    found: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        op = op_of(node)
        chain: set[ir.Node] = set()
        for value in inputs_of(node):
            chain.update(chains.get(value, ()))
        if op in ("Sigmoid", "Softmax"):
            chains[node.outputs[0]] = {node}
        elif op == "Log" and chain:
            found |= chain | {node}
        elif op in _KEEPS_PROBABILITY and 0 < len(chain) < _LONGEST_PROBABILITY_CHAIN:
            chains |= dict.fromkeys(node.outputs, chain | {node})
    return found
