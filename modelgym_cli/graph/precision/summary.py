"""Sums up which types a graph computes in."""

from collections import Counter

import onnx_ir as ir

from modelgym_cli.formats.rewrite_report import UNCOUNTED_OPS, FloatLayer, QuantizationReport
from modelgym_cli.graph.analysis.weight_layers import WEIGHT_LAYER_OPS
from modelgym_cli.graph.editing import QDQ, inputs_of, op_of
from modelgym_cli.graph.precision.foreign_qdq import dequantized_operands, is_integer_operator
from modelgym_cli.graph.precision.qdq import FP8

FLOAT_LABELS = {ir.DataType.FLOAT: "fp32", ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}


def count_float_types(model: ir.Model) -> Counter[str]:
    """Count the nodes that compute in each float type. Casts and Q/DQ do not count."""
    counts: Counter[str] = Counter()
    for node in model.graph.all_nodes():
        if op_of(node) not in UNCOUNTED_OPS and (label := _float_label(node)):
            counts[label] += 1
    return counts


def _float_label(node: ir.Node) -> str | None:
    """Return the type of the node's first float output, or else of its first float input."""
    for value in [*node.outputs, *inputs_of(node)]:
        if value.dtype in FLOAT_LABELS:
            return FLOAT_LABELS[value.dtype]
    return None


def source_precision(model: ir.Model) -> str | None:
    """Return "Q/DQ", "fp16" or "bf16" if the file's author chose one. A cast at the edge does not count."""
    if any(node.op_type in QDQ for node in model.graph.all_nodes()):
        return "Q/DQ"
    counts = count_float_types(model)
    return next((label for label in ("fp16", "bf16") if counts[label]), None)


def effective_precision(model: ir.Model) -> str:
    """Return the least accurate type that the graph computes in."""
    stored = {inputs_of(node)[0].dtype for node in model.graph.all_nodes() if node.op_type == "DequantizeLinear"}
    if stored or any(map(is_integer_operator, model.graph.all_nodes())):
        return "fp8" if FP8 in stored else "int8"
    counts = count_float_types(model)
    return next((label for label in ("bf16", "fp16") if counts[label]), "fp32")


def source_quantization(model: ir.Model) -> QuantizationReport | None:
    """Report what a file's own Q/DQ nodes cover, if it has any. Shares count layers, not MACs."""
    label = effective_precision(model)
    if label not in ("int8", "fp8"):
        return None
    layers = [node for node in model.graph.all_nodes() if op_of(node) in WEIGHT_LAYER_OPS]
    left = []
    for node in layers:
        operands = len(dequantized_operands(node))
        if operands < 2:
            reason = "the file has no Q/DQ on its input"
            left.append(FloatLayer(node.name or "", node.op_type, weights_quantized=operands == 1, reason=reason))
    quantized = len(layers) - len(left)
    weights_only = sum(layer.weights_quantized for layer in left)
    total = max(len(layers), 1)
    return QuantizationReport(
        type=label,
        products=len(layers),
        quantized=quantized,
        share=quantized / total,
        weights_only_share=weights_only / total,
        smoothed=0,
        left=tuple(left),
    )
