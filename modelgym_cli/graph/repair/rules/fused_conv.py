"""Splits ONNX Runtime's FusedConv into its steps.

before:  y = FusedConv<activation>(x, w, b, z)
after:   y = activation(Conv(x, w, b) + z)
"""

import onnx_ir as ir

from modelgym_cli.graph.editing import input_at
from modelgym_cli.graph.repair.activations import PARAMETERS, activate
from modelgym_cli.graph.repair.rule import Replacement, Rule, Writer


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    attributes = {name: each for name, each in node.attributes.items() if not name.startswith("activation")}
    result = writer.add("Conv", *node.inputs[:3], **attributes)
    if (residual := input_at(node, 3)) is not None:
        result = writer.add("Add", result, residual)
    activation = node.attributes.get_string("activation", "")
    numbers = node.attributes.get_floats("activation_params", ())
    return [activate(result, activation, dict(zip(PARAMETERS.get(activation, ()), numbers, strict=False)), writer)]


RULE = Rule(name="fused-conv", operators=frozenset({"com.microsoft::FusedConv"}), rewrite=_rewrite)
