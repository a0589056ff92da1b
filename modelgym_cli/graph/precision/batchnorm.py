"""Folds batch normalization's statistics away, since a variance rarely fits fp16."""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import (
    Editor,
    constant_array,
    constant_tensor,
    input_at,
    lazy_tensor,
    op_of,
)
from modelgym_cli.tensors.feeds import Array


def fold_batch_norms(model: ir.Model) -> None:
    """Into the convolution before it where there is one, else into its own scale and bias."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if op_of(node) != "BatchNormalization" or len(node.outputs) > 1:
            continue
        data = node.inputs[0]
        statistics = [array for value in node.inputs[1:] if (array := constant_array(value)) is not None]
        if data is None or data.dtype != ir.DataType.FLOAT or len(statistics) != 4:
            continue
        scale, bias, mean, variance = (array.astype(np.float64) for array in statistics)
        factor = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        shift = bias - mean * factor
        if not _fold_into_conv(editor, node, data, factor, shift):
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", 0.0)
            plain = {
                "scale": factor,
                "bias": shift,
                "mean": 0 * np.ones_like(mean),
                "var": np.ones_like(mean),
            }
            for index, (role, array) in enumerate(plain.items(), start=1):
                node.replace_input_with(index, editor.constant(f"{node.name}.{role}", array.astype(np.float32)))


def _fold_into_conv(editor: Editor, norm: ir.Node, data: ir.Value, factor: Array, shift: Array) -> bool:
    conv = data.producer()
    if conv is None or op_of(conv) != "Conv" or conv.graph is None or conv.graph is not norm.graph:
        return False
    weight = constant_tensor(conv.inputs[1])
    bias = np.zeros_like(shift) if input_at(conv, 2) is None else constant_array(conv.inputs[2])
    if weight is None or bias is None or len(data.uses()) > 1 or data.is_graph_output():
        return False
    per_filter = factor.reshape(-1, *[1] * (len(weight.shape) - 1))
    scaled = lazy_tensor(lambda: weight.numpy() * per_filter, weight.dtype, weight.shape.numpy())
    conv.resize_inputs(3)
    conv.replace_input_with(1, editor.constant(f"{conv.name}.weight", scaled))
    conv.replace_input_with(2, editor.constant(f"{conv.name}.bias", (bias * factor + shift).astype(np.float32)))
    # The convolution now makes the normalized tensor, so it takes that tensor's name.
    result = norm.outputs[0]
    result.replace_all_uses_with(data, replace_graph_outputs=True)
    conv.graph.remove(norm, safe=True)
    data.name = result.name
    return True
