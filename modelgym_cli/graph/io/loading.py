"""Opens an ONNX file, leaving its weights on disk until they are used."""

import os
from collections.abc import MutableMapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.graph.io import wire
from modelgym_cli.graph.io.skeleton import OpenFile, Skeleton, not_a_model, read_skeleton
from modelgym_cli.graph.io.sparse import densify


@dataclass(frozen=True)
class ModelFile:
    """A loaded model, and the files that it came from."""

    model: ir.Model
    files: tuple[Path, ...]
    """The ONNX file, then any external weights files."""


def load_model(path: StrPath) -> ModelFile:
    """Load an ONNX file. Each large weight is a lazy tensor, which is read from disk whenever it is used."""
    skeleton = read_skeleton(Path(path), onnx.ModelProto)
    try:
        densify(skeleton.proto, lambda tensor: _attached(ir.serde.deserialize_tensor(tensor), skeleton).numpy())
        model = ir.from_proto(skeleton.proto)
        _attach_embedded_weights(model, skeleton)
        _attach_external_weights(model, skeleton)
    except InputError:
        raise
    except (ir.serde.SerdeError, ValueError, KeyError, TypeError) as error:
        cause = _root_cause(error)
        raise not_a_model(skeleton.file.path, cause) from cause
    files = (skeleton.file, *skeleton.weights_files.values())
    return ModelFile(model, tuple(file.path for file in files))


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


def _attach_embedded_weights(model: ir.Model, skeleton: Skeleton) -> None:
    for index, span in skeleton.spans.items():
        name = skeleton.proto.graph.initializer[index].name
        value = model.graph.initializers[name]
        assert value.const_value is not None
        value.const_value = _lazy_tensor(skeleton.file, value.const_value, span)


def _attach_external_weights(model: ir.Model, skeleton: Skeleton) -> None:
    _attach_in_graph(model.graph, skeleton)
    for function in model.functions.values():
        _attach_in_graph(function.graph, skeleton)
        _attach_in_attributes(function.attributes, skeleton)


def _attach_in_graph(graph: ir.Graph, skeleton: Skeleton) -> None:
    for value in graph.initializers.values():
        if value.const_value is not None:
            value.const_value = _attached(value.const_value, skeleton)
    for node in graph:
        _attach_in_attributes(node.attributes, skeleton)


def _attach_in_attributes(attributes: MutableMapping[str, ir.Attr], skeleton: Skeleton) -> None:
    for name, attribute in list(attributes.items()):
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.TENSOR:
            attributes[name] = ir.AttrTensor(name, _attached(attribute.value, skeleton))
        elif attribute.type == ir.AttributeType.TENSORS:
            attributes[name] = ir.AttrTensors(name, [_attached(tensor, skeleton) for tensor in attribute.value])
        elif attribute.type == ir.AttributeType.GRAPH:
            _attach_in_graph(attribute.value, skeleton)
        elif attribute.type == ir.AttributeType.GRAPHS:
            for graph in attribute.value:
                _attach_in_graph(graph, skeleton)


def _attached(tensor: ir.TensorProtocol, skeleton: Skeleton) -> ir.TensorProtocol:
    """Make an external tensor read from the file that was checked, so that no later tool is handed its path."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    file = skeleton.weights_files[os.path.normpath(tensor.location)]
    return _lazy_tensor(file, tensor, wire.Span(tensor.offset or 0, tensor.length or tensor.nbytes))


def _lazy_tensor(file: OpenFile, like: ir.TensorProtocol, span: wire.Span) -> ir.LazyTensor:
    """Return a tensor with the name, type and shape of `like`, whose data is this span of the file."""
    dtype = like.dtype
    shape = ir.Shape(like.shape.numpy())
    if span.length != like.nbytes or not 0 <= span.offset <= file.size - span.length:
        raise file.missing_weight_error(like.name)

    def read() -> ir.TensorProtocol:
        data = np.empty(span.length, np.uint8)
        done = 0
        while done < span.length:
            count = os.preadv(file.descriptor, [data[done:].data], span.offset + done)
            if count == 0:
                raise file.missing_weight_error(like.name)
            done += count
        if dtype.bitwidth < 8:
            return ir.PackedTensor(data, dtype, shape=shape)
        return ir.Tensor(data.view(dtype.numpy()).reshape(shape.numpy()), dtype)

    return ir.LazyTensor(read, dtype, shape, name=like.name)
