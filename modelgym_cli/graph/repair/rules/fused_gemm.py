"""Splits ONNX Runtime's FusedGemm into its steps.

before:  y = FusedGemm<activation>(a, b, c)
after:   y = activation(Gemm(a, b, c))
"""

import onnx_ir as ir

from modelgym_cli.graph.repair.activations import activate
from modelgym_cli.graph.repair.rule import Replacement, Rule, Writer

_PREFIX = "activation_"


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    given = node.attributes
    attributes = {name: each for name, each in given.items() if not name.startswith("activation")}
    parameters = {name.removeprefix(_PREFIX): each.value for name, each in given.items() if name.startswith(_PREFIX)}
    result = writer.add("Gemm", *node.inputs, **attributes)
    return [activate(result, given.get_string("activation", ""), parameters, writer)]


RULE = Rule(name="fused-gemm", operators=frozenset({"com.microsoft::FusedGemm"}), rewrite=_rewrite)
