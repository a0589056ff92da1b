"""Reads an ONNX file without its weights, and checks that those are where it says. Needs only protobuf."""

import functools
import importlib.util
import os
import runpy
import shlex
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from google.protobuf.message import DecodeError

from modelgym_cli.errors import InputError, first_line, listing
from modelgym_cli.files.inputs import is_plan, read_head, refuse_wrong_file_type
from modelgym_cli.graph.io import wire
from modelgym_cli.graph.io.messages import is_a, tensors_and_holders

# Real models nest three or four deep. Protobuf's parser gives up at 32.
DEEPEST_NESTING = 16
_GET_IT_AGAIN = "Copy, download or export the model again."


class OpenFile:
    """A file that is held open, so that replacing it during a build cannot mix two models' weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self.descriptor).st_size
        weakref.finalize(self, os.close, self.descriptor)

    def missing_weight_error(self, weight: str | None) -> InputError:
        """Return the error for a weight that does not lie inside this file."""
        return InputError(
            f"{self.path} does not hold all of the weight '{weight}'.",
            f"The file is cut short or belongs to another model. {_GET_IT_AGAIN}",
        )


@dataclass(frozen=True, kw_only=True)
class Skeleton:
    """An ONNX model without its large weights, and the files that hold them."""

    proto: Any
    file: OpenFile
    spans: dict[int, wire.Span]
    """Where the data of the large initializers lies in the file, by their index."""
    weights_files: dict[str, OpenFile]
    """The external weights files, by their location relative to the model."""


@functools.cache
def bare_schema() -> Any:
    """Return ONNX's protobuf classes without importing the `onnx` package, which is slow."""
    package = importlib.util.find_spec("onnx")
    assert package is not None and package.origin is not None
    return SimpleNamespace(**runpy.run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py"))))


def not_a_model(path: Path, error: BaseException) -> InputError:
    """Return the error for a file that cannot be parsed as ONNX."""
    return InputError(
        f"{path} is not an ONNX model: {first_line(error)[:300]}.",
        "Check the file, or make one with: mgym export MODEL",
    )


def read_skeleton(path: Path, model_class: Any) -> Skeleton:
    """Read an ONNX file into a `model_class`, which is the ModelProto of `onnx` or of `bare_schema`."""
    head = read_model_head(path)
    refuse_wrong_file_type(path, head, "an ONNX model")
    if is_plan(path):
        raise InputError(
            f"{path} is a TensorRT engine, not an ONNX model.",
            "Give the ONNX file that it was built from. Where a command takes both, the engine comes second.",
        )
    source = OpenFile(path)
    try:
        with os.fdopen(source.descriptor, "rb", closefd=False) as file:
            content, spans = wire.without_weights(file, source.size)
        proto = model_class.FromString(content)
        _check_model(proto)
    except (wire.WireError, DecodeError) as error:
        # An ONNX file starts with its IR version, field 1.
        if isinstance(error, wire.TruncatedError) and head[0] == 0x08:
            raise InputError(f"{path} is cut short at {source.size:,} bytes: {error}.", _GET_IT_AGAIN) from None
        raise not_a_model(path, error) from error
    return Skeleton(proto=proto, file=source, spans=spans, weights_files=_open_weights_files(path, proto))


def read_model_head(path: Path) -> bytes:
    """Return the first bytes of what should be an ONNX file."""
    # A path that cannot be examined is left for read_head to explain.
    with suppress(OSError):
        if (path / "config.json").is_file():
            if found := sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")]):
                raise InputError(f"The model {path} is a folder.", f"Name the ONNX file in it: {listing(found)}")
            export = f"mgym export {shlex.quote(str(path))}"
            raise InputError(f"The model {path} is a folder with no ONNX file.", f"Make one first: {export}")
    return read_head(path, "model")


def graphs_in(graph: Any, depth: int = 0) -> Iterator[Any]:
    """Yield a graph or a function, and then every graph nested inside it."""
    if depth > DEEPEST_NESTING:
        raise InputError(f"The model nests graphs over {DEEPEST_NESTING} deep.", "Flatten its loops and branches.")
    yield graph
    for attribute in _attributes_in(graph):
        subgraphs = [attribute.g] if attribute.HasField("g") else attribute.graphs
        for subgraph in subgraphs:
            yield from graphs_in(subgraph, depth + 1)


def _attributes_in(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield from node.attribute


def _check_model(model: Any) -> None:
    """Refuse bytes that protobuf could parse but that are no whole model."""
    if not model.ir_version or not model.graph.output:
        raise wire.WireError("it has no graph with outputs")
    if not model.opset_import:
        raise wire.TruncatedError("it has no opset")
    # Protobuf hands a damaged string over as bytes.
    if not all(isinstance(string, str) for string in _strings_in_model(model)):
        raise wire.WireError("a name in it is not UTF-8")


def _strings_in_model(model: Any) -> list[str | bytes]:
    strings = [model.producer_name, model.producer_version]
    for entry in model.metadata_props:
        strings += [entry.key, entry.value]
    strings += [opset.domain for opset in model.opset_import]
    for graph in graphs_in(model.graph):
        strings += _strings_in_graph(graph)
    for function in model.functions:
        strings += [node.op_type for graph in graphs_in(function) for node in graph.node]
    return strings


def _strings_in_graph(graph: Any) -> list[str | bytes]:
    strings = [tensor.name for tensor in graph.initializer]
    strings += [attribute.name for attribute in _attributes_in(graph)]
    for node in graph.node:
        strings += [node.name, node.op_type, node.domain, *node.input, *node.output]
    for value in (*graph.input, *graph.output, *graph.value_info):
        strings.append(value.name)
        strings += [axis.dim_param for axis in value.type.tensor_type.shape.dim]
    return strings


def _external_tensors(model: Any) -> list[Any]:
    """Return the tensors whose data is in other files, wherever in the model they sit."""
    messages = list(tensors_and_holders(model))
    # Initializers go first, since a manifest's hash of the model takes its files in this order.
    tensors = [tensor for graph in messages if is_a(graph, "GraphProto") for tensor in graph.initializer]
    tensors += [message for message in messages if is_a(message, "TensorProto")]
    return [tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL]


def _open_weights_files(path: Path, model: Any) -> dict[str, OpenFile]:
    files: dict[str, OpenFile] = {}
    for tensor in _external_tensors(model):
        entries = {entry.key: str(entry.value) for entry in tensor.external_data}
        location = os.path.normpath(entries.get("location", "").replace("\0", "?"))
        if location not in files:
            files[location] = _open_weights(path, location)
        file = files[location]
        if not _lies_inside(file, offset=entries.get("offset") or "0", length=entries.get("length") or "0"):
            raise file.missing_weight_error(tensor.name)
    return files


def _lies_inside(file: OpenFile, offset: str, length: str) -> bool:
    if not all(text.isascii() and text.isdecimal() for text in (offset, length)):
        return False
    # Unlike int, float takes any number of digits.
    return float(offset) + float(length) <= file.size


def _open_weights(model_path: Path, location: str) -> OpenFile:
    weights = model_path.parent / location
    # In the Hub's cache the model and its weights are both links into one folder of blobs.
    homes = (model_path.parent.resolve(), model_path.resolve().parent)
    written_outside = Path(location).is_absolute() or ".." in Path(location).parts
    if written_outside or not any(weights.resolve().is_relative_to(home) for home in homes):
        raise InputError(
            f"{model_path} takes weights from '{location}', which is outside its folder.",
            "mgym reads weights only from beside the model. Save the model again with them there.",
        )
    if not weights.is_file():
        raise InputError(
            f"The weights file {weights} is missing.",
            f"{model_path.name} keeps its weights there. Copy both files together.",
        )
    read_head(weights, "weights file")
    return OpenFile(weights)
