"""Makes a graph's inner tensors visible as outputs, for measuring."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.analysis.weight_layers import WeightLayer
from modelgym_cli.graph.editing import Editor
from modelgym_cli.tensors.feeds import Array


@contextmanager
def exposed(model: ir.Model, values: Iterable[ir.Value]) -> Iterator[None]:
    """Inside the block, these tensors are outputs too."""
    outputs = model.graph.outputs
    count = len(outputs)
    outputs.extend([value for value in dict.fromkeys(values) if not value.is_graph_output()])
    try:
        yield
    finally:
        while len(outputs) > count:
            outputs.pop()


@contextmanager
def peak_outputs(model: ir.Model) -> Iterator[dict[str, str]]:
    """Inside the block, each fp32 tensor's least and greatest values are outputs.

    Reducing in the graph lets the runtime free each tensor as usual. Yields the tensors' names by
    the outputs' names.
    """
    graph, fp32 = model.graph, ir.DataType.FLOAT
    editor = Editor(model)
    values = [*graph.inputs, *(output for node in graph for output in node.outputs)]
    probes = {
        editor.node(op, [value], "probe", fp32, {"keepdims": 0}): value
        for value in values
        if value.type == ir.TensorType(fp32) and value.name
        for op in ("ReduceMin", "ReduceMax")
    }
    with _probing(model, probes) as names:
        yield names


@contextmanager
def switchable_rounding(
    model: ir.Model, products: Sequence[WeightLayer], steps: Mapping[str, Array], storage: ir.DataType
) -> Iterator[dict[str, str]]:
    """Inside the block, a bool input for each tensor in `steps` rounds it to 8 bits for these products.

    One session can then try any set of tensors. `steps` holds each tensor's scale, or its scales
    along the last axis. Yields the inputs' names by the tensors' names.
    """
    graph, editor, fp32 = model.graph, Editor(model), ir.DataType.FLOAT
    nodes, constants, input_count = set(graph), set(graph.initializers), len(graph.inputs)
    switches: dict[str, str] = {}
    switched: dict[str, ir.Value] = {}
    for product in products:
        name, exact = product.tensor, product.activation
        if name not in switched:
            switch = ir.val(editor.fresh("probe.switch"), ir.DataType.BOOL, [])
            graph.inputs.append(switch)
            step = editor.constant("probe.step", steps[name].astype(np.float32))
            zero = editor.constant("probe.zero", np.zeros(steps[name].shape, storage.numpy()))
            stored = editor.before(product.node, "QuantizeLinear", [exact, step, zero], "probe", storage, {"axis": -1})
            back = editor.before(product.node, "DequantizeLinear", [stored, step, zero], "probe", fp32, {"axis": -1})
            # Each branch runs only when chosen, where a Where would always pay for the rounding.
            rounding = [each for value in (stored, back) if (each := value.producer())]
            graph.remove(rounding)
            plain = editor.node("Identity", [exact], "probe", fp32)
            branches = {
                "then_branch": ir.Graph([], [back], nodes=rounding, name="rounded"),
                "else_branch": ir.Graph([], plain.outputs, nodes=[plain], name="exact"),
            }
            switched[name] = editor.before(product.node, "If", [switch], "probe", fp32, branches)
            switches[name] = switch.name or ""
        product.node.replace_input_with(1 - product.weight_slot, switched[name])
    try:
        yield switches
    finally:
        for product in products:
            product.node.replace_input_with(1 - product.weight_slot, product.activation)
        added = [node for node in graph if node not in nodes]
        for branch in (attribute.as_graph() for node in added for attribute in node.attributes.values()):
            branch.outputs.clear()
            branch.remove(list(branch), safe=True)
        graph.remove(added, safe=True)
        while len(graph.inputs) > input_count:
            graph.inputs.pop()
        for name in set(graph.initializers) - constants:
            del graph.initializers[name]


@contextmanager
def shape_outputs(model: ir.Model, values: Iterable[ir.Value]) -> Iterator[dict[str, str]]:
    """Inside the block, these tensors' shapes are outputs. Yields the tensors' names by the outputs' names."""
    editor = Editor(model)
    probes = {editor.node("Shape", [value], "probe", ir.DataType.INT64): value for value in dict.fromkeys(values)}
    with _probing(model, probes) as names:
        yield names


@contextmanager
def _probing(model: ir.Model, probes: Mapping[ir.Node, ir.Value]) -> Iterator[dict[str, str]]:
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
