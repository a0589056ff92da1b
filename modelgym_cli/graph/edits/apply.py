"""Makes all of a user's edits to a model, in order."""

import json
from dataclasses import replace

import onnx_ir as ir

from modelgym_cli.errors import InputError, choices_hint
from modelgym_cli.formats.export_metadata import METADATA_KEY, ExportMetadata
from modelgym_cli.graph.edits.cutting import cut
from modelgym_cli.graph.edits.freezing import freeze
from modelgym_cli.graph.edits.reach import drop_unused_inputs
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.settings.edits import ModelEdits
from modelgym_cli.tensors.frozen import RemovedInputs, frozen_value
from modelgym_cli.tensors.signature import Signature


def apply_edits(model: ir.Model, signature: Signature, edits: ModelEdits) -> RemovedInputs:
    """Freeze and then cut the model, in place, so that a cut can lie in a branch that freezing has taken."""
    inputs = {spec.name: spec for spec in signature.inputs}
    for name in edits.freeze:
        if name not in inputs:
            hint = choices_hint(name, inputs, "Inputs")
            raise InputError(f"Cannot freeze '{name}': the model has no such input.", hint)
    values = {name: frozen_value(text, inputs[name]) for name, text in edits.freeze.items()}
    normalize(model)
    if values:
        freeze(model, values)
        normalize(model)
    if edits.cut_at:
        cut(model, edits.cut_at)
        _forget_task(model)
    drop_unused_inputs(model.graph)
    left = {value.name for value in model.graph.inputs}
    if not left:
        raise InputError(
            f"With {' '.join(edits.to_flags())}, the model's outputs depend on no input.",
            "Freeze fewer inputs, or cut later.",
        )
    removed = tuple(spec for spec in signature.inputs if spec.name not in left)
    return RemovedInputs(specs=removed, among=signature.inputs, frozen=values)


def _forget_task(model: ir.Model) -> None:
    """Keep the new outputs from being read as the answers to the task that the whole model was exported for."""
    if recorded := ExportMetadata.from_properties(model.metadata_props):
        model.metadata_props[METADATA_KEY] = json.dumps(replace(recorded, task=None).to_json())
