"""The small reads and edits that passes share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelgym_cli.tensors.feeds import Array

HALF_TYPES = frozenset({ir.DataType.FLOAT16, ir.DataType.BFLOAT16})

# Operators whose output holds only values of their first input.
MOVES_VALUES = frozenset(
    {
        *("DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
        *("Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    }
)
MATMULS_AND_CONVS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
READS_SHAPE_ONLY = frozenset({"Shape", "Size"})
QDQ = frozenset({"QuantizeLinear", "DequantizeLinear"})


def op_of(node: ir.Node | None) -> str:
    """The operator's name, with its domain unless it is a standard one."""
    if node is None:
        return ""
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def inputs_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def constant_array(value: ir.Value | None) -> Array | None:
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def constant_scalar(value: ir.Value | None) -> float | None:
    tensor = constant_tensor(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def users_of(value: ir.Value) -> list[ir.Node]:
    """The nodes that read a tensor's values, not just its shape."""
    return [node for node in value.consumers() if op_of(node) not in READS_SHAPE_ONLY]


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        for node in graph:
            yield from node.outputs


def lazy_tensor(make: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]) -> ir.LazyTensor:
    """A weight that is worked out when it is written, so that only one is in memory at a time."""
    return ir.LazyTensor(
        lambda: ir.Tensor(np.asarray(make()).astype(dtype.numpy(), copy=False), dtype), dtype, ir.Shape(shape)
    )


class Editor:
    """Adds nodes and constants under names that no scope of the model uses."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken = {value.name for value in all_values(model)}
        self._taken |= {node.name for node in model.graph.all_nodes()}
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def constant(self, stem: str, data: Array | ir.TensorProtocol) -> ir.Value:
        """An initializer of the main graph, which every scope can read."""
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
        """A node with one output, not yet placed in a graph."""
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
        node = self.node(op_type, inputs, stem, dtype, attributes)
        anchor.prepend(node)
        return node.outputs[0]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Node:
        node = self.node("Cast", [value], f"{value.name}.{dtype.short_name()}", dtype, {"to": dtype.value})
        node.outputs[0].shape = None if value.shape is None else value.shape.copy()
        return node

    def cast_output(self, graph: ir.Graph, index: int, dtype: ir.DataType) -> None:
        """Give a graph's output this type, and keep its name."""
        inner = graph.outputs[index]
        cast = self.cast(inner, dtype)
        graph.append(cast)
        graph.outputs[index] = outer = cast.outputs[0]
        if inner.producer() is not None:
            inner.name, outer.name = outer.name, inner.name
