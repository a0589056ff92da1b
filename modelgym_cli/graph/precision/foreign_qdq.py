"""Makes a graph that another tool quantized fit TensorRT, which takes only symmetric, signed Q/DQ."""

import numpy as np
import onnx_ir as ir

from modelgym_cli.errors import InputError, listing
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.graph.analysis.weight_layers import CONVOLUTIONS
from modelgym_cli.graph.editing import QDQ, Editor, constant_array, input_at, inputs_of, op_of, users_of
from modelgym_cli.graph.precision.qdq import FP8, INT8, to_storage, weight_scales
from modelgym_cli.tensors.feeds import Array

_INTEGER_OPERATORS = (
    "ConvInteger",
    "DynamicQuantize",
    "MatMulInteger",
    "MatMulNBits",
    "QAttention",
    "QGemm",
    "QLinear",
)
_SUPPLY = (
    "Give mgym the float model with --precision int8 and --calib-data or --calib-table. Or quantize with ONNX "
    "Runtime's QuantFormat.QDQ, QInt8 and ActivationSymmetric."
)


def legalize_qdq(model: ir.Model) -> list[str]:
    """Convert what can be converted and say so. Refuse the rest by name."""
    nodes = list(model.graph.all_nodes())
    if integer := [node for node in nodes if node.op_type.startswith(_INTEGER_OPERATORS)]:
        raise _refusal("uses ONNX Runtime's integer operators", integer)
    editor = Editor(model)
    biases = shifted = 0
    for node in nodes:
        if node.op_type in QDQ and node.domain == "com.microsoft":
            node.domain, node.version = "", None
    for node in nodes:
        if op_of(node) == "QuantizeLinear" and _is_shifted(node):
            _make_pair_symmetric(editor, node)
            shifted += 1
    for node in nodes:
        stored = inputs_of(node)[0] if op_of(node) == "DequantizeLinear" else None
        if stored is not None and stored.dtype == ir.DataType.INT32:
            node.outputs[0].replace_all_uses_with(editor.constant(f"{stored.name}.float", _dequantized(node)[0]))
            biases += 1
        elif stored is not None and _is_shifted(node):
            _make_weight_symmetric(editor, node)
            shifted += 1
    notes = [f"{biases} int32 biases are now floats, as TensorRT needs."] if biases else []
    if shifted:
        notes.append(f"{shifted} uint8 or asymmetric tensors are now symmetric int8, which can cost one bit each.")
    return notes


def _refusal(problem: str, nodes: list[ir.Node]) -> InputError:
    names = listing(f"{node.name} ({node.op_type})" for node in nodes[:4])
    more = f" and {len(nodes) - 4} more" if len(nodes) > 4 else ""
    return InputError(f"The model {problem}, which TensorRT cannot take: {names}{more}.", _SUPPLY)


def _is_shifted(node: ir.Node) -> bool:
    stored = node.outputs[0] if node.op_type == "QuantizeLinear" else inputs_of(node)[0]
    zero = constant_array(input_at(node, 2))
    is_unsigned = stored.dtype in (ir.DataType.UINT8, ir.DataType.UINT16)
    return is_unsigned or (zero is not None and bool(zero.astype(np.float32).any()))


def _parameters(node: ir.Node) -> tuple[Array, Array]:
    scale = constant_array(node.inputs[1])
    zero = np.zeros((), np.uint8) if input_at(node, 2) is None else constant_array(node.inputs[2])
    block = node.attributes.get_int("block_size", 0)
    if scale is None or zero is None or block:
        raise _refusal("has asymmetric scales that are blocked or not constant", [node])
    return scale, zero


def _make_pair_symmetric(editor: Editor, quantize: ir.Node) -> None:
    scale, zero = _parameters(quantize)
    users = users_of(quantize.outputs[0])
    if scale.size > 1 or zero.itemsize > 1 or any(op_of(user) != "DequantizeLinear" for user in users):
        raise _refusal("has asymmetric tensors that are not plain 8-bit Q/DQ pairs", [quantize])
    limits = np.iinfo(zero.dtype)
    low, high = ((end - int(zero.item())) * scale.reshape(()) for end in (limits.min, limits.max))
    source, stem = inputs_of(quantize)[0], quantize.name or ""
    if -low != scale * 128:
        # The old range also did the work of a ReLU, which ONNX Runtime then left out.
        bounds = [editor.constant(f"{stem}.bound", np.asarray(end, scale.dtype)) for end in (low, high)]
        quantize.replace_input_with(0, editor.before(quantize, "Clip", [source, *bounds], f"{stem}.clip", source.dtype))
        scale = np.asarray(max(-low, high) / 127, scale.dtype)
    shared = [editor.constant(f"{stem}.scale", scale), editor.constant(f"{stem}.zero", np.zeros(scale.shape, np.int8))]
    quantize.outputs[0].dtype = INT8
    if "output_dtype" in quantize.attributes:
        del quantize.attributes["output_dtype"]
    for node in (quantize, *users):
        _set_inputs(node, [inputs_of(node)[0], *shared])


def _dequantized(node: ir.Node) -> tuple[Array, int | None]:
    """A constant's values, and the axis that its scales run along."""
    stored = constant_array(node.inputs[0])
    if stored is None:
        raise _refusal("dequantizes unsigned or 32-bit tensors that no QuantizeLinear made", [node])
    scale, zero = _parameters(node)
    axis = node.attributes.get_int("axis", 1) % stored.ndim if scale.size > 1 else None
    shape = [-1 if each == axis else 1 for each in range(stored.ndim)]
    values = (stored.astype(np.float64) - zero.reshape(shape)) * scale.reshape(shape)
    return values.astype(scale.dtype), axis


def _make_weight_symmetric(editor: Editor, node: ir.Node) -> None:
    values, axis = _dequantized(node)
    scales = weight_scales(values, axis, INT8, ir.DataType.from_numpy(values.dtype))
    stated = scales.reshape(() if axis is None else -1).astype(values.dtype)
    arrays = {"weight": to_storage(values / scales, INT8), "scale": stated, "zero": np.zeros(stated.shape, np.int8)}
    _set_inputs(node, [editor.constant(f"{node.name}.{role}", array) for role, array in arrays.items()])


def _set_inputs(node: ir.Node, values: list[ir.Value]) -> None:
    node.resize_inputs(len(values))
    for index, value in enumerate(values):
        node.replace_input_with(index, value)


def stored_operands(node: ir.Node) -> list[ir.Node]:
    """The DequantizeLinear nodes that feed a product directly."""
    producers = (value.producer() for value in inputs_of(node)[:2])
    return [producer for producer in producers if producer and op_of(producer) == "DequantizeLinear"]


def unsupported_qdq_layers(model: ir.Model, forms: SdkCapabilities) -> dict[str, list[str]]:
    """The file's own quantized products that this SDK is known to get wrong, by form."""
    found: dict[str, list[str]] = {}
    for node in model.graph.all_nodes():
        operands = stored_operands(node) if op_of(node) in CONVOLUTIONS | {"Gemm", "MatMul"} else []
        if len(operands) < 2:
            continue
        is_fp8 = inputs_of(operands[0])[0].dtype == FP8
        scale = constant_array(operands[1].inputs[1])
        if op_of(node) in CONVOLUTIONS:
            form = None if (forms.fp8_conv if is_fp8 else forms.int8_conv) else f"{'FP8' if is_fp8 else 'INT8'} Conv"
        else:
            is_risky = scale is not None and scale.size > 1 and scale.dtype == np.float16 and not is_fp8
            form = "INT8 MatMul with fp16 per-channel scales" if is_risky and not forms.per_channel_matmul else None
        if form:
            found.setdefault(form, []).append(node.name or "")
    return found
