"""Copies a model's graph, and leaves its weights where they are."""

import copy

import onnx_ir as ir

from modelgym_cli.graph.editing import all_values


def clone_model(model: ir.Model) -> ir.Model:
    """Return a copy that any pass can change without changing `model`, whose nodes must be in order."""
    clone = model.clone()
    # onnx_ir's clones share their type objects, which setting a value's dtype changes in place.
    for value in all_values(clone):
        value.type = copy.copy(value.type)
    return clone
