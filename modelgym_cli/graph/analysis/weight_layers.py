"""Finds the MatMul and Conv layers that can run in 8 bits, and the tensors whose ranges they need."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelgym_cli.graph.editing import MOVES_VALUES, Editor, inputs_of, lazy_tensor, op_of, users_of
from modelgym_cli.tensors.feeds import Array

CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
WEIGHT_LAYER_OPS = CONVOLUTIONS | {"Gemm", "MatMul"}
# The key, in a layer's `node.meta`, of what its input was called when ranges were measured, before any speed rewrite.
CALIBRATION_NAME = "range_name"

# Their output's values are among their input's, so the input's scale still covers it.
_WITHIN_INPUT_RANGE = MOVES_VALUES | {"Cast", "Concat", "GlobalMaxPool", "MaxPool"}
# Their output holds all of their input's values, so its scale covers the input too.
_SAME_VALUES = frozenset({"Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightLayer:
    """A Conv, ConvTranspose, Gemm or MatMul that multiplies an activation by a constant weight."""

    node: ir.Node
    activation: ir.Value
    weight: ir.TensorProtocol
    output_axis: int
    """The weight's axis of output channels."""
    weight_slot: int = 1
    """The weight's position among the node's inputs. Only a MatMul can have it first."""

    @property
    def name(self) -> str:
        """The node's name."""
        return self.node.name or ""

    @property
    def calibration_name(self) -> str:
        """The name under which the activation's range is measured and looked up."""
        return self.node.meta.get(CALIBRATION_NAME) or self.activation.name or ""

    @property
    def activation_slot(self) -> int:
        """The activation's position among the node's inputs."""
        return 1 - self.weight_slot

    @property
    def is_convolution(self) -> bool:
        """Whether it is a Conv or a ConvTranspose."""
        return self.node.op_type in CONVOLUTIONS

    @property
    def is_grouped_conv_transpose(self) -> bool:
        """Whether it is a ConvTranspose with groups, whose `output_axis` counts the channels of one group only."""
        return self.node.op_type == "ConvTranspose" and self.node.attributes.get_int("group", 1) != 1

    @property
    def is_linear(self) -> bool:
        """Whether it applies a matrix to the activation's last axis, which is what smoothing needs."""
        if self.is_convolution or self.node.attributes.get_int("transA", 0) != 0:
            return False
        return self.weight_slot == 1 and len(self.weight.shape) == 2

    def matrix(self) -> Array:
        """Return a linear layer's weight as [inputs, outputs]."""
        weight: Array = self.weight.numpy()
        return weight if self.output_axis == 1 else weight.T

    def macs(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """Count the multiply-accumulates at these tensor shapes. Without the shape it needs, give the weight's size."""
        dims = self.weight.shape.numpy()
        if self.node.op_type == "ConvTranspose":
            # Each input value meets a whole slice of the weight, where elsewhere each output value does.
            shape = shapes.get(self.calibration_name)
            per_value = self.weight.size // dims[0]
        else:
            shape = shapes.get(self.node.outputs[0].name or "")
            per_value = self._macs_per_output()
        return self.weight.size if shape is None else math.prod(shape) * per_value

    def _macs_per_output(self) -> int:
        dims = self.weight.shape.numpy()
        if self.node.op_type == "MatMul":
            # The weight may be a batch of matrices, so only the axis that is summed over counts.
            return dims[-1] if self.weight_slot == 0 else dims[-2]
        return self.weight.size // dims[self.output_axis]


@dataclass(frozen=True, kw_only=True)
class ResidualInput:
    """The skip input of an Add that follows a convolution."""

    add: ir.Node
    slot: int

    @property
    def value(self) -> ir.Value:
        """The tensor that the Add reads there now."""
        return inputs_of(self.add)[self.slot]


def fold_weight_transposes(model: ir.Model) -> None:
    """Replace each Transpose of an fp32 constant by a constant.

        before:  MatMul(x, Transpose(w))
        after:   MatMul(x, w_transposed)

    Exporters leave a Transpose on tied or large weights, which hides that they are constant.
    """
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if op_of(node) != "Transpose" or node.outputs[0].is_graph_output():
            continue
        tensor = inputs_of(node)[0].const_value
        if tensor is not None and tensor.dtype == ir.DataType.FLOAT:
            order = list(node.attributes.get_ints("perm") or reversed(range(len(tensor.shape))))
            node.outputs[0].replace_all_uses_with(editor.constant(f"{node.name}.weight", _transposed(tensor, order)))


def _transposed(tensor: ir.TensorProtocol, order: list[int]) -> ir.TensorProtocol:
    shape = [tensor.shape.numpy()[axis] for axis in order]
    return lazy_tensor(lambda: tensor.numpy().transpose(order), tensor.dtype, shape)


def find_weight_layers(model: ir.Model) -> list[WeightLayer]:
    """Return the layers that have an fp32 weight of two or more axes, in graph order and from every scope."""
    layers = []
    for node in model.graph.all_nodes():
        if op_of(node) in WEIGHT_LAYER_OPS and (layer := _as_weight_layer(node)):
            layers.append(layer)
    return layers


def _as_weight_layer(node: ir.Node) -> WeightLayer | None:
    operands = inputs_of(node)
    slot = 0 if node.op_type == "MatMul" and operands[1].const_value is None else 1
    weight = operands[slot].const_value
    activation = operands[1 - slot]
    if weight is None or activation.const_value is not None:
        return None
    if weight.dtype != ir.DataType.FLOAT or len(weight.shape) < 2 or not weight.size:
        return None
    output_axis = {
        "Conv": 0,
        "ConvTranspose": 1,
        "Gemm": 1 - node.attributes.get_int("transB", 0),
        "MatMul": len(weight.shape) - 2 + slot,
    }[node.op_type]
    return WeightLayer(node=node, activation=activation, weight=weight, output_axis=output_axis, weight_slot=slot)


def residual_inputs(layers: Sequence[WeightLayer]) -> list[ResidualInput]:
    """Return the skip input of each Add that is the only reader of one of these convolutions.

    Quantizing that input lets TensorRT fuse the sum into the convolution and write 8 bits.
    """
    found: dict[ir.Node, ResidualInput] = {}
    for layer in layers:
        result = layer.node.outputs[0]
        users = users_of(result)
        if not layer.is_convolution or len(users) != 1 or op_of(users[0]) != "Add":
            continue
        add = users[0]
        skip = ResidualInput(add=add, slot=1 - add.inputs.index(result))
        if skip.value.const_value is None and skip.value is not result:
            found.setdefault(add, skip)
    return list(found.values())


def activations_to_quantize(layers: Sequence[WeightLayer]) -> list[ir.Value]:
    """Return the tensors that need a range for these layers to run in 8 bits: their inputs, and the skip inputs."""
    return [layer.activation for layer in layers] + [skip.value for skip in residual_inputs(layers)]


def scale_for(value: ir.Value, scales: Mapping[str, float]) -> float | None:
    """Return the tensor's own scale, or one carried to it through operators that keep values."""
    scale = _scale_from_before(value, scales)
    return _scale_from_after(value, scales) if scale is None else scale


def _scale_from_before(value: ir.Value, scales: Mapping[str, float]) -> float | None:
    """Return the largest scale among the tensors that this one's values come from, if they all have one."""
    found = []
    pending = [value]
    seen = {value}
    while pending:
        current = pending.pop()
        if current.name in scales:
            found.append(scales[current.name or ""])
            continue
        node = current.producer()
        if node is None or op_of(node) not in _WITHIN_INPUT_RANGE:
            return None
        sources = inputs_of(node) if node.op_type == "Concat" else inputs_of(node)[:1]
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return max(found)


def _scale_from_after(value: ir.Value, scales: Mapping[str, float]) -> float | None:
    """Return the scale of the nearest tensor that is this one reshaped."""
    while reshaped := [user.outputs[0] for user in users_of(value) if op_of(user) in _SAME_VALUES]:
        for each in reshaped:
            if each.name in scales:
                return scales[each.name or ""]
        value = reshaped[0]
    return None
