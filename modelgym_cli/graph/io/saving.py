"""Writes an ONNX file one weight at a time."""

import glob
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.files.outputs import TemporaryFile, folder_lock, scratch_folder, temporary_file_for, write_error
from modelgym_cli.files.switching import replace_together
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
    save_models({path: model}, {})


def save_models(models: Mapping[Path, ir.Model], companions: Mapping[Path, bytes | None]) -> None:
    """Write models into one folder, along with other files under it, so that all of them change or none does.

    Args:
        models: The models, by path. Each is laid out as by `save_model`.
        companions: The content of the other files, by path. None deletes a file.
    """
    new_files = []
    new_weights = []
    with ExitStack() as stack:
        for path, content in companions.items():
            if content is not None:
                new_files.append(stack.enter_context(temporary_file_for(path)))
                new_files[-1].file.write(content)
        for path, model in models.items():
            new_files.append(stack.enter_context(temporary_file_for(path)))
            if weights_file := _write_model(model, new_files[-1], stack):
                new_weights.append(weights_file)
        stale = [path for path, content in companions.items() if content is None]
        _replace_models(list(models), new_files, new_weights, stale)


def _write_model(model: ir.Model, new_model: TemporaryFile, stack: ExitStack) -> TemporaryFile | None:
    """Fill the model's temporary file. If it needs a weights file too, return that, which `stack` will close."""
    weights = _large_weights(model)
    if sum(tensor.nbytes for tensor in weights.values()) < _SINGLE_FILE_BYTES:
        _write_single_file(model, weights, new_model.file)
        return None
    location = f"{new_model.destination.name}.{_content_hash(weights)}.data"
    new_model.file.write(_skeleton(model, weights, location).SerializeToString())
    new_weights = stack.enter_context(temporary_file_for(new_model.destination.with_name(location)))
    _write_weights(weights, new_weights.file)
    return new_weights


def _content_hash(weights: Weights) -> str:
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.tobytes())
    return digest.hexdigest()[:12]


def _replace_models(
    models: Sequence[Path],
    new_files: Sequence[TemporaryFile],
    new_weights: Sequence[TemporaryFile],
    stale: Sequence[Path],
) -> None:
    """Put the new files in place, and delete the weights files of whichever models are not there in the end."""
    folder = models[0].parent
    with folder_lock(folder):
        old_weights = {file for path in models for file in _own_weights_files(path)}
        needed = {weights.destination for weights in new_weights}
        added = {file for file in needed if not file.exists()}
        try:
            for weights in new_weights:
                weights.commit()
            replace_together(folder, new_files, stale)
        except OSError:
            _delete(added.difference(*map(_own_weights_files, models)))
            raise
        _delete(old_weights - needed)


def _delete(files: set[Path]) -> None:
    for file in files:
        with suppress(OSError):
            file.unlink()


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
