"""A constant matrix applied to a tensor's last axis, whether the file writes it as MatMul or as Gemm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import input_at, inputs_of, lazy_tensor, op_of
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.tensors.feeds import Array


@dataclass(frozen=True)
class Linear:
    """What a node held when it was read. Later edits to the node do not change it."""

    node: ir.Node
    weight: ir.TensorProtocol
    bias: ir.TensorProtocol | None
    is_transposed: bool

    @property
    def depth(self) -> int:
        return self.weight.shape.numpy()[self.is_transposed]

    @property
    def width(self) -> int:
        return self.weight.shape.numpy()[not self.is_transposed]

    def matrix(self) -> Array:
        """[depth, width]"""
        array: Array = self.weight.numpy()
        return array.T if self.is_transposed else array

    def offsets(self) -> Array:
        return np.zeros(self.width, self.weight.dtype.numpy()) if self.bias is None else self.bias.numpy().ravel()


def as_linear(node: ir.Node | None) -> Linear | None:
    if node is None or op_of(node) not in ("Gemm", "MatMul"):
        return None
    data, weight = (value.const_value for value in inputs_of(node)[:2])
    if data is not None or weight is None or len(weight.shape) != 2 or not weight.dtype.is_floating_point():
        return None
    attributes, bias = node.attributes, input_at(node, 2)
    if attributes.get_int("transA", 0) or {attributes.get_float(name, 1.0) for name in ("alpha", "beta")} != {1}:
        return None
    linear = Linear(node, weight, None if bias is None else bias.const_value, bool(attributes.get_int("transB", 0)))
    return linear if bias is None or is_row_of(bias, linear.width) else None


def is_row_of(value: ir.Value, width: int) -> bool:
    return value.const_value is not None and value.const_value.shape.numpy() in ((width,), (1, width))


def set_weights(
    context: RewriteContext,
    linear: Linear,
    suffix: str,
    width: int,
    matrix: Callable[[], Array],
    offsets: Callable[[], Array] | None,
) -> None:
    """Give the node new constants, since the old ones may be shared."""

    def constant(role: str, make: Callable[[], Array], shape: Sequence[int]) -> ir.Value:
        return context.editor.constant(f"{node.name}.{suffix}.{role}", lazy_tensor(make, linear.weight.dtype, shape))

    node = linear.node
    if linear.is_transposed:
        node.replace_input_with(1, constant("weight", lambda: matrix().T, (width, linear.depth)))
    else:
        node.replace_input_with(1, constant("weight", matrix, (linear.depth, width)))
    if offsets is not None:
        node.op_type = "Gemm"
        node.resize_inputs(3)
        node.replace_input_with(2, constant("bias", offsets, (width,)))
