"""Cleans a fresh trace with passes that cannot change its results, and gives it lasting names."""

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
    _drop_unused_inputs(model)
    _name_by_module(model)
    # Stack traces would put this machine's paths into the file.
    common.ClearMetadataAndDocStringPass()(model)
    for value in all_values(model):
        value.metadata_props.clear()
    common.NameFixPass()(model)


def _drop_unused_inputs(model: ir.Model) -> None:
    for value in [value for value in model.graph.inputs if not value.uses()]:
        _log.warning("The model ignores its argument '%s', so the graph has no such input.", value.name)
        model.graph.inputs.remove(value)


def _name_by_module(model: ir.Model) -> None:
    """`encoder.layer.0.output.dense/MatMul` can be matched by a glob, and outlives torch's numbering."""
    counts: Counter[str] = Counter()
    for node in model.graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = scopes[-2].removeprefix("model").removeprefix(".") if len(scopes) > 1 else ""
        stem = f"{module}/{node.op_type}" if module else node.op_type
        node.name = f"{stem}_{counts[stem]}" if counts[stem] else stem
        counts[stem] += 1
        for index, value in enumerate(node.outputs):
            if value.name and value not in model.graph.outputs:
                value.name = f"{node.name}_output_{index}"
