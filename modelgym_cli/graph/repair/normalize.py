"""Brings a file from anywhere into the one form that the other passes expect."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from modelgym_cli.errors import InputError, first_line
from modelgym_cli.graph.checking import checker_error, infer_shapes
from modelgym_cli.graph.editing import Editor, op_of, opset_of
from modelgym_cli.graph.repair.opset import convert_opset

# From here on Softmax, Squeeze and Clip have today's meaning, and Q/DQ can be per channel.
_OLDEST_OPSET = 13


def normalize(model: ir.Model) -> None:
    """No functions, constants as initializers, every node named, every type inferred.

    Tensors keep their names, since calibration tables refer to them.
    """
    newest = onnx.defs.onnx_opset_version()
    if opset_of(model) > newest or model.ir_version > onnx.IR_VERSION:
        raise InputError(
            f"The model has opset {opset_of(model)} and IR version {model.ir_version}; "
            f"onnx {onnx.__version__} knows opset {newest} and IR version {onnx.IR_VERSION}.",
            "Export it at an older opset, or upgrade: pip install -U onnx onnxruntime",
        )
    # Before version 4, every initializer had to be an input too.
    model.ir_version = max(model.ir_version, 4)
    model.graph.name = model.graph.name or "main"
    try:
        common.RemoveInitializersFromInputsPass()(model)
        common.InlinePass()(model)
        common.TopologicalSortPass()(model)
    except (ValueError, ir.passes.PassError) as error:
        raise _invalid(first_line(error)) from error
    if 0 < opset_of(model) < _OLDEST_OPSET:
        convert_opset(model, _OLDEST_OPSET)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _share_constants(model)
    remove_unused(model)
    _name_nodes(model)
    infer_shapes(model)
    # TensorRT plugins are often written in the standard domain, where the checker refuses them.
    if not has_unknown_operators(model) and (fault := checker_error(model)):
        raise _invalid(fault)


def remove_unused(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)


def has_unknown_operators(model: ir.Model) -> bool:
    return any(not node.domain and not onnx.defs.has(node.op_type) for node in model.graph.all_nodes())


def _invalid(reason: str) -> InputError:
    return InputError(f"The ONNX model is not valid: {reason}", "Export it again from its source.")


def _share_constants(model: ir.Model) -> None:
    """PyTorch's older exporter reaches equal weights through Identity nodes, which hide them from passes."""
    for node in list(model.graph.all_nodes()):
        source = node.inputs[0] if op_of(node) == "Identity" else None
        if source is not None and source.const_value is not None and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(source)


def _name_nodes(model: ir.Model) -> None:
    editor = Editor(model)
    seen = set()
    for node in model.graph.all_nodes():
        if not node.name or node.name in seen:
            node.name = editor.fresh(node.name or node.op_type)
        seen.add(node.name)
