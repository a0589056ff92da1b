"""Makes a graph that another tool quantized fit TensorRT, which takes only symmetric, signed Q/DQ.

before:  x -> Q(uint8, zero point) -> DQ      DQ(uint8 weight, zero point)    DQ(int32 bias)
after:   x -> Clip -> Q(int8) -> DQ           DQ(int8 weight)                 a float bias
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelgym_cli.errors import InputError, listing
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.graph.analysis.weight_layers import CONVOLUTIONS, WEIGHT_LAYER_OPS
from modelgym_cli.graph.editing import QDQ, Editor, constant_array, input_at, inputs_of, op_of, users_of
from modelgym_cli.graph.precision.qdq import FP8, INT8, to_storage, weight_scales
from modelgym_cli.tensors.feeds import Array

_INTEGER_OPERATOR_PREFIXES = (
    "ConvInteger",
    "DynamicQuantize",
    "MatMulInteger",
    "MatMulNBits",
    "QAttention",
    "QGemm",
    "QLinear",
)
_WHAT_TO_SUPPLY = (
    "Give mgym the float model with --precision int8 and --calib-data or --calib-table. Or quantize with ONNX "
    "Runtime's QuantFormat.QDQ, QInt8 and ActivationSymmetric."
)
_MOST_NODES_NAMED = 4


def legalize_qdq(model: ir.Model) -> list[str]:
    """Convert the Q/DQ that TensorRT cannot take, and return notes on what changed.

    What cannot be converted is an error that names its nodes.
    """
    nodes = list(model.graph.all_nodes())
    integer_nodes = [node for node in nodes if is_integer_operator(node)]
    if integer_nodes:
        raise _refusal("uses ONNX Runtime's integer operators", integer_nodes)
    _move_to_standard_domain(nodes)

    editor = Editor(model)
    biases = 0
    asymmetric = 0
    for quantize in _with_op(nodes, "QuantizeLinear"):
        if _is_asymmetric(quantize):
            _make_pair_symmetric(editor, quantize)
            asymmetric += 1
    # The pairs are done, so any DequantizeLinear still to convert reads a constant.
    for dequantize in _with_op(nodes, "DequantizeLinear"):
        if inputs_of(dequantize)[0].dtype == ir.DataType.INT32:
            _make_bias_float(editor, dequantize)
            biases += 1
        elif _is_asymmetric(dequantize):
            _make_weight_symmetric(editor, dequantize)
            asymmetric += 1

    notes = []
    if biases:
        notes.append(f"{biases} int32 biases are now floats, as TensorRT needs.")
    if asymmetric:
        notes.append(f"{asymmetric} uint8 or asymmetric tensors are now symmetric int8, which can cost one bit each.")
    return notes


def is_integer_operator(node: ir.Node) -> bool:
    """Return whether the node is one that ONNX Runtime's quantizers write in place of a float operator."""
    return node.op_type.startswith(_INTEGER_OPERATOR_PREFIXES)


def _with_op(nodes: Sequence[ir.Node], op: str) -> list[ir.Node]:
    return [node for node in nodes if op_of(node) == op]


def _move_to_standard_domain(nodes: Sequence[ir.Node]) -> None:
    for node in nodes:
        if node.op_type in QDQ and node.domain == "com.microsoft":
            node.domain = ""
            node.version = None


def _refusal(problem: str, nodes: Sequence[ir.Node]) -> InputError:
    names = listing(f"{node.name} ({node.op_type})" for node in nodes[:_MOST_NODES_NAMED])
    if len(nodes) > _MOST_NODES_NAMED:
        names += f" and {len(nodes) - _MOST_NODES_NAMED} more"
    return InputError(f"The model {problem}, which TensorRT cannot take: {names}.", _WHAT_TO_SUPPLY)


def _is_asymmetric(node: ir.Node) -> bool:
    """Return whether a Q or DQ node has an unsigned type, or a zero point other than 0."""
    stored = node.outputs[0] if node.op_type == "QuantizeLinear" else inputs_of(node)[0]
    if stored.dtype in (ir.DataType.UINT8, ir.DataType.UINT16):
        return True
    zero = constant_array(input_at(node, 2))
    return zero is not None and bool(zero.astype(np.float32).any())


def _scale_and_zero_point(node: ir.Node) -> tuple[Array, Array]:
    scale = constant_array(node.inputs[1])
    zero = np.zeros((), np.uint8) if input_at(node, 2) is None else constant_array(node.inputs[2])
    if scale is None or zero is None or node.attributes.get_int("block_size", 0) != 0:
        raise _refusal("has asymmetric scales that are blocked or not constant", [node])
    return scale, zero


def _make_pair_symmetric(editor: Editor, quantize: ir.Node) -> None:
    scale, zero = _scale_and_zero_point(quantize)
    users = users_of(quantize.outputs[0])
    is_pair = not quantize.outputs[0].is_graph_output() and all(op_of(user) == "DequantizeLinear" for user in users)
    if scale.size > 1 or zero.itemsize > 1 or not is_pair:
        raise _refusal("has asymmetric tensors that are not plain 8-bit Q/DQ pairs", [quantize])
    stem = quantize.name or ""
    levels = np.iinfo(zero.dtype)
    low, high = ((level - int(zero.item())) * scale.item() for level in (levels.min, levels.max))
    if -low != scale.item() * 128:
        # The old range also acted as a ReLU, which ONNX Runtime then left out.
        source = inputs_of(quantize)[0]
        bounds = [editor.constant(f"{stem}.bound", np.asarray(end, scale.dtype)) for end in (low, high)]
        clipped = editor.before(quantize, "Clip", [source, *bounds], f"{stem}.clip", source.dtype)
        quantize.replace_input_with(0, clipped)
        scale = np.asarray(max(-low, high) / 127, scale.dtype)
    new_scale = editor.constant(f"{stem}.scale", scale)
    new_zero = editor.constant(f"{stem}.zero", np.zeros(scale.shape, np.int8))
    quantize.outputs[0].dtype = INT8
    quantize.attributes.pop("output_dtype", None)
    for node in (quantize, *users):
        _set_inputs(node, [inputs_of(node)[0], new_scale, new_zero])


def _dequantized(node: ir.Node) -> tuple[Array, int | None]:
    """Return the float values of a DequantizeLinear's constant, and the axis that its scales run along."""
    stored = constant_array(node.inputs[0])
    if stored is None:
        raise _refusal("dequantizes unsigned or 32-bit tensors that no QuantizeLinear made", [node])
    scale, zero = _scale_and_zero_point(node)
    axis = None
    shape = [1] * stored.ndim
    if scale.size > 1:
        axis = node.attributes.get_int("axis", 1) % stored.ndim
        shape[axis] = -1
    values = (stored.astype(np.float64) - zero.reshape(shape)) * scale.reshape(shape)
    return values.astype(scale.dtype), axis


def _make_bias_float(editor: Editor, dequantize: ir.Node) -> None:
    values, _ = _dequantized(dequantize)
    bias = editor.constant(f"{inputs_of(dequantize)[0].name}.float", values)
    dequantize.outputs[0].replace_all_uses_with(bias)


def _make_weight_symmetric(editor: Editor, dequantize: ir.Node) -> None:
    values, axis = _dequantized(dequantize)
    scales = weight_scales(values, axis, INT8, ir.DataType.from_numpy(values.dtype))
    dq_scale = scales.reshape(() if axis is None else -1).astype(values.dtype)
    inputs = [
        editor.constant(f"{dequantize.name}.weight", to_storage(values / scales, INT8)),
        editor.constant(f"{dequantize.name}.scale", dq_scale),
        editor.constant(f"{dequantize.name}.zero", np.zeros(dq_scale.shape, np.int8)),
    ]
    _set_inputs(dequantize, inputs)


def _set_inputs(node: ir.Node, values: Sequence[ir.Value]) -> None:
    node.resize_inputs(len(values))
    for index, value in enumerate(values):
        node.replace_input_with(index, value)


def dequantized_operands(layer: ir.Node) -> list[ir.Node]:
    """Return the DequantizeLinear nodes that directly feed a MatMul or Conv layer's two operands."""
    producers = [value.producer() for value in inputs_of(layer)[:2]]
    return [producer for producer in producers if producer is not None and op_of(producer) == "DequantizeLinear"]


def unsupported_qdq_layers(model: ir.Model, capabilities: SdkCapabilities) -> dict[str, list[str]]:
    """Return the names of the file's own quantized layers that this SDK is known to get wrong, by kind of layer."""
    found: dict[str, list[str]] = {}
    for node in model.graph.all_nodes():
        if op_of(node) in WEIGHT_LAYER_OPS and (kind := _unsupported_kind(node, capabilities)):
            found.setdefault(kind, []).append(node.name or "")
    return found


def _unsupported_kind(layer: ir.Node, capabilities: SdkCapabilities) -> str | None:
    operands = dequantized_operands(layer)
    if len(operands) < 2:
        return None
    activation, weight = operands
    is_fp8 = inputs_of(activation)[0].dtype == FP8
    if op_of(layer) in CONVOLUTIONS:
        if is_fp8:
            return None if capabilities.fp8_conv else "FP8 Conv"
        return None if capabilities.int8_conv else "INT8 Conv"
    if is_fp8 or capabilities.per_channel_matmul:
        return None
    scale = constant_array(weight.inputs[1])
    if scale is not None and scale.size > 1 and scale.dtype == np.float16:
        return "INT8 MatMul with fp16 per-channel scales"
    return None
