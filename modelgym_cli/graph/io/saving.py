"""Writes an ONNX file one weight at a time."""

import glob
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.files.outputs import TemporaryFile, folder_lock, scratch_folder, temporary_file_for, write_error
from modelgym_cli.graph.io import wire
from modelgym_cli.graph.io.loading import load_model

# Protobuf's limit is 2 GiB. The margin leaves room for the graph itself.
_SINGLE_FILE_BYTES = 2**31 - 2**26
# Aligned weights can be memory-mapped by whoever reads them.
_ALIGNMENT = 4096

Weights = dict[str, ir.TensorProtocol]


def save_model(model: ir.Model, path: Path) -> None:
    """Write a model as one file where it fits, and otherwise with a weights file beside it.

    The weights file is named after its content and written first, so an old model at `path` keeps
    its own weights until the new model replaces it.
    """
    weights = _large_weights(model)
    with temporary_file_for(path) as new_model:
        if sum(tensor.nbytes for tensor in weights.values()) < _SINGLE_FILE_BYTES:
            _write_single_file(model, weights, new_model.file)
            _replace_model(new_model, None)
            return
        location = f"{path.name}.{_content_hash(weights)}.data"
        new_model.file.write(_skeleton(model, weights, location).SerializeToString())
        with temporary_file_for(path.with_name(location)) as new_weights:
            _write_weights(weights, new_weights.file)
            _replace_model(new_model, new_weights)


def _content_hash(weights: Weights) -> str:
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.tobytes())
    return digest.hexdigest()[:12]


def _replace_model(new_model: TemporaryFile, new_weights: TemporaryFile | None) -> None:
    """Put the new files in place, and delete the weights files that only the old model used."""
    path = new_model.destination
    with folder_lock(path.parent):
        if new_weights:
            new_weights.commit()
        old_weights_files = _own_weights_files(path)
        new_model.commit()
        for old in old_weights_files:
            if new_weights is None or old.name != new_weights.destination.name:
                old.unlink(missing_ok=True)


def _own_weights_files(path: Path) -> list[Path]:
    """Return the weights files that mgym wrote for the model now at `path`."""
    candidates = set(path.parent.glob(f"{glob.escape(path.name)}.????????????.data"))
    if not candidates:
        return []
    try:
        weights_files = load_model(path).files[1:]
    except InputError:
        return []
    return [file for file in weights_files if file in candidates]


@contextmanager
def temporary_onnx_file(model: ir.Model) -> Iterator[Path]:
    """Yield the model as a temporary file, the one form that TensorRT and ONNX Runtime take at any size."""
    with scratch_folder() as folder:
        path = Path(folder, "model.onnx")
        weights = _large_weights(model)
        try:
            with path.with_name("weights").open("wb") as file:
                _write_weights(weights, file)
            path.write_bytes(_skeleton(model, weights, "weights").SerializeToString())
        except OSError as error:
            raise write_error(path, error) from error
        yield path


def _large_weights(model: ir.Model) -> Weights:
    weights = {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes > wire.LARGE_TENSOR_BYTES:
            weights[name] = tensor
    return weights


def _padding_after(tensor: ir.TensorProtocol) -> int:
    return -tensor.nbytes % _ALIGNMENT


def _skeleton(model: ir.Model, weights: Weights, location: str) -> onnx.ModelProto:
    """Return the model with its large weights referring to where `_write_weights` puts them."""
    offset = 0
    try:
        for name, tensor in weights.items():
            model.graph.initializers[name].const_value = ir.ExternalTensor(
                location, offset, tensor.nbytes, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
            )
            offset += tensor.nbytes + _padding_after(tensor)
        return ir.to_proto(model)
    finally:
        for name, tensor in weights.items():
            model.graph.initializers[name].const_value = tensor


def _write_weights(weights: Weights, file: BinaryIO) -> None:
    for tensor in weights.values():
        file.write(tensor.tobytes())
        file.write(bytes(_padding_after(tensor)))


def _write_single_file(model: ir.Model, weights: Weights, file: BinaryIO) -> None:
    """Write the model with its graph as the last field, and the large weights last in the graph.

    Protobuf takes fields in any order, so each weight can go straight from its source to the file.
    """
    proto = _skeleton(model, weights, "")
    small = [tensor for tensor in proto.graph.initializer if tensor.name not in weights]
    proto.graph.ClearField("initializer")
    proto.graph.initializer.extend(small)
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")

    prefixes = {name: _initializer_prefix(name, tensor) for name, tensor in weights.items()}
    graph_length = len(graph) + sum(len(prefixes[name]) + tensor.nbytes for name, tensor in weights.items())
    file.write(proto.SerializeToString() + wire.header(wire.MODEL_GRAPH, graph_length) + graph)
    for name, tensor in weights.items():
        file.write(prefixes[name])
        file.write(tensor.tobytes())


def _initializer_prefix(name: str, tensor: ir.TensorProtocol) -> bytes:
    """Return all the bytes of an initializer field that come before the tensor's data."""
    description = onnx.TensorProto(name=name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())
    prefix = description.SerializeToString() + wire.header(wire.TENSOR_RAW_DATA, tensor.nbytes)
    return wire.header(wire.GRAPH_INITIALIZER, len(prefix) + tensor.nbytes) + prefix
