"""Describes an ONNX file from its protobuf alone. Importing the onnx package would take longer than all the rest."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from modelgym_cli.errors import UnavailableError
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.io.skeleton import bare_schema, graphs_in, read_skeleton
from modelgym_cli.tensors.signature import TensorSpec, axis_named
from modelgym_cli.trt.builder.compiler import unsupported_operators
from modelgym_cli.trt.sdk import load_sdk

# ONNX's names for types, where NumPy and ml_dtypes have others.
_NUMPY_NAMES = {"FLOAT": "float32", "DOUBLE": "float64", "STRING": "str", "UNDEFINED": "unknown"}


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class OnnxInfo:
    kind: ClassVar[Literal["onnx"]] = "onnx"
    path: Path
    bytes: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    opset: int
    ir_version: int
    producer: str
    operators: Mapping[str, int]
    weight_bytes: Mapping[str, int]
    unsupported: tuple[str, ...] | None
    """Operators that TensorRT cannot take. None where no SDK could be asked."""
    support_note: str
    """The SDK that was asked, or why none was."""
    export: ExportMetadata | None
    layers: tuple[Layer, ...] | None

    def to_json(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "kind": self.kind,
            "path": str(self.path),
            "inputs": [spec.to_json() for spec in self.inputs],
            "outputs": [spec.to_json() for spec in self.outputs],
            "export": self.export.to_json() if self.export else None,
        }


def inspect_model(path: Path, layers: bool, sdk_name: str | None) -> OnnxInfo:
    skeleton = read_skeleton(path, bare_schema().ModelProto)
    model = skeleton.proto
    graphs = list(graphs_in(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    try:
        sdk = load_sdk(sdk_name)
        unsupported, note = tuple(unsupported_operators(sdk, _primitive_operators(model))), str(sdk)
    except UnavailableError as error:
        unsupported, note = None, error.message
    return OnnxInfo(
        path=path,
        bytes=sum(file.size for file in (skeleton.file, *skeleton.weights_files.values())),
        inputs=_inputs(path, model.graph),
        outputs=tuple(map(_spec, model.graph.output)),
        opset=next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0),
        ir_version=model.ir_version,
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        operators=dict(Counter(map(_operator, nodes)).most_common()),
        weight_bytes=_weight_bytes(graphs),
        unsupported=unsupported,
        support_note=note,
        export=ExportMetadata.from_properties({each.key: each.value for each in model.metadata_props}),
        layers=tuple(Layer(node.name, _operator(node), tuple(node.output)) for node in nodes) if layers else None,
    )


def _inputs(path: Path, graph: Any) -> tuple[TensorSpec, ...]:
    weights = {tensor.name for tensor in graph.initializer}
    specs = tuple(_spec(value) for value in graph.input if value.name not in weights)
    if not any(spec.dtype in ("int32", "int64") and len(spec.axes) < 2 for spec in specs):
        return specs
    # Whether such an input is a shape shows only in how the graph uses it.
    from modelgym_cli.graph.source import Source

    return Source.open(path).signature.inputs


def _spec(value: Any) -> TensorSpec:
    tensor = value.type.tensor_type
    axes = (axis_named(axis.dim_value if axis.HasField("dim_value") else axis.dim_param) for axis in tensor.shape.dim)
    is_tensor = value.type.WhichOneof("value") in ("tensor_type", None)
    dtype = _dtype(tensor.elem_type) if is_tensor else "sequence"
    return TensorSpec(value.name, dtype, tuple(axes) if tensor.HasField("shape") else None)


def _dtype(number: int) -> str:
    names = {value: name for name, value in bare_schema().TensorProto.DataType.items()}
    name = names.get(number, "UNDEFINED")
    return _NUMPY_NAMES.get(name) or re.sub(r"(?<=\d)e", "_e", name.lower(), count=1)


def _operator(node: Any) -> str:
    name: str = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}::{node.op_type}"
    return name


def _primitive_operators(model: Any) -> list[str]:
    """`build` inlines the file's own functions, so what counts is the operators inside them."""
    own = {(each.domain, each.name) for each in model.functions}
    nodes = (node for body in (model.graph, *model.functions) for graph in graphs_in(body) for node in graph.node)
    return sorted({_operator(node) for node in nodes if (node.domain, node.op_type) not in own})


def _weight_bytes(graphs: list[Any]) -> dict[str, int]:
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    constants = [node for graph in graphs for node in graph.node if node.op_type == "Constant"]
    tensors += [each.t for node in constants for each in node.attribute if each.HasField("t")]
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        dtype = _dtype(tensor.data_type)
        if bits := re.search(r"\d+", "8" if dtype == "bool" else dtype):
            sizes[dtype] += -(-math.prod(tensor.dims) * int(bits[0]) // 8)
    return dict(sizes.most_common())
