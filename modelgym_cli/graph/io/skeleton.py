"""Reads an ONNX file without its weights, and checks that those are where it says. Needs only protobuf."""

import functools
import importlib.util
import os
import runpy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from google.protobuf.message import DecodeError

from modelgym_cli.errors import InputError, first_line
from modelgym_cli.files.inputs import is_plan, read_head, refuse_wrong_file_type
from modelgym_cli.graph.io import wire

# Real models nest three or four deep. Protobuf's parser gives up at 32.
DEEPEST_NESTING = 16
_GET_IT_AGAIN = "Copy, download or export the model again."


class OpenFile:
    """Held open, so that replacing the file during a build cannot mix two models' weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self.descriptor).st_size
        weakref.finalize(self, os.close, self.descriptor)

    def lacks(self, weight: str | None) -> InputError:
        return InputError(
            f"{self.path} does not hold all of the weight '{weight}'.",
            f"The file is cut short or belongs to another model. {_GET_IT_AGAIN}",
        )


@dataclass(frozen=True)
class Skeleton:
    proto: Any
    file: OpenFile
    spans: dict[int, wire.Span]
    """Where the data of the large initializers lies in the file, by their index."""
    weights_files: dict[str, OpenFile]


@functools.cache
def bare_schema() -> Any:
    """ONNX's protobuf classes, without the package around them."""
    package = importlib.util.find_spec("onnx")
    assert package is not None and package.origin is not None
    return SimpleNamespace(**runpy.run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py"))))


def not_a_model(path: Path, error: BaseException) -> InputError:
    return InputError(
        f"{path} is not an ONNX model: {first_line(error)[:300]}.",
        "Check the file, or make one with: mgym export MODEL",
    )


def read_skeleton(path: Path, model_class: Any) -> Skeleton:
    head = read_head(path, "model")
    refuse_wrong_file_type(path, head, "an ONNX model")
    if is_plan(path):
        raise InputError(f"{path} is a TensorRT engine, not an ONNX model.", "Give the ONNX file here.")
    source = OpenFile(path)
    try:
        with os.fdopen(source.descriptor, "rb", closefd=False) as file:
            content, spans = wire.without_weights(file, source.size)
        proto = model_class.FromString(content)
        if not proto.ir_version or not proto.graph.output:
            raise wire.WireError("it has no graph with outputs")
        if not proto.opset_import:
            raise wire.TruncatedError("it has no opset")
        if not _is_text(proto):
            raise wire.WireError("a name in it is not UTF-8")
    except (wire.WireError, DecodeError) as error:
        # An ONNX file starts with its IR version, field 1.
        if isinstance(error, wire.TruncatedError) and head[0] == 0x08:
            raise InputError(f"{path} is cut short at {source.size:,} bytes: {error}.", _GET_IT_AGAIN) from None
        raise not_a_model(path, error) from error
    return Skeleton(proto, source, spans, _weights_files(path, proto))


def graphs_in(graph: Any, depth: int = 0) -> Iterator[Any]:
    """A graph or a function, and every graph inside it."""
    if depth > DEEPEST_NESTING:
        raise InputError(f"The model nests graphs over {DEEPEST_NESTING} deep.", "Flatten its loops and branches.")
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from graphs_in(inner, depth + 1)


def _is_text(model: Any) -> bool:
    """Protobuf hands a damaged string over as bytes."""
    texts = [model.producer_name, model.producer_version]
    texts += [text for each in model.metadata_props for text in (each.key, each.value)]
    texts += [each.domain for each in model.opset_import]
    for graph in graphs_in(model.graph):
        texts += [
            text for node in graph.node for text in (node.name, node.op_type, node.domain, *node.input, *node.output)
        ]
        texts += [attribute.name for node in graph.node for attribute in node.attribute]
        texts += [tensor.name for tensor in graph.initializer]
        for value in (*graph.input, *graph.output, *graph.value_info):
            texts += [value.name, *(axis.dim_param for axis in value.type.tensor_type.shape.dim)]
    return all(isinstance(text, str) for text in texts)


def _weights_files(path: Path, model: Any) -> dict[str, OpenFile]:
    graphs = [graph for body in (model.graph, *model.functions) for graph in graphs_in(body)]
    tensors = [tensor for graph in graphs for tensor in getattr(graph, "initializer", ())]
    tensors += [each.t for graph in graphs for node in graph.node for each in node.attribute if each.HasField("t")]
    opened: dict[str, OpenFile] = {}
    for tensor in (tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL):
        entries = {each.key: str(each.value) for each in tensor.external_data}
        location = os.path.normpath(entries.get("location", "").replace("\0", "?"))
        if location not in opened:
            opened[location] = _open_weights(path, location)
        extent = [entries.get(key) or "0" for key in ("offset", "length")]
        if (
            not all(text.isascii() and text.isdecimal() for text in extent)
            or sum(map(float, extent)) > opened[location].size
        ):
            raise opened[location].lacks(tensor.name)
    return opened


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
