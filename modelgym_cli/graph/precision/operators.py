"""Says whether a node can run in a 16-bit type at all: ONNX must define it there, and the SDK must build it."""

import onnx_ir as ir

from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.graph.editing import CONTROL_FLOW, RECURRENT, input_at, op_of, tensors_of
from modelgym_cli.graph.precision.cast import float_slots
from modelgym_cli.graph.precision.summary import FLOAT_LABELS

_SEQUENCE_LENS = 4


def why_unsupported(node: ir.Node, dtype: ir.DataType, opset: int, capabilities: SdkCapabilities) -> str | None:
    """Return why the node cannot be given `dtype`, which is fp16 or bf16, or None if it can."""
    label = FLOAT_LABELS[dtype]
    unsupported = capabilities.unsupported_in(label)
    for form in _forms(node):
        if form in unsupported:
            return f"this SDK has no {label} {form}"
    if float_slots(node, opset, dtype) is not None:
        return None
    if op_of(node) in CONTROL_FLOW:
        return "a subgraph's inputs and outputs keep their types"
    if op_of(node) == "BitCast":
        return "BitCast works on the bits of an fp32 value"
    if node.domain or any(value.type is None for value in tensors_of(node)):
        return "its types are not known"
    return f"{node.op_type} does not support {label} at opset {opset}"


def _forms(node: ir.Node) -> list[str]:
    """Return the names by which `SdkCapabilities` may list the node."""
    op = op_of(node)
    if op in RECURRENT and input_at(node, _SEQUENCE_LENS) is not None:
        return [op, f"{op} with sequence_lens"]
    return [op]
