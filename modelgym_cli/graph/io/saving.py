"""Writes an ONNX file one weight at a time."""

import glob
import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from modelgym_cli.errors import InputError
from modelgym_cli.files.outputs import drafted, folder_lock, scratch_folder, write_error
from modelgym_cli.graph.io import wire
from modelgym_cli.graph.io.loading import load_model

# Protobuf's limit is 2 GiB. The margin leaves room for the graph itself.
_SINGLE_FILE_BYTES = 2**31 - 2**26
# Aligned weights can be memory-mapped by whoever reads them.
_ALIGNMENT = 4096

Weights = dict[str, ir.TensorProtocol]


def save_model(model: ir.Model, path: Path) -> None:
    """One file where it fits, else with a weights file beside it.

    The weights file is named after its content and written first, so an old model at `path` keeps
    its own weights until the new model replaces it.
    """
    weights = _large_weights(model)
    location = None
    with ExitStack() as stack:
        file, publish = stack.enter_context(drafted(path))
        if sum(tensor.nbytes for tensor in weights.values()) < _SINGLE_FILE_BYTES:
            _write_single_file(model, weights, file)
            stack.enter_context(folder_lock(path.parent))
        else:
            digest = hashlib.sha256()
            for tensor in weights.values():
                digest.update(tensor.tobytes())
            location = f"{path.name}.{digest.hexdigest()[:12]}.data"
            file.write(_skeleton(model, weights, location).SerializeToString())
            weights_file, publish_weights = stack.enter_context(drafted(path.with_name(location)))
            _write_weights(weights, weights_file)
            stack.enter_context(folder_lock(path.parent))
            publish_weights()
        stale = _own_weights_files(path)
        publish()
        for old in stale:
            if old.name != location:
                old.unlink(missing_ok=True)


def _own_weights_files(path: Path) -> list[Path]:
    """Those that mgym wrote for the model that is about to be replaced."""
    named = set(path.parent.glob(f"{glob.escape(path.name)}.????????????.data"))
    with suppress(InputError):
        return [file for file in load_model(path).files[1:] if file in named] if named else []
    return []


@contextmanager
def temporary_onnx_file(model: ir.Model) -> Iterator[Path]:
    """The model as a temporary file, the one form that TensorRT and ONNX Runtime take at any size."""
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
    return {
        name: tensor
        for name, value in model.graph.initializers.items()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes > wire.LARGE_TENSOR_BYTES
    }


def _skeleton(model: ir.Model, weights: Weights, location: str) -> onnx.ModelProto:
    """The model with its large weights referring to where `_write_weights` puts them."""
    offset = 0
    try:
        for name, tensor in weights.items():
            model.graph.initializers[name].const_value = ir.ExternalTensor(
                location, offset, tensor.nbytes, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
            )
            offset += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return ir.to_proto(model)
    finally:
        for name, tensor in weights.items():
            model.graph.initializers[name].const_value = tensor


def _write_weights(weights: Weights, file: BinaryIO) -> None:
    for tensor in weights.values():
        file.write(tensor.tobytes())
        file.write(bytes(-tensor.nbytes % _ALIGNMENT))


def _write_single_file(model: ir.Model, weights: Weights, file: BinaryIO) -> None:
    proto = _skeleton(model, weights, "")
    small = [tensor for tensor in proto.graph.initializer if tensor.name not in weights]
    proto.graph.ClearField("initializer")
    proto.graph.initializer.extend(small)
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")

    prefixes = {}
    for name, tensor in weights.items():
        described = onnx.TensorProto(name=name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())
        prefix = described.SerializeToString() + wire.header(wire.TENSOR_RAW_DATA, tensor.nbytes)
        prefixes[name] = wire.header(wire.GRAPH_INITIALIZER, len(prefix) + tensor.nbytes) + prefix
    length = len(graph) + sum(len(prefixes[name]) + tensor.nbytes for name, tensor in weights.items())
    file.write(proto.SerializeToString() + wire.header(wire.MODEL_GRAPH, length) + graph)
    for name, tensor in weights.items():
        file.write(prefixes[name])
        file.write(tensor.tobytes())
