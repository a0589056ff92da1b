"""Finds the products that can run in 8 bits, and the tensors whose ranges they need."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.graph.editing import MOVES_VALUES, Editor, inputs_of, lazy_tensor, op_of, users_of
from modelgym_cli.tensors.feeds import Array

CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
# Their output's values are among their input's, so the input's scale still covers it.
_WITHIN_INPUT_RANGE = MOVES_VALUES | {"Cast", "Concat", "GlobalMaxPool", "MaxPool"}
_SAME_VALUES = frozenset({"Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


# A product's note of what its input was called when ranges were measured, before any speed rewrite.
CALIBRATION_NAME = "range_name"


@dataclass(frozen=True, eq=False)
class WeightLayer:
    """An activation times a constant weight."""

    node: ir.Node
    activation: ir.Value
    weight: ir.TensorProtocol
    output_axis: int
    """The weight's axis of output channels."""
    weight_slot: int = 1

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def tensor(self) -> str:
        return self.node.meta.get(CALIBRATION_NAME) or self.activation.name or ""

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type in CONVOLUTIONS

    @property
    def is_linear(self) -> bool:
        """A matrix applied to the activation's last axis, which is what smoothing needs."""
        plain = not self.is_convolution and self.weight_slot == 1 and len(self.weight.shape) == 2
        return plain and not self.node.attributes.get_int("transA", 0)

    def matrix(self) -> Array:
        """A linear product's weight as [inputs, outputs]."""
        weight: Array = self.weight.numpy()
        return weight if self.output_axis == 1 else weight.T

    def work(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """Multiply-adds at these tensor shapes. Without them, the weight's size."""
        dims = self.weight.shape.numpy()
        # Each value on the side that the weight's first axis faces meets a whole slice of it.
        if self.node.op_type == "ConvTranspose":
            shape, per_value = shapes.get(self.tensor), self.weight.size // dims[0]
        else:
            depth = dims[-1 if self.weight_slot == 0 else -2] if len(dims) > 2 and not self.is_convolution else None
            shape = shapes.get(self.node.outputs[0].name or "")
            per_value = depth or self.weight.size // dims[self.output_axis]
        return self.weight.size if shape is None else math.prod(shape) * per_value


def fold_weight_transposes(model: ir.Model) -> None:
    """Exporters leave a Transpose on tied or large weights, which hides that they are constant."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        tensor = inputs_of(node)[0].const_value if op_of(node) == "Transpose" else None
        if tensor is not None and tensor.dtype == ir.DataType.FLOAT and not node.outputs[0].is_graph_output():
            order = list(node.attributes.get_ints("perm") or reversed(range(len(tensor.shape))))
            node.outputs[0].replace_all_uses_with(editor.constant(f"{node.name}.weight", _transposed(tensor, order)))


def _transposed(tensor: ir.TensorProtocol, order: list[int]) -> ir.TensorProtocol:
    shape = [tensor.shape.numpy()[axis] for axis in order]
    return lazy_tensor(lambda: tensor.numpy().transpose(order), tensor.dtype, shape)


def find_weight_layers(model: ir.Model) -> list[WeightLayer]:
    products = []
    for node in model.graph.all_nodes():
        op = op_of(node)
        if op not in CONVOLUTIONS | {"Gemm", "MatMul"}:
            continue
        operands = inputs_of(node)[:2]
        slot = 0 if operands[1].const_value is None and op == "MatMul" else 1
        weight, activation = operands[slot].const_value, operands[1 - slot]
        if weight is None or activation.const_value is not None or len(weight.shape) < 2:
            continue
        if weight.dtype != ir.DataType.FLOAT or not weight.size:
            continue
        axes = {
            "Conv": 0,
            "ConvTranspose": 1,
            "Gemm": 1 - node.attributes.get_int("transB", 0),
            "MatMul": len(weight.shape) - 2 + slot,
        }
        products.append(WeightLayer(node, activation, weight, axes[op], slot))
    return products


def residual_inputs(products: Sequence[WeightLayer]) -> list[tuple[ir.Node, int]]:
    """Each Add after one of these convolutions, with the position of its skip input.

    Quantizing that input lets TensorRT fuse the sum into the convolution and write 8 bits.
    """
    found: dict[ir.Node, int] = {}
    for product in products:
        result = product.node.outputs[0]
        users = users_of(result)
        if product.is_convolution and len(users) == 1 and op_of(users[0]) == "Add":
            other = 1 - users[0].inputs.index(result)
            if inputs_of(users[0])[other].const_value is None and users[0].inputs[other] is not result:
                found.setdefault(users[0], other)
    return list(found.items())


def scale_for(value: ir.Value, scales: Mapping[str, float]) -> float | None:
    """The tensor's own scale, or one carried to it through operators that keep values."""
    own = _scale_from_before(value, scales)
    while own is None:
        reshaped = [user.outputs[0] for user in users_of(value) if op_of(user) in _SAME_VALUES]
        if not reshaped:
            return None
        value = next((each for each in reshaped if each.name in scales), reshaped[0])
        own = scales.get(value.name or "")
    return own


def _scale_from_before(value: ir.Value, scales: Mapping[str, float]) -> float | None:
    found, pending, seen = [], [value], {value}
    while pending:
        current = pending.pop()
        node = current.producer()
        if current.name in scales:
            found.append(scales[current.name or ""])
        elif node is None or op_of(node) not in _WITHIN_INPUT_RANGE:
            return None
        else:
            sources = [each for each in inputs_of(node)[: None if node.op_type == "Concat" else 1] if each not in seen]
            seen.update(sources)
            pending += sources
    return max(found)
