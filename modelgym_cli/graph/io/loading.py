"""Opens an ONNX file, leaving its weights on disk until they are used."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.graph.io import wire
from modelgym_cli.graph.io.skeleton import OpenFile, Skeleton, not_a_model, read_skeleton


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
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = _lazy_external_tensor(value.const_value, skeleton)
    function_bodies = [function.graph for function in model.functions.values()]
    for body in (model.graph, *function_bodies):
        for node in body.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, _lazy_external_tensor(attribute.value, skeleton))


def _lazy_external_tensor(tensor: ir.ExternalTensor, skeleton: Skeleton) -> ir.LazyTensor:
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
