"""Follows float values through a graph and its subgraphs, and tells where a node lies among the layers.

    inputs -> preprocessing -> layer -> ... -> layer -> postprocessing -> outputs
                                    |------------- hidden -------------------|

A layer is a node that 16 bits make faster or smaller: a weight layer, an embedding, or one of attention's MatMuls.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from modelgym_cli.graph.analysis.magnitudes import Magnitudes, is_float
from modelgym_cli.graph.analysis.transforms import is_transform
from modelgym_cli.graph.editing import CONTROL_FLOW, MATMULS_AND_CONVS, MOVES_VALUES, inputs_of, op_of, users_of

PRODUCTS = frozenset({"Einsum", "Gemm", "MatMul"})
LAYER_OPS = MATMULS_AND_CONVS | {"Attention", "DeformConv", "GRU", "LSTM", "RNN"}
_PICKS_EXTREMES = {"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "Relu"}
# Rounding their inputs gives the same result as rounding their outputs.
SELECTS_VALUES = MOVES_VALUES | _PICKS_EXTREMES | {"Cast", "Concat", "Neg", "Pad", "Where"}

# What lies between attention's MatMuls, and what rotary embeddings and caches put before them.
_AFTER_SOFTMAX = MOVES_VALUES | {"Cast", "Mul", "Where"}
_BEFORE_SOFTMAX = _AFTER_SOFTMAX | {"Add", "Clip", "Div", "Max", "Min", "Sub", "Sum", "Tanh"}
_WRITES_CACHE = {"Concat", "ScatterElements", "ScatterND", "TensorScatter"}
_BEFORE_ATTENTION = _AFTER_SOFTMAX | _WRITES_CACHE | {"Add", "Neg", "RotaryEmbedding", "Sub"}
# A table with shorter rows is more likely to hold features, statistics or ids than embeddings.
_NARROWEST_EMBEDDING = 32

NodeFilter = Callable[[ir.Node], bool]


class Dataflow:
    """The paths that float values take. A path ends where a value becomes an integer, a bool or a shape."""

    def __init__(self, model: ir.Model, magnitudes: Magnitudes) -> None:
        self.magnitudes = magnitudes
        self.nodes = list(model.graph.all_nodes())
        self.inputs = floats(model.graph.inputs)
        """The model's float inputs."""
        self._passed_to: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._passed_from: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
        for node in self.nodes:
            for source, target in _scope_crossings(node):
                if source is not None:
                    self._passed_to[source].append(target)
                    self._passed_from[target].append(source)

        attention_layers, self.attention = self._find_attention()
        """The nodes around attention's MatMuls, which TensorRT fuses only if all have one type."""
        self.layers = attention_layers | {node for node in self.nodes if self._has_weights(node)}
        self.layers -= {node for node in self.nodes if is_transform(node)}
        self.hidden = self.downstream(results_of(self.layers), lambda _: True)
        """The tensors that a layer has had a part in."""
        products = [node for node in self.nodes if op_of(node) in PRODUCTS and not is_transform(node)]
        self.layers |= {node for node in products if self.hidden_operands(node)}

    def downstream(self, values: Iterable[ir.Value], through: NodeFilter) -> set[ir.Value]:
        """Return these tensors, and those computed from them by nodes that `through` accepts."""

        def following(value: ir.Value) -> list[ir.Value]:
            users = [user for user in users_of(value) if op_of(user) not in CONTROL_FLOW and through(user)]
            return results_of(users) + self._passed_to.get(value, [])

        return _reachable(values, following)

    def upstream(self, values: Iterable[ir.Value], through: NodeFilter) -> set[ir.Value]:
        """Return these tensors, and those from which nodes that `through` accepts compute them."""

        def preceding(value: ir.Value) -> list[ir.Value]:
            node = value.producer()
            if node is None or op_of(node) in CONTROL_FLOW:
                return self._passed_from.get(value, [])
            return operands_of([node]) if through(node) else []

        return _reachable(values, preceding)

    def nodes_after(self, values: Iterable[ir.Value], through: NodeFilter) -> set[ir.Node]:
        """Return the nodes that `downstream` passes through."""
        return {user for user in readers_of(self.downstream(values, through)) if through(user)}

    def nodes_before(self, values: Iterable[ir.Value], through: NodeFilter) -> set[ir.Node]:
        """Return the nodes that `upstream` passes through."""
        return {node for node in producers_of(self.upstream(values, through)) if through(node)}

    def hidden_operands(self, node: ir.Node) -> list[ir.Value]:
        """Return those of the node's inputs that a layer has had a part in."""
        return [value for value in inputs_of(node) if value in self.hidden]

    def _has_weights(self, node: ir.Node) -> bool:
        op = op_of(node)
        if op in PRODUCTS:
            # Positions times a few frequencies, or one input times another, is only arithmetic.
            has_constant = not self.magnitudes.folded.isdisjoint(inputs_of(node))
            return has_constant and node.outputs[0] in self.magnitudes.activations
        if op == "Gather":
            return self._is_embedding_table(inputs_of(node)[0])
        # A plugin could hold anything.
        return op in LAYER_OPS or bool(node.domain)

    def _is_embedding_table(self, table: ir.Value) -> bool:
        if table not in self.magnitudes.folded or table.shape is None or len(table.shape) < 2:
            return False
        width = table.shape[-1]
        return isinstance(width, int) and width >= _NARROWEST_EMBEDDING

    def _find_attention(self) -> tuple[set[ir.Node], set[ir.Node]]:
        """Return the layers that attention is made of, and the nodes between and just before them."""
        folded = self.magnitudes.folded
        products = {node for node in self.nodes if op_of(node) in PRODUCTS and folded.isdisjoint(inputs_of(node))}
        layers = {node for node in self.nodes if op_of(node) == "Attention"}
        steps = set()
        for softmax in [node for node in self.nodes if op_of(node) == "Softmax"]:
            mixers = products & readers_of(self.downstream(softmax.outputs, is_one_of(_AFTER_SOFTMAX)))
            if not mixers:
                continue
            scores = self.upstream(inputs_of(softmax), is_one_of(_BEFORE_SOFTMAX))
            if scorers := products & producers_of(scores):
                layers |= scorers | mixers
                steps |= {softmax, *filter(is_one_of(_BEFORE_SOFTMAX), producers_of(scores))}
        return layers, steps | self.nodes_before(operands_of(layers), is_one_of(_BEFORE_ATTENTION))


def is_one_of(ops: Iterable[str]) -> NodeFilter:
    """Return a filter that accepts the nodes with these operators."""
    accepted = frozenset(ops)
    return lambda node: op_of(node) in accepted


def floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    """Return the float tensors among these."""
    return [value for value in values if value is not None and is_float(value)]


def operands_of(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """Return the nodes' float inputs."""
    return floats(value for node in nodes for value in node.inputs)


def results_of(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """Return the nodes' float outputs."""
    return floats(value for node in nodes for value in node.outputs)


def readers_of(values: Iterable[ir.Value]) -> set[ir.Node]:
    """Return the nodes that read these tensors' values."""
    return {user for value in values for user in users_of(value)}


def producers_of(values: Iterable[ir.Value]) -> set[ir.Node]:
    """Return the nodes that make these tensors."""
    return {node for value in values if (node := value.producer()) is not None}


def precedes_layer(value: ir.Value) -> bool:
    """Return whether a layer in the tensor's own graph depends on it. It looks no further than the first."""
    pending, seen = [value], {value}
    while pending:
        users = users_of(pending.pop())
        if any(op_of(user) in LAYER_OPS for user in users):
            return True
        results = set(results_of(users)) - seen
        seen |= results
        pending += results
    return False


def _reachable(values: Iterable[ir.Value], neighbours: Callable[[ir.Value], list[ir.Value]]) -> set[ir.Value]:
    found = set(values)
    pending = list(found)
    while pending:
        for value in neighbours(pending.pop()):
            if value not in found:
                found.add(value)
                pending.append(value)
    return found


def _scope_crossings(node: ir.Node) -> Iterator[tuple[ir.Value | None, ir.Value]]:
    """Yield each tensor that an If, a Loop or a Scan passes into or out of a subgraph, with what it becomes there."""
    op = op_of(node)
    if op == "If":
        for branch in ("then_branch", "else_branch"):
            yield from zip(node.attributes[branch].as_graph().outputs, node.outputs, strict=False)
    elif op in CONTROL_FLOW:
        body = node.attributes["body"].as_graph()
        yield from zip(node.inputs, body.inputs, strict=False)
        if op == "Loop":
            # Its body is also given the iteration and the condition, and returns the condition first.
            states, results = body.inputs[2:], body.outputs[1:]
        else:
            states, results = body.inputs[: -node.attributes["num_scan_inputs"].as_int()], body.outputs[:]
        yield from zip(results, states, strict=False)
        yield from zip(results, node.outputs, strict=False)
