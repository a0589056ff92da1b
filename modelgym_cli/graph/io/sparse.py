"""Replaces sparse tensors with dense ones, which is the only kind that onnx_ir and TensorRT take."""

import math
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.graph.io.messages import tensors_and_holders
from modelgym_cli.tensors.feeds import Array

# Protobuf's limit.
_LARGEST_BYTES = 2**31 - 1

ReadTensor = Callable[[onnx.TensorProto], Array]


def densify(model: onnx.ModelProto, read: ReadTensor) -> None:
    """Make every sparse tensor dense, in place. `read` returns a tensor's data, wherever that is stored.

    before:  sparse initializers, Constant(sparse_value)
    after:   initializers, Constant(value)
    """
    for message in tensors_and_holders(model):
        if isinstance(message, onnx.GraphProto):
            message.initializer.extend(_dense(sparse, read) for sparse in message.sparse_initializer)
            message.ClearField("sparse_initializer")
        elif isinstance(message, onnx.AttributeProto):
            _densify_attribute(message, read)
        elif isinstance(message, onnx.NodeProto) and message.op_type == "Constant":
            for attribute in message.attribute:
                if attribute.name == "sparse_value":
                    attribute.name = "value"


def _densify_attribute(attribute: onnx.AttributeProto, read: ReadTensor) -> None:
    if attribute.type == attribute.SPARSE_TENSOR:
        attribute.type = attribute.TENSOR
        # One that refers to its function's attribute has no value of its own.
        if not attribute.ref_attr_name:
            attribute.t.CopyFrom(_dense(attribute.sparse_tensor, read))
    elif attribute.type == attribute.SPARSE_TENSORS:
        attribute.type = attribute.TENSORS
        attribute.tensors.extend(_dense(sparse, read) for sparse in attribute.sparse_tensors)


def _dense(sparse: onnx.SparseTensorProto, read: ReadTensor) -> onnx.TensorProto:
    name = sparse.values.name
    values = read(sparse.values)
    size = math.prod(sparse.dims)
    if size * values.itemsize > _LARGEST_BYTES:
        raise InputError(
            f"The sparse tensor '{name}' takes over 2 GiB when it is made dense.",
            "Save it as a dense initializer with external data.",
        )
    dense = np.zeros(size, values.dtype)
    if values.size:
        # Each value has either its coordinates or its place in the flattened tensor.
        indices = read(sparse.indices)
        if indices.ndim == 2:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), tuple(sparse.dims)))
        if indices.dtype.kind != "i" or indices.shape != values.shape or indices.min() < 0 or indices.max() >= size:
            raise ValueError(f"the indices of the sparse tensor '{name}' do not fit its values and its shape")
        dense[indices] = values
    tensor = ir.tensor(dense.reshape(tuple(sparse.dims)), ir.DataType(sparse.values.data_type), name=name)
    return ir.serde.serialize_tensor(tensor)
