"""Moves a model to another opset, and never leaves it merely relabelled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from modelgym_cli.errors import ToolError, first_line
from modelgym_cli.graph.checking import checker_error, infer_shapes
from modelgym_cli.graph.editing import Editor, constant_array, input_at, inputs_of, op_of, opset_of, swap_names
from modelgym_cli.graph.io import wire

_ASIDE = "mgym.aside"


class OpsetError(ToolError):
    """The model cannot be expressed in the opset asked for."""


def convert_opset(model: ir.Model, target: int) -> None:
    """Convert the model to the `target` opset, in place.

    After an OpsetError the model still computes the same thing, at some opset between the two.
    """
    if opset_of(model) == 18 and target < 18:
        _lower_18_to_17(model)
    if opset_of(model) == target:
        return
    # ONNX's converter changes what these two operators compute, and does not say so.
    if opset_of(model) < 9 <= target and any(op_of(node) == "Scan" for node in model.graph.all_nodes()):
        _raise_8_to_9(model, target)
    shrinking = _shrinking_nearest_resizes(model, target) if opset_of(model) == 10 < target else set()
    has_old_resizes = opset_of(model) <= 10 < target
    with _unknown_operators_set_aside(model):
        _convert_with_onnx(model, target)
    if has_old_resizes:
        _keep_old_coordinates(model, shrinking)


def _keep_old_coordinates(model: ir.Model, shrinking: set[str | None]) -> None:
    """State how each Resize sampled before opset 11. onnx 1.23's converter leaves them at the later defaults."""
    for node in model.graph.all_nodes():
        if op_of(node) != "Resize":
            continue
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
        if node.attributes.get_string("mode", "nearest") == "nearest":
            rounding = "ceil" if node.outputs[0].name in shrinking else "floor"
            node.attributes.add(ir.AttrString("nearest_mode", rounding))


def _raise_8_to_9(model: ir.Model, target: int) -> None:
    """Take a batch of one off each Scan, which has no batch axis after opset 8, or raise before anything is edited.

    before:  Scan(state [1, ...], rows [1, ...])
    after:   Unsqueeze(Scan(Squeeze(state), Squeeze(rows)))
    """
    infer_shapes(model)
    nodes = list(model.graph.all_nodes())
    scans = [node for node in nodes if op_of(node) == "Scan"]
    # Opset 9 changed no other operator but these, apart from letting some take more types.
    has_other_changes = any(op_of(node) == "Upsample" or "spatial" in node.attributes for node in nodes)
    if has_other_changes or not all(map(_scans_one_whole_sequence, scans)):
        raise _refusal(model, target, "Scan has a batch axis at opset 8, and none after it.")
    editor = Editor(model)
    for scan in scans:
        _drop_batch_axis(editor, scan)
    for graph in model.graphs():
        if "" in graph.opset_imports:
            graph.opset_imports[""] = 9


def _scans_one_whole_sequence(scan: ir.Node) -> bool:
    lengths, *batches = scan.inputs
    return lengths is None and any(each is not None and each.shape and each.shape[0] == 1 for each in batches)


def _drop_batch_axis(editor: Editor, scan: ir.Node) -> None:
    batches = inputs_of(scan)
    scan.resize_inputs(len(batches))
    for index, value in enumerate(batches):
        row = editor.before(scan, "Squeeze", [value], f"{value.name}.row", value.dtype, {"axes": [0]})
        scan.replace_input_with(index, row)
    if directions := scan.attributes.pop("directions", None):
        scan.attributes["scan_input_directions"] = ir.AttrInt64s("scan_input_directions", directions.as_ints())
    for row in scan.outputs:
        unsqueeze = editor.node("Unsqueeze", [None], f"{row.name}.row", row.dtype, {"axes": [0]})
        scan.append(unsqueeze)
        batch = unsqueeze.outputs[0]
        row.replace_all_uses_with(batch, replace_graph_outputs=True)
        unsqueeze.replace_input_with(0, row)
        batch.shape, row.shape = row.shape, None
        swap_names(row, batch)


def _shrinking_nearest_resizes(model: ir.Model, target: int) -> set[str | None]:
    """Return the names of the outputs of the nearest Resize nodes whose constant scales shrink an axis.

    At opset 10 these round a coordinate up, and those that enlarge round it down.
    """
    names = set()
    for node in model.graph.all_nodes():
        if op_of(node) != "Resize" or node.attributes.get_string("mode", "nearest") != "nearest":
            continue
        scales = constant_array(input_at(node, 1))
        if scales is None or scales.min() >= 1:
            continue
        if scales.max() > 1:
            raise _refusal(model, target, f"Resize '{node.name}' shrinks one axis and enlarges another.")
        names.add(node.outputs[0].name)
    return names


@contextmanager
def _unknown_operators_set_aside(model: ir.Model) -> Iterator[None]:
    """Move the nodes that the model's opset does not define out of the standard domain, where the converter fails."""
    for node in model.graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type, opset_of(model)):
            node.domain = _ASIDE
            model.opset_imports[_ASIDE] = 1
    try:
        yield
    finally:
        model.opset_imports.pop(_ASIDE, None)
        for node in model.graph.all_nodes():
            if node.domain == _ASIDE:
                node.domain = ""


def _convert_with_onnx(model: ir.Model, target: int) -> None:
    # onnxscript 0.7's wrapper logs a failure and goes on, and it loses the large initializers' types.
    model.ir_version = max(model.ir_version, 4)
    weights = _large_weights_to_inputs(model.graph)
    try:
        proto = onnx.version_converter.convert_version(ir.to_proto(model), target)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise _refusal(model, target, first_line(error).rpartition("failed: ")[2]) from error
    finally:
        _restore_weights(model.graph, weights)
    oldest_ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", target)])
    proto.ir_version = max(proto.ir_version, oldest_ir_version)
    converted = ir.from_proto(proto)
    _restore_weights(converted.graph, weights)
    if fault := checker_error(converted):
        raise _refusal(model, target, fault)
    model.graph = converted.graph
    model.ir_version = converted.ir_version


def _large_weights_to_inputs(graph: ir.Graph) -> dict[str, ir.TensorProtocol]:
    """Turn the large initializers into inputs, so that the converter never copies them. Return their tensors."""
    weights = {}
    for name, value in list(graph.initializers.items()):
        if value.const_value is not None and value.const_value.nbytes > wire.LARGE_TENSOR_BYTES:
            weights[name] = value.const_value
            del graph.initializers[name]
            graph.inputs.append(value)
    return weights


def _restore_weights(graph: ir.Graph, weights: dict[str, ir.TensorProtocol]) -> None:
    """Turn the inputs of these names back into initializers."""
    for value in list(graph.inputs):
        if value.name in weights:
            graph.inputs.remove(value)
            value.const_value = weights[value.name]
            graph.register_initializer(value)


def _refusal(model: ir.Model, target: int, reason: str) -> OpsetError:
    return OpsetError(
        f"The model cannot go from opset {opset_of(model)} to {target}: {reason}",
        f"Export it at opset {target} from its source, or use an opset that it supports.",
    )


# Opset 18 moved these operators' axes from an attribute to an input.
_REDUCTIONS = frozenset(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
)
# Attributes that opset 18 added, at the values that mean what 17 does.
_NEW_ATTRIBUTES: dict[str, dict[str, object]] = {
    "Resize": {"antialias": 0, "axes": None, "keep_aspect_ratio_policy": "stretch"},
    "LpPool": {"ceil_mode": 0, "dilations": None},
    **{op: {"noop_with_empty_axes": 0} for op in _REDUCTIONS},
}


def _lower_18_to_17(model: ir.Model) -> None:
    """Undo opset 18's changes, or raise before anything is edited.

        before:  ReduceMean(x, axes)     Split<num_outputs>(x)
        after:   ReduceMean<axes>(x)     Split(x, sizes)

    PyTorch writes 18 at the lowest, and onnx 1.24's converter has no way down for most of its changes.
    """
    nodes = [node for node in model.graph.all_nodes() if not node.domain]
    for node in nodes:
        if reason := _needs_18(node):
            raise _refusal(model, 17, f"{node.op_type} '{node.name}' {reason}.")
    editor = Editor(model)
    for node in nodes:
        _lower_node(editor, node)
    for graph in model.graphs():
        if "" in graph.opset_imports:
            graph.opset_imports[""] = 17


def _lower_node(editor: Editor, node: ir.Node) -> None:
    node.version = None
    for name in _NEW_ATTRIBUTES.get(node.op_type, ()):
        node.attributes.pop(name, None)
    if node.op_type in _REDUCTIONS and len(node.inputs) > 1:
        axes = constant_array(node.inputs[1])
        if axes is not None and axes.size:
            node.attributes["axes"] = ir.AttrInt64s("axes", axes.ravel().tolist())
        node.resize_inputs(1)
    elif node.op_type == "Pad" and len(node.inputs) > 3:
        node.resize_inputs(3)
    elif node.op_type == "Split" and "num_outputs" in node.attributes:
        _spell_out_split(editor, node)


def _spell_out_split(editor: Editor, node: ir.Node) -> None:
    """Replace `num_outputs` by the parts' sizes. They are equal, except that the last takes what is left."""
    total = _split_size(node) or 0
    parts = len(node.outputs)
    sizes = [math.ceil(total / parts)] * (parts - 1)
    sizes.append(total - sum(sizes))
    del node.attributes["num_outputs"]
    node.resize_inputs(2)
    node.replace_input_with(1, editor.constant(f"{node.name}.sizes", ir.tensor(sizes, ir.DataType.INT64)))


def _new_attribute_in_use(node: ir.Node) -> str | None:
    for name, neutral in _NEW_ATTRIBUTES.get(node.op_type, {}).items():
        if name in node.attributes and node.attributes[name].value != neutral:
            return name
    return None


def _needs_18(node: ir.Node) -> str | None:
    """Return why opset 17 cannot express the node, or None if it can."""
    op = op_of(node)
    if not onnx.defs.has(op, 17):
        return "does not exist there"
    if attribute := _new_attribute_in_use(node):
        return f"uses {attribute}"
    if op in _REDUCTIONS and _has_computed_axes(node):
        return "has axes that are not constant"
    if op == "Pad" and input_at(node, 3) is not None:
        return "uses axes"
    if op.startswith("Scatter") and node.attributes.get_string("reduction") in ("max", "min"):
        return "reduces by max or min"
    if op == "Split" and "num_outputs" in node.attributes and _split_size(node) is None:
        return "splits a dynamic axis into parts that may be uneven"
    return None


def _has_computed_axes(reduction: ir.Node) -> bool:
    axes = input_at(reduction, 1)
    return axes is not None and constant_array(axes) is None


def _split_size(node: ir.Node) -> int | None:
    """Return the size of the axis that a Split cuts, if it is static."""
    data = node.inputs[0]
    if data is None or data.shape is None:
        return None
    size = data.shape[node.attributes.get_int("axis", 0)]
    return size if isinstance(size, int) else None
