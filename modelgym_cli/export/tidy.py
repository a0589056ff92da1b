"""Simplifies a fresh trace with passes that cannot change its results, and gives it stable names."""

import ast
import logging
from collections import Counter

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants

from modelgym_cli.graph.checking import infer_shapes
from modelgym_cli.graph.editing import all_values
from modelgym_cli.graph.precision.batchnorm import fold_batch_norms
from modelgym_cli.graph.repair.normalize import remove_unused

_log = logging.getLogger(__name__)


def tidy(model: ir.Model) -> None:
    """Simplify the graph in place, name its nodes after their modules, and remove torch's metadata."""
    _simplify(model)
    _drop_unused_inputs(model)
    _name_by_module(model)
    # Stack traces would put local paths into the file.
    common.ClearMetadataAndDocStringPass()(model)
    for value in all_values(model):
        value.metadata_props.clear()
    common.NameFixPass()(model)


def _simplify(model: ir.Model) -> None:
    common.InlinePass()(model)
    fold_constants(model, onnx_shape_inference=True)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    remove_unused(model)
    common.DeduplicateInitializersPass()(model)
    common.CommonSubexpressionEliminationPass()(model)
    common.NameFixPass()(model)
    infer_shapes(model)
    fold_batch_norms(model)
    remove_unused(model)
    common.RemoveUnusedOpsetsPass()(model)
    common.OutputFixPass()(model)


def _drop_unused_inputs(model: ir.Model) -> None:
    unused = [value for value in model.graph.inputs if not value.uses()]
    for value in unused:
        warn_of_unused_input(value.name or "")
        model.graph.inputs.remove(value)


def warn_of_unused_input(name: str) -> None:
    """Say why the graph lacks one of the example's tensors."""
    _log.warning("The model ignores its argument '%s', so the graph has no such input.", name)


def _name_by_module(model: ir.Model) -> None:
    """Name each node so that a glob can match it, and so that its name outlives torch's numbering.

    Before: node_MatMul_85, which gives val_92
    After:  encoder.layer.0.output.dense/MatMul, which gives encoder.layer.0.output.dense/MatMul_output_0
    """
    counts: Counter[str] = Counter()
    for node in model.graph.all_nodes():
        module = _module_path(node)
        stem = f"{module}/{node.op_type}" if module else node.op_type
        node.name = f"{stem}_{counts[stem]}" if counts[stem] else stem
        counts[stem] += 1
        for index, value in enumerate(node.outputs):
            if value.name and value not in model.graph.outputs:
                value.name = f"{node.name}_output_{index}"


def _module_path(node: ir.Node) -> str:
    """Return the path of the innermost module that made the node. It is empty for the model's own `forward`."""
    if "pkg.torch.onnx.name_scopes" not in node.metadata_props and (node.name or "").startswith("/model/"):
        # The TorchScript exporter writes the path into the name, as in `/model/head/head.0/Conv`.
        path: list[str] = []
        for scope in (node.name or "").split("/")[1:-1]:
            repeats_parent = bool(path) and scope.startswith(f"{path[-1]}.")
            path[len(path) - repeats_parent :] = [scope]
        return ".".join(path).removeprefix("model").removeprefix(".")
    # The scopes run from the outermost module inwards, and end with the operator.
    scopes: list[str] = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    if len(scopes) < 2:
        return ""
    # `model` is the attribute under which tracing wraps the user's module.
    return scopes[-2].removeprefix("model").removeprefix(".")
