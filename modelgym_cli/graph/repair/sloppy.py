"""Corrects what ONNX Runtime lets pass, and the ONNX checker or TensorRT does not."""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import (
    Editor,
    all_values,
    constant_array,
    input_at,
    inputs_of,
    op_of,
    opset_of,
    swap_names,
)
from modelgym_cli.graph.repair.rule import Writer
from modelgym_cli.tensors.signature import axis_named

# From here on GroupNormalization has a scale for each channel. The checker refuses the form before it.
_GROUP_NORMALIZATION_OPSET = 21
_PAD_AXES = 3


def forget_empty_axis_names(model: ir.Model) -> None:
    """Leave the axes named `?`, or of size -1, unnamed. TensorRT takes two axes of one name to be equal."""
    for value in all_values(model):
        if value.shape is None:
            continue
        stated = [axis if isinstance(axis, int) else axis.value for axis in value.shape]
        meant = [axis_named(axis) for axis in stated]
        if meant != stated:
            value.shape = ir.Shape(meant)


def write_validly(model: ir.Model) -> bool:
    """Rewrite the nodes that the checker would refuse, and return whether there were any.

    before:  STFT(signal [batch, samples])       GroupNormalization(x) at opset 18
    after:   STFT(signal [batch, samples, 1])    Reshape(InstanceNormalization(x [batch, groups, rest]))
    """
    nodes = list(model.graph.all_nodes())
    transforms = [node for node in nodes if op_of(node) == "STFT" and _rank(inputs_of(node)[0]) == 2]
    is_old = opset_of(model) < _GROUP_NORMALIZATION_OPSET
    norms = [node for node in nodes if is_old and op_of(node) == "GroupNormalization"]
    pads = [node for node in nodes if op_of(node) == "Pad" and _is_int32(input_at(node, _PAD_AXES))]
    if not transforms and not norms and not pads:
        return False
    editor = Editor(model)
    for node in pads:
        # ONNX allows int32 axes, but its checker reads constant ones as int64.
        if (axes := constant_array(node.inputs[_PAD_AXES])) is not None:
            node.replace_input_with(_PAD_AXES, editor.constant(f"{node.name}.axes", axes.astype(np.int64)))
    for node in transforms:
        node.replace_input_with(0, Writer(editor, node).add("Unsqueeze", node.inputs[0], [2]))
    for node in norms:
        old, new = node.outputs[0], _group_normalization(node, Writer(editor, node))
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        swap_names(old, new)
    return True


def _is_int32(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.INT32


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def _group_normalization(node: ir.Node, writer: Writer) -> ir.Value:
    x, scale, bias = inputs_of(node)
    groups = node.attributes["num_groups"].as_int()
    ones = np.ones(groups, (scale.dtype or ir.DataType.FLOAT).numpy())
    grouped = writer.add("Reshape", x, [0, groups, -1])
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    if scale.shape == (groups,):
        normed = writer.add("InstanceNormalization", grouped, scale, bias, epsilon=epsilon)
    else:
        # Some exporters gave it a scale for each channel before ONNX did.
        normed = writer.add("InstanceNormalization", grouped, ones, np.zeros_like(ones), epsilon=epsilon)
        scale, bias = (writer.add("Unsqueeze", each, [1]) for each in (scale, bias))
        by_scale = writer.add("Concat", [0], writer.add("Shape", scale, end=1), [-1], axis=0)
        normed = writer.add("Add", writer.add("Mul", writer.add("Reshape", normed, by_scale), scale), bias)
    return writer.add("Reshape", normed, writer.add("Shape", x))
