"""Holds the operator groups, and the small reads and edits, that passes share."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelgym_cli.tensors.feeds import Array

HALF_TYPES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})

_RESHAPES = {"DepthToSpace", "Flatten", "Reshape", "SpaceToDepth", "Squeeze", "Transpose", "Unsqueeze"}
_SELECTS = {"Gather", "GatherElements", "GatherND", "Slice", "Split"}
# Operators whose output holds only values of their first input.
MOVES_VALUES = frozenset(_RESHAPES | _SELECTS | {"Dropout", "Expand", "Identity", "Tile"})
CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
MATMULS_AND_CONVS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
READS_SHAPE_ONLY = frozenset({"Shape", "Size"})
QDQ = frozenset({"QuantizeLinear", "DequantizeLinear"})


def op_of(node: ir.Node | None) -> str:
    """Return the operator's name, with its domain unless it is a standard one. No node gives an empty name."""
    if node is None:
        return ""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def opset_of(model: ir.Model) -> int:
    """Return the model's version of the standard operators, or 0 if it uses none."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, without the optional ones that are left out."""
    return [value for value in node.inputs if value is not None]


def tensors_of(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs and then its outputs."""
    return [*inputs_of(node), *node.outputs]


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """Return the input at this position, or None if it is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def ancestors(nodes: Iterable[ir.Node | None], stop_at: Container[ir.Node] = ()) -> set[ir.Node]:
    """Return these nodes and all that they depend on, as far back as those in `stop_at`, which are left out."""
    found = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node not in stop_at and node not in found:
            found.add(node)
            pending += node.predecessors()
    return found


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor of an initializer or a Constant node without reading its data, or None for anything else."""
    return None if value is None else ir.convenience.get_const_tensor(value)


def constant_array(value: ir.Value | None) -> Array | None:
    """Read a constant's data. Return None for anything else."""
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def constant_scalar(value: ir.Value | None) -> float | None:
    """Read a constant of one element, whatever its rank. Return None for anything else."""
    tensor = constant_tensor(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def is_one_minus(node: ir.Node) -> bool:
    """Return whether the node is `1 - x`, which is how a mask is inverted."""
    return op_of(node) == "Sub" and constant_scalar(node.inputs[0]) == 1


def users_of(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that read a tensor's values, not just its shape."""
    return [node for node in value.consumers() if op_of(node) not in READS_SHAPE_ONLY]


def is_read(value: ir.Value) -> bool:
    """Return whether a node reads the tensor, or its graph gives it."""
    return bool(value.uses()) or value.is_graph_output()


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    """Yield every input, initializer and node output, in every scope."""
    for graph in model.graphs():
        yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        for node in graph:
            yield from node.outputs


def swap_names(first: ir.Value, second: ir.Value) -> None:
    """Exchange two tensors' names, so that one can take the other's place in outputs and calibration tables."""
    first.name, second.name = second.name, first.name


def lazy_tensor(make: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]) -> ir.LazyTensor:
    """Return a weight that is worked out when it is written, so that only one is in memory at a time."""

    def evaluate() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(make()).astype(dtype.numpy(), copy=False), dtype)

    return ir.LazyTensor(evaluate, dtype, ir.Shape(shape))


class Editor:
    """Adds nodes and constants under names that no scope of the model uses."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken = {value.name for value in all_values(model)}
        self._taken |= {node.name for node in model.graph.all_nodes()}
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        """Reserve and return an unused name: `stem`, or else `stem_1`, `stem_2` and so on."""
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def constant(self, stem: str, data: Array | ir.TensorProtocol) -> ir.Value:
        """Add an initializer to the main graph, which every scope can read."""
        tensor = ir.tensor(data) if isinstance(data, np.ndarray) else data
        value = ir.Value(
            name=self.fresh(stem),
            shape=ir.Shape(tensor.shape.numpy()),
            type=ir.TensorType(tensor.dtype),
            const_value=tensor,
        )
        self.model.graph.register_initializer(value)
        return value

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        dtype: ir.DataType | None,
        attributes: Mapping[str, Any] | None = None,
    ) -> ir.Node:
        """Make a node with one output of type `dtype`, named after `stem`. It is not yet placed in a graph."""
        output = ir.Value(name=self.fresh(stem), type=None if dtype is None else ir.TensorType(dtype))
        name = self.fresh(f"{output.name}/{op_type}")
        return ir.node(op_type, inputs, attributes, outputs=[output], name=name)

    def before(
        self,
        anchor: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        dtype: ir.DataType | None,
        attributes: Mapping[str, Any] | None = None,
    ) -> ir.Value:
        """Make a node as `node` does, put it just before `anchor`, and return its output."""
        node = self.node(op_type, inputs, stem, dtype, attributes)
        anchor.prepend(node)
        return node.outputs[0]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Node:
        """Make a Cast of the tensor. It is not yet placed in a graph."""
        node = self.node("Cast", [value], f"{value.name}.{dtype.short_name()}", dtype, {"to": dtype.value})
        node.outputs[0].shape = None if value.shape is None else value.shape.copy()
        return node

    def cast_output(self, graph: ir.Graph, index: int, dtype: ir.DataType) -> None:
        """Give a graph's output this type, and keep its name."""
        inner = graph.outputs[index]
        cast = self.cast(inner, dtype)
        graph.append(cast)
        outer = cast.outputs[0]
        graph.outputs[index] = outer
        if inner.producer() is not None:
            swap_names(inner, outer)
