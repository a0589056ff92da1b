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
    model: ir.Model
    files: tuple[Path, ...]
    """The ONNX file, then any external weights files."""


def load_model(path: StrPath) -> ModelFile:
    skeleton = read_skeleton(Path(path), onnx.ModelProto)
    try:
        model = ir.from_proto(skeleton.proto)
        for index, span in skeleton.spans.items():
            value = model.graph.initializers[skeleton.proto.graph.initializer[index].name]
            assert value.const_value is not None
            value.const_value = _lazy(skeleton.file, value.const_value, span)
        _attach_external_weights(model, skeleton)
    except InputError:
        raise
    except (ir.serde.SerdeError, ValueError, KeyError, TypeError) as error:
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise not_a_model(skeleton.file.path, error) from error
    return ModelFile(model, tuple(file.path for file in (skeleton.file, *skeleton.weights_files.values())))


def _lazy(file: OpenFile, like: ir.TensorProtocol, span: wire.Span) -> ir.LazyTensor:
    dtype, shape = like.dtype, ir.Shape(like.shape.numpy())
    if span.length != like.nbytes or not 0 <= span.offset <= file.size - span.length:
        raise file.lacks(like.name)

    def read() -> ir.TensorProtocol:
        data = np.empty(span.length, np.uint8)
        done = 0
        while done < span.length:
            count = os.preadv(file.descriptor, [data[done:].data], span.offset + done)
            if count == 0:
                raise file.lacks(like.name)
            done += count
        if dtype.bitwidth < 8:
            return ir.PackedTensor(data, dtype, shape=shape)
        return ir.Tensor(data.view(dtype.numpy()).reshape(shape.numpy()), dtype)

    return ir.LazyTensor(read, dtype, shape, name=like.name)


def _attach_external_weights(model: ir.Model, skeleton: Skeleton) -> None:
    def attach(tensor: ir.ExternalTensor) -> ir.LazyTensor:
        file = skeleton.weights_files[os.path.normpath(tensor.location)]
        return _lazy(file, tensor, wire.Span(tensor.offset or 0, tensor.length or tensor.nbytes))

    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = attach(value.const_value)
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, attach(attribute.value))
