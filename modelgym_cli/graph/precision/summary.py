"""What types a graph computes in."""

from collections import Counter

import onnx_ir as ir

from modelgym_cli.formats.rewrite_report import FloatLayer, QuantizationReport
from modelgym_cli.graph.analysis.weight_layers import CONVOLUTIONS
from modelgym_cli.graph.editing import QDQ, READS_SHAPE_ONLY, inputs_of, op_of
from modelgym_cli.graph.precision.foreign_qdq import stored_operands
from modelgym_cli.graph.precision.qdq import FP8

FLOAT_LABELS = {ir.DataType.FLOAT: "fp32", ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}


def count_float_types(model: ir.Model) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in model.graph.all_nodes():
        if op_of(node) not in READS_SHAPE_ONLY | QDQ | {"Cast"}:
            types = (value.dtype for value in [*node.outputs, *inputs_of(node)])
            if label := next((FLOAT_LABELS[each] for each in types if each in FLOAT_LABELS), None):
                counts[label] += 1
    return counts


def source_precision(model: ir.Model) -> str | None:
    """The narrow form that the file's author chose, if any. A cast at the edge does not count."""
    if any(node.op_type in QDQ for node in model.graph.all_nodes()):
        return "Q/DQ"
    counts = count_float_types(model)
    return next((label for label in ("fp16", "bf16") if counts[label]), None)


def effective_precision(model: ir.Model) -> str:
    """The least accurate type that the graph computes in."""
    stored = {inputs_of(node)[0].dtype for node in model.graph.all_nodes() if node.op_type == "DequantizeLinear"}
    if stored:
        return "fp8" if FP8 in stored else "int8"
    counts = count_float_types(model)
    return next((label for label in ("bf16", "fp16") if counts[label]), "fp32")


def source_quantization(model: ir.Model) -> QuantizationReport | None:
    """What a file's own Q/DQ nodes cover. Shares go by the number of products."""
    nodes = list(model.graph.all_nodes())
    label = effective_precision(model)
    if label not in ("int8", "fp8"):
        return None
    products = {node: len(stored_operands(node)) for node in nodes if op_of(node) in CONVOLUTIONS | {"Gemm", "MatMul"}}
    left = tuple(
        FloatLayer(node.name or "", node.op_type, count == 1, "the file has no Q/DQ on its input")
        for node, count in products.items()
        if count < 2
    )
    total, full = max(len(products), 1), len(products) - len(left)
    halves = sum(each.weights_quantized for each in left)
    return QuantizationReport(label, len(products), full, full / total, halves / total, 0, left)
