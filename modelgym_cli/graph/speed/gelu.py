"""Turns a written-out GELU into the operator, which TensorRT computes inside the MatMul before it.

Before:  y = x * 0.5 * (1 + Erf(x / sqrt(2)))      or the tanh approximation
After:   y = Gelu(x)                               with the same approximation

Exporters order its factors in many ways, so it is recognized by its curve and not by its nodes: every
chain of arithmetic on one tensor is evaluated on sample points, and compared with GELU.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import constant_scalar, inputs_of, op_of, opset_of
from modelgym_cli.graph.speed.context import PROTECTED, RewriteContext, change_operator
from modelgym_cli.tensors.feeds import Array

GELU_OPSET = 20
_MAX_NODES = 10

_erf = np.vectorize(math.erf)
# All are smooth, so a chain of them that follows the curve on the sample points follows it between them.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": _erf,
    "Mul": np.multiply,
    "Pow": np.power,
    "Tanh": np.tanh,
}
_X = np.array([*np.linspace(-6, 6, 97), -1e3, -30, 30, 1e3])
# By the operator's `approximate` attribute.
_GELU_OF_X = {
    "none": _X / 2 * (1 + _erf(_X / math.sqrt(2))),
    "tanh": _X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))),
}


@dataclass(frozen=True, kw_only=True)
class Curve:
    """An elementwise function of one tensor."""

    x: ir.Value
    nodes: tuple[ir.Node, ...]
    """The nodes that compute it. The last one gives the result."""
    samples: Array
    """Its values at the sample points."""

    @property
    def approximation(self) -> str:
        """Which form of GELU it would be."""
        return "tanh" if any(node.op_type == "Tanh" for node in self.nodes) else "none"


def fuse_gelus(context: RewriteContext) -> None:
    """Turn the last node of each GELU into the operator, which leaves the others unused."""
    for gelu in find_gelus(context.graph):
        if reason := _skip_reason(context, gelu):
            context.decline(reason)
            continue
        last = gelu.nodes[-1]
        change_operator(last, "Gelu", [gelu.x])
        last.attributes["approximate"] = ir.AttrString("approximate", gelu.approximation)
        context.applied += 1


def _skip_reason(context: RewriteContext, gelu: Curve) -> str | None:
    if opset_of(context.model) < GELU_OPSET:
        return f"the graph cannot be raised to opset {GELU_OPSET}"
    if not context.may_change(*gelu.nodes):
        return PROTECTED
    if context.dims(gelu.x) == ():
        return "its input is a scalar"
    return None


def find_gelus(graph: ir.Graph) -> Iterator[Curve]:
    """Yield each written-out GELU, in order."""
    curves: dict[ir.Value, Curve] = {}
    for node in list(graph):
        curve = _curve_of(node, curves)
        if curve is None:
            continue
        if _is_gelu(curve):
            yield curve
        else:
            curves[node.outputs[0]] = curve


def _curve_of(node: ir.Node, curves: Mapping[ir.Value, Curve]) -> Curve | None:
    """Evaluate a node whose inputs are numbers, and functions of one and the same tensor."""
    if op_of(node) not in _FUNCTIONS:
        return None
    arguments: list[Array | float] = []
    sources: set[ir.Value] = set()
    earlier: list[ir.Node] = []
    for value in inputs_of(node):
        if (number := _number(value)) is not None:
            arguments.append(number)
            continue
        curve = curves.get(value) or Curve(x=value, nodes=(), samples=_X)
        arguments.append(curve.samples)
        sources.add(curve.x)
        earlier += curve.nodes
    nodes = (*dict.fromkeys(earlier), node)
    if len(sources) != 1 or len(nodes) > _MAX_NODES:
        return None
    with np.errstate(all="ignore"):
        return Curve(x=sources.pop(), nodes=nodes, samples=_FUNCTIONS[node.op_type](*arguments))


def _number(value: ir.Value) -> float | None:
    if value.const_value is None or len(value.const_value.shape) > 1:
        return None
    return constant_scalar(value)


def _is_gelu(curve: Curve) -> bool:
    # A file in fp16 has rounded the constants.
    tolerance = 1e-3 if curve.nodes[-1].outputs[0].dtype == ir.DataType.FLOAT16 else 1e-6
    return bool(np.allclose(curve.samples, _GELU_OF_X[curve.approximation], rtol=tolerance, atol=tolerance))
