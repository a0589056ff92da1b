"""Describes an ONNX file from its protobuf alone. Importing the onnx package would take longer than all the rest."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from modelgym_cli.api.inspect.unsupported import UnsupportedNode, may_need_repair
from modelgym_cli.errors import MgymError, UnavailableError
from modelgym_cli.formats.export_metadata import ExportMetadata
from modelgym_cli.graph.io.skeleton import bare_schema, graphs_in, read_skeleton
from modelgym_cli.tensors.signature import Axis, TensorSpec, axis_named
from modelgym_cli.trt.builder.operators import unsupported_operators
from modelgym_cli.trt.sdk import Sdk, load_sdk

_STANDARD_DOMAINS = ("", "ai.onnx")
# ONNX's names for types, where NumPy and ml_dtypes have others.
_NUMPY_NAMES = {"FLOAT": "float32", "DOUBLE": "float64", "STRING": "str", "UNDEFINED": "unknown"}


@dataclass(frozen=True)
class Layer:
    """One node of an ONNX graph."""

    name: str
    """The node's name."""
    type: str
    """Its operator, as 'Op' or 'domain::Op'."""
    outputs: tuple[str, ...]
    """The names of its outputs."""


@dataclass(frozen=True)
class OnnxInfo:
    """What `inspect_file` finds in an ONNX model."""

    kind: ClassVar[Literal["onnx"]] = "onnx"
    """Which kind of file was inspected."""
    path: Path
    """The ONNX file."""
    bytes: int
    """Its size, with its weights files."""
    inputs: tuple[TensorSpec, ...]
    """The name, type and shape of each input."""
    outputs: tuple[TensorSpec, ...]
    """The name, type and shape of each output."""
    opset: int
    """The version of the standard operator set, or 0 if it imports none."""
    ir_version: int
    """The version of the file format."""
    producer: str
    """The name and version of the tool that wrote it."""
    operators: Mapping[str, int]
    """How many nodes each operator has, the most common first."""
    weight_bytes: Mapping[str, int]
    """The size of the weights in each type, the largest first."""
    unsupported: tuple[str, ...] | None
    """Operators that TensorRT cannot take. None where no SDK could be asked."""
    support_note: str
    """The SDK that was asked, or why none was."""
    export: ExportMetadata | None
    """What `mgym export` recorded, if it wrote the file."""
    layers: tuple[Layer, ...] | None
    """Its nodes, if they were asked for."""
    unsupported_nodes: tuple[UnsupportedNode, ...] | None = None
    """The nodes that TensorRT cannot take, each with what `build` will do about it. None where no SDK was asked."""

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {
            **asdict(self),
            "kind": self.kind,
            "path": str(self.path),
            "inputs": [spec.to_json() for spec in self.inputs],
            "outputs": [spec.to_json() for spec in self.outputs],
            "export": self.export.to_json() if self.export else None,
        }


def inspect_model(path: Path, layers: bool, sdk_name: str | None) -> OnnxInfo:
    """Describe an ONNX file without reading its weights. `layers` also lists its nodes."""
    skeleton = read_skeleton(path, bare_schema().ModelProto)
    model = skeleton.proto
    nodes = _nodes_in(model.graph)
    try:
        sdk = load_sdk(sdk_name)
        unsupported = tuple(unsupported_operators(sdk, _primitive_operators(model)))
        unsupported_nodes = _unsupported_nodes(path, model, sdk, unsupported)
        support_note = str(sdk)
    except UnavailableError as error:
        unsupported = None
        unsupported_nodes = None
        support_note = error.message
    return OnnxInfo(
        path=path,
        bytes=sum(file.size for file in (skeleton.file, *skeleton.weights_files.values())),
        inputs=_inputs(path, model.graph),
        outputs=tuple(map(_spec, model.graph.output)),
        opset=_opset(model),
        ir_version=model.ir_version,
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        operators=dict(Counter(map(_operator, nodes)).most_common()),
        weight_bytes=_weight_bytes(model.graph),
        unsupported=unsupported,
        support_note=support_note,
        export=ExportMetadata.from_properties({entry.key: entry.value for entry in model.metadata_props}),
        layers=tuple(Layer(node.name, _operator(node), tuple(node.output)) for node in nodes) if layers else None,
        unsupported_nodes=unsupported_nodes,
    )


def _unsupported_nodes(path: Path, model: Any, sdk: Sdk, unsupported: Collection[str]) -> tuple[UnsupportedNode, ...]:
    if not unsupported and not may_need_repair(model):
        return ()
    # Only the rules can tell what they would do, and they need the onnx package.
    from modelgym_cli.api.inspect.repairs import try_repairs

    try:
        return try_repairs(path, sdk.capabilities.repairs, unsupported)
    except MgymError as error:
        # A file that `build` refuses is still worth describing.
        reason = f"it refuses the file: {error.message.removesuffix('.')}"
        return tuple(
            UnsupportedNode(name=node.name, type=_operator(node), repaired=False, rule=None, reason=reason)
            for node in _nodes_in(model.graph)
            if _operator(node) in unsupported
        )


def _nodes_in(body: Any) -> list[Any]:
    """Return the nodes of a graph or a function, with those of its subgraphs."""
    nodes = []
    for graph in graphs_in(body):
        nodes.extend(graph.node)
    return nodes


def _opset(model: Any) -> int:
    for opset in model.opset_import:
        if opset.domain in _STANDARD_DOMAINS:
            return int(opset.version)
    return 0


def _inputs(path: Path, graph: Any) -> tuple[TensorSpec, ...]:
    weights = {tensor.name for tensor in graph.initializer}
    specs = tuple(_spec(value) for value in graph.input if value.name not in weights)
    may_hold_shape = any(spec.dtype in ("int32", "int64") and len(spec.axes) < 2 for spec in specs)
    if not may_hold_shape:
        return specs
    # Whether such an input is a shape shows only in how the graph uses it.
    from modelgym_cli.graph.source import Source

    return Source.open(path).signature.inputs


def _spec(value: Any) -> TensorSpec:
    tensor = value.type.tensor_type
    is_tensor = value.type.WhichOneof("value") in ("tensor_type", None)
    dtype = _dtype(tensor.elem_type) if is_tensor else "sequence"
    shape = tuple(map(_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorSpec(value.name, dtype, shape)


def _axis(dim: Any) -> Axis:
    return axis_named(dim.dim_value if dim.HasField("dim_value") else dim.dim_param)


def _dtype(number: int) -> str:
    """Return NumPy's name for one of ONNX's element types."""
    names = {value: name for name, value in bare_schema().TensorProto.DataType.items()}
    name = names.get(number, "UNDEFINED")
    if name in _NUMPY_NAMES:
        return _NUMPY_NAMES[name]
    # FLOAT8E4M3FN becomes float8_e4m3fn.
    return re.sub(r"(?<=\d)e", "_e", name.lower(), count=1)


def _operator(node: Any) -> str:
    if node.domain in _STANDARD_DOMAINS:
        return str(node.op_type)
    return f"{node.domain}::{node.op_type}"


def _primitive_operators(model: Any) -> list[str]:
    """Return the operators that TensorRT would see, since `build` inlines the file's own functions."""
    functions = {(function.domain, function.name) for function in model.functions}
    operators: set[str] = set()
    for body in (model.graph, *model.functions):
        operators.update(_operator(node) for node in _nodes_in(body) if (node.domain, node.op_type) not in functions)
    return sorted(operators)


def _weight_bytes(graph: Any) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for tensor in _weights(graph):
        dtype = _dtype(tensor.data_type)
        if bits := _bits(dtype):
            # Types under 8 bits are packed, and the last byte may be part full.
            sizes[dtype] += (math.prod(tensor.dims) * bits + 7) // 8
    return dict(sizes.most_common())


def _weights(graph: Any) -> Iterator[Any]:
    """Yield the initializers and the tensors of Constant nodes, with those of subgraphs."""
    for subgraph in graphs_in(graph):
        yield from subgraph.initializer
        for node in subgraph.node:
            if node.op_type == "Constant":
                yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _bits(dtype: str) -> int | None:
    """Return the width of one element, or None for a type without one, such as a string."""
    if dtype == "bool":
        return 8
    digits = re.search(r"\d+", dtype)
    return int(digits[0]) if digits else None
