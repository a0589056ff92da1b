"""Brings a file from anywhere into the one form that the other passes expect."""

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from modelgym_cli.errors import InputError, first_line
from modelgym_cli.graph.checking import checker_error, infer_shapes
from modelgym_cli.graph.editing import Editor, op_of, opset_of
from modelgym_cli.graph.repair.opset import convert_opset
from modelgym_cli.graph.repair.sloppy import forget_empty_axis_names, write_validly

# From here on Softmax, Squeeze and Clip have today's meaning, and Q/DQ can be per channel.
_OLDEST_OPSET = 13
# ONNX Runtime had LayerNormalization before ONNX did, and the other two are repaired into it.
_LAYER_NORMS = {"LayerNormalization", "com.microsoft::EmbedLayerNormalization", "com.microsoft::SkipLayerNormalization"}
_LAYER_NORM_OPSET = 17


def normalize(model: ir.Model) -> None:
    """Bring the model into standard form, in place, and check that it is valid.

    before:  functions, Constant nodes, unsorted, unnamed or unused nodes, missing types, any opset
    after:   one sorted graph of uniquely named nodes, with initializers and inferred types, at opset 13 or later

    Tensors keep their names, since calibration tables refer to them.
    """
    _check_version(model)
    # Before version 4, every initializer had to be an input too.
    model.ir_version = max(model.ir_version, 4)
    model.graph.name = model.graph.name or "main"
    try:
        common.RemoveInitializersFromInputsPass()(model)
        common.InlinePass()(model)
        common.TopologicalSortPass()(model)
    except (ValueError, ir.passes.PassError) as error:
        raise _invalid(first_line(error)) from error
    forget_empty_axis_names(model)
    if 0 < opset_of(model) < (oldest := _oldest_opset(model)):
        convert_opset(model, oldest)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _bypass_constant_identities(model)
    remove_unused(model)
    _name_nodes(model)
    infer_shapes(model)
    if write_validly(model):
        remove_unused(model)
        infer_shapes(model)
    # TensorRT plugins are often written in the standard domain, where the checker refuses them.
    if not has_unknown_operators(model) and (fault := checker_error(model)):
        raise _invalid(fault)


def remove_unused(model: ir.Model) -> None:
    """Remove the nodes and initializers that no output depends on."""
    common.RemoveUnusedNodesPass()(model)


def has_unknown_operators(model: ir.Model) -> bool:
    """Return whether a node in the standard domain has an operator that ONNX does not define."""
    return any(not node.domain and not onnx.defs.has(node.op_type) for node in model.graph.all_nodes())


def _oldest_opset(model: ir.Model) -> int:
    has_layer_norm = any(op_of(node) in _LAYER_NORMS for node in model.graph.all_nodes())
    return _LAYER_NORM_OPSET if has_layer_norm else _OLDEST_OPSET


def _check_version(model: ir.Model) -> None:
    newest = onnx.defs.onnx_opset_version()
    if opset_of(model) > newest or model.ir_version > onnx.IR_VERSION:
        raise InputError(
            f"The model has opset {opset_of(model)} and IR version {model.ir_version}; "
            f"onnx {onnx.__version__} knows opset {newest} and IR version {onnx.IR_VERSION}.",
            "Export it at an older opset, or upgrade: pip install -U onnx onnxruntime",
        )


def _invalid(reason: str) -> InputError:
    return InputError(f"The ONNX model is not valid: {reason}", "Export it again from its source.")


def _bypass_constant_identities(model: ir.Model) -> None:
    """Make the readers of `Identity(constant)` read the constant.

    PyTorch's older exporter reaches equal weights through Identity nodes, which hide them from passes.
    """
    for node in list(model.graph.all_nodes()):
        if op_of(node) != "Identity" or node.outputs[0].is_graph_output():
            continue
        source = node.inputs[0]
        if source is not None and source.const_value is not None:
            node.outputs[0].replace_all_uses_with(source)


def _name_nodes(model: ir.Model) -> None:
    """Give a new name to each node that has none, or that repeats an earlier one."""
    editor = Editor(model)
    seen = set()
    for node in model.graph.all_nodes():
        if not node.name or node.name in seen:
            node.name = editor.fresh(node.name or node.op_type)
        seen.add(node.name)
