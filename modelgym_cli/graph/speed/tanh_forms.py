"""Writes a 16-bit activation as one Tanh in fp32, which TensorRT computes cheaply inside the product before it.

Before:  y = Gelu(x)                                in 16 bits, as the operator or written out
After:   w = Cast<fp32>(x),  s = Min(w * w, 36),  h = w * 0.5
         y = Cast(h * Tanh(w * ((s * a + b) * s + c)) + h)

The polynomial is fitted to the erf GELU, so this is the one rewrite that changes the function. Tanh-GELU and QuickGELU
have such a form exactly. The same steps in 16 bits are slower than erf, so they are written after the conversion.
Activations are found before it, while their constants are still exact.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelgym_cli.formats.rewrite_report import SpeedRewrite
from modelgym_cli.graph.editing import HALF_TYPES, Editor, constant_scalar, inputs_of, op_of
from modelgym_cli.graph.speed.context import PROTECTED, change_operator
from modelgym_cli.graph.speed.gelu import find_gelus
from modelgym_cli.graph.speed.patterns import constant, match, op, tensor

_FP32 = ir.DataType.FLOAT


@dataclass(frozen=True, kw_only=True)
class TanhForm:
    """An activation as `x/2 * (1 + tanh(x * p(x * x)))`, where p is a polynomial."""

    name: str
    """What reports and docs/rewrites.md call it."""
    polynomial: tuple[float, ...]
    """The coefficients of p, from the highest power down."""
    largest_square: float | None = None
    """Where `x * x` is capped, for a p that would turn negative further out."""
    max_error: float | None = None
    """The largest absolute difference from the activation. None for an exact form."""


_TANH_GELU_SLOPE = math.sqrt(2 / math.pi)
_QUICK_GELU_GAIN = 1.702
FITTED_GELU = TanhForm(
    name="fitted-gelu", polynomial=(-3.51517731e-4, 3.70056522e-2, 0.797507875), largest_square=36, max_error=2.6e-5
)
TANH_GELU = TanhForm(name="tanh-gelu", polynomial=(0.044715 * _TANH_GELU_SLOPE, _TANH_GELU_SLOPE))
QUICK_GELU = TanhForm(name="quick-gelu", polynomial=(_QUICK_GELU_GAIN / 2,))
# SiLU has such a form too, but was measured to gain nothing from it.
_FORMS = (FITTED_GELU, TANH_GELU, QUICK_GELU)

# By the operator's `approximate` attribute.
_GELU_FORMS = {"none": FITTED_GELU, "tanh": TANH_GELU}
_X = tensor()
_GAIN = constant()
_SCALED = op("Mul", _X, _GAIN, commutes=True)
_GATE = op("Sigmoid", _SCALED)
_QUICK_GELU = op("Mul", _X, _GATE, commutes=True)


@dataclass(frozen=True, kw_only=True)
class Activation:
    """One activation in a graph."""

    form: TanhForm
    nodes: tuple[str, ...]
    """Its nodes in order, by name, since raising the opset makes every node anew."""


def may_have_gelu(model: ir.Model) -> bool:
    """Return whether a model, which need not be normalized, has a GELU of any kind, or the operators of one."""
    nodes = [node for body in (model.graph, *model.functions.values()) for node in body]
    return any(op_of(node) in ("Erf", "Gelu") for node in nodes) or any(_candidates(model.graph))


def find_activations(graph: ir.Graph) -> list[Activation]:
    """Return the activations of the main graph that have a tanh form."""
    return [Activation(form=form, nodes=tuple(node.name or "" for node in nodes)) for form, nodes in _candidates(graph)]


def _candidates(graph: ir.Graph) -> Iterator[tuple[TanhForm, Sequence[ir.Node]]]:
    for gelu in find_gelus(graph):
        yield _GELU_FORMS[gelu.approximation], gelu.nodes
    for node in graph:
        if op_of(node) == "Gelu":
            yield _GELU_FORMS[node.attributes.get_string("approximate", "none")], [node]
        elif op_of(node) == "Mul":
            found = match(_QUICK_GELU, node.outputs[0])
            if found and _is_quick_gelu_gain(found[_GAIN]):
                yield QUICK_GELU, [found.node(_SCALED), found.node(_GATE), node]


def _is_quick_gelu_gain(value: ir.Value) -> bool:
    gain = value.const_value
    assert gain is not None
    return len(gain.shape) == 0 and constant_scalar(value) == float(np.array(_QUICK_GELU_GAIN, gain.dtype.numpy()))


def write_tanh_forms(model: ir.Model, activations: Sequence[Activation]) -> tuple[SpeedRewrite, ...]:
    """Replace those of the activations that compute in 16 bits, and return a report on each form.

    The last node of each keeps its name and becomes the second Cast, which leaves the others unused.
    """
    editor = Editor(model)
    by_name = {node.name: node for node in model.graph}
    applied: Counter[TanhForm] = Counter()
    declined: defaultdict[TanhForm, Counter[str]] = defaultdict(Counter)
    for activation in activations:
        nodes = [by_name[name] for name in activation.nodes if name in by_name]
        if len(nodes) < len(activation.nodes):
            # The conversion found it to be part of a mask, and replaced it.
            continue
        if reason := _skip_reason(nodes):
            declined[activation.form][reason] += 1
            continue
        _write(editor, activation.form, _input_of(nodes), nodes[-1])
        applied[activation.form] += 1
    return tuple(
        SpeedRewrite(form.name, applied[form], dict(declined[form]), form.max_error)
        for form in _FORMS
        if applied[form] or declined[form]
    )


def _skip_reason(nodes: Sequence[ir.Node]) -> str | None:
    if any(node.outputs[0].dtype not in HALF_TYPES for node in nodes):
        return PROTECTED
    x = _input_of(nodes)
    if x.dtype != nodes[-1].outputs[0].dtype:
        return PROTECTED
    if op_of(x.producer()) == "DequantizeLinear":
        return "no Cast may follow the DequantizeLinear that it reads"
    return None


def _input_of(nodes: Sequence[ir.Node]) -> ir.Value:
    """Return the tensor that the activation is a function of."""
    # The first node has only that and numbers for inputs.
    return min(inputs_of(nodes[0]), key=lambda value: value.const_value is not None and value.const_value.size == 1)


def _write(editor: Editor, form: TanhForm, x: ir.Value, last: ir.Node) -> None:
    result = last.outputs[0]
    assert result.dtype is not None
    stem = f"{result.name}.{form.name}"

    def step(operator: str, *operands: ir.Value | float) -> ir.Value:
        inputs = [
            each if isinstance(each, ir.Value) else editor.constant(stem, np.array(each, np.float32))
            for each in operands
        ]
        return editor.before(last, operator, inputs, stem, _FP32)

    wide = editor.before(last, "Cast", [x], stem, _FP32, {"to": _FP32.value})
    slope: ir.Value | float = form.polynomial[0]
    if len(form.polynomial) > 1:
        square = step("Mul", wide, wide)
        if form.largest_square is not None:
            square = step("Min", square, form.largest_square)
        for coefficient in form.polynomial[1:]:
            slope = step("Add", step("Mul", square, slope), coefficient)
    tanh = step("Tanh", step("Mul", wide, slope))
    half = step("Mul", wide, 0.5)
    change_operator(last, "Cast", [step("Add", step("Mul", half, tanh), half)])
    last.attributes.clear()
    last.attributes["to"] = ir.AttrInt64("to", result.dtype.value)
