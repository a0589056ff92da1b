"""Folds batch normalization's statistics away, since a variance rarely fits fp16.

With `factor = scale / sqrt(variance + epsilon)` and `shift = bias - mean * factor`:

    before:  BatchNormalization(Conv(x, w, b), scale, bias, mean, variance)
    after:   Conv(x, w * factor, b * factor + shift)

Where there is no convolution to take them:

    before:  BatchNormalization(x, scale, bias, mean, variance)
    after:   BatchNormalization(x, factor, shift, 0, 1)

Where the folded constants would leave fp16's range, the node is left as it is, and the conversion keeps it wider.
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.folding import channel_amax, leaves_fp16_range, overflows_fp16
from modelgym_cli.graph.editing import Editor, constant_array, constant_tensor, input_at, inputs_of, lazy_tensor, op_of
from modelgym_cli.tensors.feeds import Array

# A channel whose scale is under this share of the largest has been trained away, and its weights may vanish.
_DEAD_SCALE = 2.0**-8


def fold_batch_norms(model: ir.Model) -> None:
    """Fold each fp32 BatchNormalization into the convolution before it, or else into its own scale and bias."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if op_of(node) != "BatchNormalization" or len(node.outputs) > 1:
            continue
        data = node.inputs[0]
        arrays = [constant_array(value) for value in node.inputs[1:]]
        parameters = [array.astype(np.float64) for array in arrays if array is not None]
        if data is None or data.dtype != ir.DataType.FLOAT or len(parameters) != 4:
            continue
        scale, bias, mean, variance = parameters
        factor = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        shift = bias - mean * factor
        is_live = np.abs(scale) >= _DEAD_SCALE * np.abs(scale).max(initial=0)
        if _fold_into_conv(editor, node, factor, shift, is_live):
            continue
        if not leaves_fp16_range(scale, factor * is_live) and not overflows_fp16(shift):
            _fold_into_itself(editor, node, factor, shift)


def _fold_into_conv(editor: Editor, norm: ir.Node, factor: Array, shift: Array, is_live: Array) -> bool:
    """Fold `norm` into the Conv that makes its input, and return whether that was possible."""
    data = inputs_of(norm)[0]
    conv = data.producer()
    if conv is None or op_of(conv) != "Conv" or conv.graph is None or conv.graph is not norm.graph:
        return False
    if len(data.uses()) > 1 or data.is_graph_output():
        return False
    weight = constant_tensor(conv.inputs[1])
    bias = np.zeros_like(shift) if input_at(conv, 2) is None else constant_array(conv.inputs[2])
    if weight is None or bias is None:
        return False
    amax = channel_amax(weight.numpy(), 0)
    folded_bias = bias * factor + shift
    if leaves_fp16_range(amax, amax * factor * is_live) or overflows_fp16(folded_bias):
        return False
    per_filter = np.expand_dims(factor.ravel(), tuple(range(1, len(weight.shape))))
    scaled = lazy_tensor(lambda: weight.numpy() * per_filter, weight.dtype, weight.shape.numpy())
    conv.resize_inputs(3)
    conv.replace_input_with(1, editor.constant(f"{conv.name}.weight", scaled))
    conv.replace_input_with(2, editor.constant(f"{conv.name}.bias", folded_bias.astype(np.float32)))
    # The convolution now makes the normalized tensor, so it takes that tensor's name.
    result = norm.outputs[0]
    result.replace_all_uses_with(data, replace_graph_outputs=True)
    conv.graph.remove(norm, safe=True)
    data.name = result.name
    return True


def _fold_into_itself(editor: Editor, norm: ir.Node, factor: Array, shift: Array) -> None:
    norm.attributes["epsilon"] = ir.AttrFloat32("epsilon", 0.0)
    parameters = {"scale": factor, "bias": shift, "mean": np.zeros_like(shift), "var": np.ones_like(shift)}
    for index, (role, array) in enumerate(parameters.items(), start=1):
        norm.replace_input_with(index, editor.constant(f"{norm.name}.{role}", array.astype(np.float32)))
