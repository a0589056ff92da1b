"""Turns a written-out GELU into the operator, which TensorRT computes inside the product before it.

Exporters order its factors in many ways, so it is told by its curve and not by its nodes.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from modelgym_cli.graph.editing import constant_scalar, inputs_of, op_of, opset_of
from modelgym_cli.graph.speed.context import RewriteContext
from modelgym_cli.tensors.feeds import Array

GELU_OPSET = 20
_erf = np.vectorize(math.erf)
# All smooth, so a chain of them that follows the curve on these points follows it between them.
_STEPS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Div": np.divide,
    "Erf": _erf,
    "Mul": np.multiply,
    "Pow": np.power,
    "Tanh": np.tanh,
}
_X = np.array([*np.linspace(-6, 6, 97), -1e3, -30, 30, 1e3])
_CURVES = {
    "none": _X / 2 * (1 + _erf(_X / math.sqrt(2))),
    "tanh": _X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))),
}
_MOST_STEPS = 10


def find_gelus(graph: ir.Graph) -> Iterator[tuple[ir.Value, list[ir.Node], str]]:
    """Each one's input, its nodes with the last one last, and its approximation."""
    curves: dict[ir.Value, tuple[ir.Value, Array, list[ir.Node]]] = {}
    for node in list(graph):
        if op_of(node) not in _STEPS:
            continue
        inputs = inputs_of(node)
        tensors = [curves.get(value, (value, _X, [])) for value in inputs if _scalar(value) is None]
        nodes = list(dict.fromkeys([*(each for _, _, steps in tensors for each in steps), node]))
        if len({start for start, _, _ in tensors}) != 1 or len(nodes) > _MOST_STEPS:
            continue
        points = iter(values for _, values, _ in tensors)
        with np.errstate(all="ignore"):
            values = _STEPS[node.op_type](*(next(points) if (n := _scalar(v)) is None else n for v in inputs))
        curves[node.outputs[0]] = tensors[0][0], values, nodes
        form = "tanh" if any(each.op_type == "Tanh" for each in nodes) else "none"
        # A file in fp16 has rounded the constants.
        closeness = 1e-3 if node.outputs[0].dtype == ir.DataType.FLOAT16 else 1e-6
        if np.allclose(values, _CURVES[form], rtol=closeness, atol=closeness):
            del curves[node.outputs[0]]
            yield tensors[0][0], nodes, form


def _scalar(value: ir.Value) -> float | None:
    return constant_scalar(value) if value.const_value is not None and len(value.const_value.shape) < 2 else None


def fuse_gelus(context: RewriteContext) -> None:
    for start, nodes, form in find_gelus(context.graph):
        last = nodes[-1]
        if opset_of(context.model) < GELU_OPSET:
            context.declined[f"the graph cannot be raised to opset {GELU_OPSET}"] += 1
        elif context.may_change(*nodes) and context.dims(start) != ():
            last.op_type = "Gelu"
            last.resize_inputs(1)
            last.replace_input_with(0, start)
            last.attributes["approximate"] = ir.AttrString("approximate", form)
            context.applied += 1
