"""Removes the uint8 tensors between casts. TensorRT has that type only for inputs and outputs, next to a float.

before:  Cast<float>(Cast<uint8>(x))                    Cast<int64>(uint8 input)
after:   Cast<float>(Mod(Cast<int32>(x), 256))          Cast<int64>(Cast<float>(uint8 input))
"""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import constant_tensor, inputs_of, lazy_tensor, op_of
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

# The key, in a tensor's `meta`, which says that it holds whole numbers from 0 to 255.
IN_RANGE = "in_uint8_range"

_UINT8, _FLOAT = ir.DataType.UINT8, ir.DataType.FLOAT
_NEXT_TO_UINT8 = (_FLOAT, ir.DataType.FLOAT16)


def _rewrite(node: ir.Node, writer: Writer) -> Replacement | None:
    source, result = inputs_of(node)[0], node.outputs[0]
    target = ir.DataType(node.attributes["to"].as_int())
    if target == _UINT8:
        # Any other cast to uint8 goes when its readers do.
        if result not in writer.editor.model.graph.outputs or source.dtype in _NEXT_TO_UINT8:
            return None
        return [writer.add("Cast", writer.add("Cast", _as_byte(source, writer), to=_FLOAT), to=_UINT8)]
    if source.dtype != _UINT8:
        return None
    if (tensor := constant_tensor(source)) is not None:
        return [writer.constant(lazy_tensor(tensor.numpy, target, tensor.shape.numpy()))]
    if source.is_graph_input() and source.graph is node.graph and target in _NEXT_TO_UINT8:
        return None
    return [writer.add("Cast", _as_byte(source, writer), to=target)]


def _as_byte(value: ir.Value, writer: Writer) -> ir.Value:
    """Return what a cast to uint8 would make of a tensor, in a type that TensorRT has."""
    if value.dtype == ir.DataType.BOOL or value.meta.get(IN_RANGE):
        return value
    if value.dtype != _UINT8:
        whole = value if value.dtype == ir.DataType.INT64 else writer.add("Cast", value, to=ir.DataType.INT32)
        return writer.add("Mod", whole, 256 if whole is value else np.int32(256))
    producer = value.producer()
    if producer is None:
        # This goes first in the input's own graph, since TensorRT cannot pass uint8 into a branch or a loop.
        assert value.graph is not None
        cast = writer.editor.cast(value, _FLOAT)
        value.graph.insert_before(value.graph[0], cast)
        return cast.outputs[0]
    if op_of(producer) != "Cast":
        raise Declined(f"it reads the uint8 result of {producer.op_type}, which has no wider form")
    return _as_byte(inputs_of(producer)[0], writer)


RULE = Rule(name="uint8-casts", operators=frozenset({"Cast"}), rewrite=_rewrite)
