"""Works out on the CPU what TensorRT cannot, where it is the same in every run.

before:  filters = MelWeightMatrix(80, 400, 16000, 0, 8000)
after:   filters = a constant
"""

import onnx_ir as ir

from modelgym_cli.graph.repair.known import known_to
from modelgym_cli.graph.repair.rule import Declined, Replacement, Rule, Writer

_OPERATORS = frozenset(
    {"AffineGrid", "CumProd", "Det", "Expm1", "Log1p", "LogCumSumExp", "MelWeightMatrix", "Unique"}
    | {"BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"}
)


def _rewrite(node: ir.Node, writer: Writer) -> Replacement:
    known = known_to(writer)
    results: list[ir.Value | None] = []
    for output in node.outputs:
        if not output.uses() and not output.is_graph_output():
            results.append(None)
        elif (array := known.array(output)) is not None:
            results.append(writer.constant(array))
        else:
            raise Declined("its result depends on the data, or on a dynamic axis")
    return results


RULE = Rule(name="constant-folding", operators=_OPERATORS, rewrite=_rewrite, needs_shapes=True)
