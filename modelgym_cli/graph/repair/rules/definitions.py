"""Replaces an operator that TensorRT lacks with the nodes by which ONNX itself defines it.

before:  y = SwiGLU(a, b)
after:   y = Mul(Swish(a), b)
"""

from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir

from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

# Those whose definitions have no subgraph, and hold only what TensorRT takes.
_OPERATORS = frozenset({"CenterCropPad", "GeGLU", "GroupedMatMul", "NegativeLogLikelihoodLoss", "SwiGLU"})


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    definition = _definition(node, writer.opset)
    tensors: dict[str, ir.Value | None] = dict(zip(definition.input, node.inputs, strict=False))
    for step in definition.node:
        inputs = [tensors.get(name) for name in step.input]
        results = writer.add_several(step.op_type, len(step.output), *inputs, **_attributes(step, node))
        tensors.update(zip(step.output, results, strict=True))
    outputs = zip(definition.output, node.outputs, strict=False)
    return [tensors[name] if output.name else None for name, output in outputs]


def _definition(node: ir.Node, opset: int) -> onnx.FunctionProto:
    """Return the function that ONNX gives for this node, with these inputs' types."""
    if not onnx.defs.has(node.op_type, opset):
        raise Declined(f"ONNX does not define it at opset {opset}")
    # The stubs of the onnx package leave out the part of a schema that is needed here.
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    if not schema.has_context_dependent_function:
        body: onnx.FunctionProto = schema.function_body
        return body
    if any(value is not None and value.type is None for value in node.inputs):
        raise Declined("the types of its inputs are not known")
    types = [onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type for value in node.inputs]
    version = max(each for each in schema.context_dependent_function_opset_versions if each <= opset)
    written = schema.get_context_dependent_function_with_opset_version(
        version, ir.serde.serialize_node(node).SerializeToString(), [each.SerializeToString() for each in types]
    )
    if not written:
        raise Declined("ONNX's definition does not cover these inputs")
    return onnx.FunctionProto.FromString(written)


def _attributes(step: onnx.NodeProto, node: ir.Node) -> Mapping[str, ir.Attr]:
    """Return a step's attributes, some of which refer to the node's own."""
    attributes = {}
    for each in step.attribute:
        if not each.ref_attr_name:
            attributes[each.name] = ir.serde.deserialize_attribute(each)
        elif given := node.attributes.get(each.ref_attr_name):
            attributes[each.name] = ir.Attr(each.name, given.type, given.value)
    return attributes


RULE = Rule(name="onnx-definition", operators=_OPERATORS, rewrite=_rewrite, needs_shapes=True)
