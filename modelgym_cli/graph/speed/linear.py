"""A linear layer, `x @ weight + bias` with constant weights, whether the file writes it as MatMul or as Gemm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import input_at, inputs_of, lazy_tensor, op_of
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.tensors.feeds import Array


@dataclass(frozen=True, kw_only=True)
class Linear:
    """The weights that a node had when it was read. Later edits to the node do not change them."""

    node: ir.Node
    weight: ir.TensorProtocol
    bias: ir.TensorProtocol | None
    is_transposed: bool
    """Whether the weight is stored as [out_features, in_features]."""

    @property
    def in_features(self) -> int:
        """The size of the input's last axis."""
        rows, columns = self.weight.shape.numpy()
        return columns if self.is_transposed else rows

    @property
    def out_features(self) -> int:
        """The size of the output's last axis."""
        rows, columns = self.weight.shape.numpy()
        return rows if self.is_transposed else columns

    def read_weight(self) -> Array:
        """Load the weight as [in_features, out_features]."""
        array: Array = self.weight.numpy()
        return array.T if self.is_transposed else array

    def read_bias(self) -> Array:
        """Load the bias as [out_features]. A layer without one gives zeros."""
        if self.bias is None:
            return np.zeros(self.out_features, self.weight.dtype.numpy())
        return self.bias.numpy().ravel()


def as_linear(node: ir.Node | None) -> Linear | None:
    """Read a node as a linear layer, if it is one."""
    if node is None or op_of(node) not in ("Gemm", "MatMul") or _scales_or_transposes_input(node):
        return None
    data, weight = (value.const_value for value in inputs_of(node)[:2])
    if data is not None or weight is None or len(weight.shape) != 2 or not weight.dtype.is_floating_point():
        return None
    bias = input_at(node, 2)
    linear = Linear(
        node=node,
        weight=weight,
        bias=None if bias is None else bias.const_value,
        is_transposed=bool(node.attributes.get_int("transB", 0)),
    )
    return linear if bias is None or is_bias_for(linear, bias) else None


def _scales_or_transposes_input(node: ir.Node) -> bool:
    attributes = node.attributes
    is_scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
    return is_scaled or bool(attributes.get_int("transA", 0))


def is_bias_for(linear: Linear, value: ir.Value) -> bool:
    """Return whether a tensor is a constant with one number for each of the layer's outputs."""
    width = linear.out_features
    return value.const_value is not None and value.const_value.shape.numpy() in ((width,), (1, width))


def set_weights(
    context: RewriteContext,
    linear: Linear,
    suffix: str,
    *,
    out_features: int,
    make_weight: Callable[[], Array],
    make_bias: Callable[[], Array] | None = None,
) -> None:
    """Give the layer's node new constants, since the old ones may be shared.

    The two functions return what `read_weight` and `read_bias` would, and are not called until the values
    are needed. Without `make_bias`, the node's bias is left alone. `suffix` goes into the constants' names.
    """
    node = linear.node

    def constant(role: str, make: Callable[[], Array], shape: Sequence[int]) -> ir.Value:
        return context.editor.constant(f"{node.name}.{suffix}.{role}", lazy_tensor(make, linear.weight.dtype, shape))

    if linear.is_transposed:
        node.replace_input_with(1, constant("weight", lambda: make_weight().T, (out_features, linear.in_features)))
    else:
        node.replace_input_with(1, constant("weight", make_weight, (linear.in_features, out_features)))
    if make_bias is not None:
        set_bias(node, constant("bias", make_bias, (out_features,)))


def set_bias(node: ir.Node, bias: ir.Value) -> None:
    """Give a Gemm this bias. A MatMul of two matrices becomes a Gemm."""
    node.op_type = "Gemm"
    node.resize_inputs(3)
    node.replace_input_with(2, bias)
