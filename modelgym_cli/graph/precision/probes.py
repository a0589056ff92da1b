"""Adds outputs and switches to a graph for measuring, and takes them away again after the `with` block."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.weight_layers import WeightLayer
from modelgym_cli.graph.editing import Editor
from modelgym_cli.tensors.feeds import Array

_FP32 = ir.DataType.FLOAT


@contextmanager
def exposed(model: ir.Model, values: Iterable[ir.Value]) -> Iterator[None]:
    """Make these tensors outputs too."""
    outputs = model.graph.outputs
    count = len(outputs)
    outputs.extend([value for value in dict.fromkeys(values) if not value.is_graph_output()])
    try:
        yield
    finally:
        while len(outputs) > count:
            outputs.pop()


@contextmanager
def min_max_outputs(model: ir.Model) -> Iterator[dict[str, str]]:
    """Make each fp32 tensor's least and greatest values outputs. Yield the tensors' names by the outputs' names.

    Reducing in the graph lets the runtime free each tensor as usual.
    """
    editor = Editor(model)
    values = list(model.graph.inputs)
    for node in model.graph:
        values += node.outputs
    probes = {}
    for value in values:
        if value.name and value.type == ir.TensorType(_FP32):
            for op in ("ReduceMin", "ReduceMax"):
                probes[editor.node(op, [value], "probe", _FP32, {"keepdims": 0})] = value
    with _probing(model, probes) as names:
        yield names


@contextmanager
def shape_outputs(model: ir.Model, values: Iterable[ir.Value]) -> Iterator[dict[str, str]]:
    """Make these tensors' shapes outputs. Yield the tensors' names by the outputs' names."""
    editor = Editor(model)
    probes = {editor.node("Shape", [value], "probe", ir.DataType.INT64): value for value in dict.fromkeys(values)}
    with _probing(model, probes) as names:
        yield names


@contextmanager
def _probing(model: ir.Model, probes: Mapping[ir.Node, ir.Value]) -> Iterator[dict[str, str]]:
    """Put each probe node right after the tensor that it reads, and expose its result."""
    for node, value in probes.items():
        if producer := value.producer():
            producer.append(node)
        else:
            model.graph[0].prepend(node)
    try:
        with exposed(model, (node.outputs[0] for node in probes)):
            yield {node.outputs[0].name or "": value.name or "" for node, value in probes.items()}
    finally:
        model.graph.remove(probes, safe=True)


@contextmanager
def switchable_rounding(
    model: ir.Model, layers: Sequence[WeightLayer], scales: Mapping[str, Array], storage: ir.DataType
) -> Iterator[dict[str, str]]:
    """Add a bool input for each layer's activation that rounds it to 8 bits. Yield their names by the tensors' names.

        before:  MatMul(x, w)
        inside:  MatMul(If(switch, DQ(Q(x)), x), w)

    One session can then try any set of tensors. `scales` holds each tensor's scale, or its scales along the last axis.
    """
    graph = model.graph
    editor = Editor(model)
    original_constants = set(graph.initializers)
    switches: dict[str, ir.Value] = {}
    if_nodes: dict[str, ir.Node] = {}
    for layer in layers:
        name = layer.calibration_name
        if name not in switches:
            switches[name] = ir.val(editor.fresh("probe.switch"), ir.DataType.BOOL, [])
            graph.inputs.append(switches[name])
            if_nodes[name] = _round_if(editor, switches[name], layer.activation, scales[name], storage)
            layer.node.prepend(if_nodes[name])
        layer.node.replace_input_with(layer.activation_slot, if_nodes[name].outputs[0])
    try:
        yield {name: switch.name or "" for name, switch in switches.items()}
    finally:
        for layer in layers:
            layer.node.replace_input_with(layer.activation_slot, layer.activation)
        for node in if_nodes.values():
            _remove_if(graph, node)
        for switch in switches.values():
            graph.inputs.remove(switch)
        for name in set(graph.initializers) - original_constants:
            del graph.initializers[name]


def _round_if(editor: Editor, switch: ir.Value, value: ir.Value, scales: Array, storage: ir.DataType) -> ir.Node:
    # Each branch of an If runs only when chosen, where a Where would always pay for the rounding.
    scale = editor.constant("probe.scale", scales.astype(np.float32))
    zero = editor.constant("probe.zero", np.zeros(scales.shape, storage.numpy()))
    quantize = editor.node("QuantizeLinear", [value, scale, zero], "probe", storage, {"axis": -1})
    dequantize = editor.node("DequantizeLinear", [quantize.outputs[0], scale, zero], "probe", _FP32, {"axis": -1})
    identity = editor.node("Identity", [value], "probe", _FP32)
    branches = {
        "then_branch": ir.Graph([], dequantize.outputs, nodes=[quantize, dequantize], name="rounded"),
        "else_branch": ir.Graph([], identity.outputs, nodes=[identity], name="exact"),
    }
    return editor.node("If", [switch], "probe", _FP32, branches)


def _remove_if(graph: ir.Graph, node: ir.Node) -> None:
    # The branches are emptied first, or their nodes would still count as users of the outer tensors.
    for attribute in node.attributes.values():
        branch = attribute.as_graph()
        branch.outputs.clear()
        branch.remove(list(branch), safe=True)
    graph.remove(node, safe=True)
