"""Finds the masked sum of mean pooling, which can be taken on the packed rows with no gather of every token."""

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import inputs_of, op_of
from modelgym_cli.graph.packing.probing import Survey
from modelgym_cli.graph.packing.trunk import axes_worked_along

_KEEPS_THE_MASK = frozenset({"Cast", "Expand", "Identity", "Reshape", "Unsqueeze"})


def summed_tensor(node: ir.Node, survey: Survey) -> ir.Value | None:
    """Return `x` if the node is `ReduceSum(x * mask[..., None], axis=1)` of floats `[texts, tokens, width]`."""
    product = inputs_of(node)[0].producer()
    if op_of(node) != "ReduceSum" or product is None or op_of(product) != "Mul":
        return None
    if list(axes_worked_along(node, survey)) != [1]:
        return None
    first, second = inputs_of(product)
    for x, factor in ((first, second), (second, first)):
        is_hidden_states = survey.is_per_token(x) and len(survey.axes(x)) == 3
        if is_hidden_states and _is_mask_column(factor, survey) and survey.samples[x].dtype == np.float32:
            return x if survey.axes(x) == survey.axes(product.outputs[0]) else None
    return None


def _is_mask_column(value: ir.Value, survey: Survey) -> bool:
    """Return whether the tensor is the mask itself, with a last axis of any width."""
    if not survey.is_per_token(value) or len(survey.axes(value)) != 3:
        return False
    while (node := value.producer()) is not None and op_of(node) in _KEEPS_THE_MASK:
        value = inputs_of(node)[0]
    return value is survey.mask
