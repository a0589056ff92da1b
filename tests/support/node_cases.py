"""Takes ONNX's backend node tests through a rewrite, and says how each came out."""

import functools
import warnings
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from modelgym_cli import MgymError, PrecisionSettings
from modelgym_cli.compat.python import StrEnum
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.cloning import clone_model
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.recipe import Recipe

# The largest error of any element, as a share of the largest expected value. A 16-bit type gets ten of its own steps.
TOLERANCES = {"fp32": 1e-4, "fp16": 10 * 2.0**-10, "bf16": 10 * 2.0**-7}
_TYPES = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_LAYER = "layer/"


class Outcome(StrEnum):
    RIGHT = "right"
    RIGHT_FOR_ROUNDED_INPUTS = "right for its rounded inputs"
    REFUSED = "refused"
    NO_REFERENCE = "ONNX Runtime fails it unconverted"
    WRONG = "silently wrong"
    FAULT = "a fault in mgym"


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict
    expected: list
    layered_inputs: tuple = ()


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    detail: str = ""
    narrowed: bool = False
    """Whether any of the case's own nodes was given 16 bits."""


@functools.cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [_as_case(each) for each in collect_testcases(None)]


def _as_case(test):
    inputs, outputs = ([_as_array(value) for value in values] for values in test.data_sets[0])
    feed = {value.name: array for value, array in zip(test.model.graph.input, inputs, strict=True)}
    return Case(name=test.name, model=test.model, feed=feed, expected=outputs)


def _as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def between_layers(case):
    """The case with an identity weight layer after each fp32 input and before each fp32 output, if it has any.

    mgym narrows only where that pays, so an operator on its own might never be converted.
    """
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    feed, before, after, layered = dict(case.feed), [], [], []
    for value in graph.input:
        if _is_fp32(value, feed[value.name]):
            inner, value.name = value.name, f"given_{len(layered)}"
            feed[value.name] = feed.pop(inner)
            layered.append(value.name)
            before += _identity_layer(model, value.name, inner, feed[value.name].shape)
    for index, (value, expected) in enumerate(zip(graph.output, case.expected, strict=True)):
        if _is_fp32(value, expected):
            inner, value.name = value.name, f"result_{index}"
            after += _identity_layer(model, inner, value.name, expected.shape)
    if not layered:
        return None
    nodes = [*before, *case.model.graph.node, *after]
    del graph.node[:]
    graph.node.extend(nodes)
    if all(each.domain for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 17))
    return replace(case, model=model, feed=feed, layered_inputs=tuple(layered))


def _is_fp32(value, array):
    return value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT and array.size > 0


def _identity_layer(model, source, target, shape):
    """Each value is paired with itself and averaged by a MatMul. An identity matrix would turn inf into NaN."""
    stem = f"{_LAYER}{target}/"
    constants = {
        "column": np.array([-1, 1], np.int64),
        "weight": np.full((2, 2), 0.5, np.float32),
        "first": np.array(0, np.int64),
        "shape": np.array(shape, np.int64),
    }
    model.ir_version = max(model.ir_version, 4)
    model.graph.initializer.extend(numpy_helper.from_array(array, stem + name) for name, array in constants.items())
    steps = [
        ("Reshape", [source, f"{stem}column"], f"{stem}rows", {}),
        ("Concat", [f"{stem}rows", f"{stem}rows"], f"{stem}pairs", {"axis": 1}),
        ("MatMul", [f"{stem}pairs", f"{stem}weight"], f"{stem}means", {}),
        ("Gather", [f"{stem}means", f"{stem}first"], f"{stem}flat", {"axis": 1}),
        ("Reshape", [f"{stem}flat", f"{stem}shape"], target, {}),
    ]
    return [
        helper.make_node(op, inputs, [output], name=f"{stem}{index}", **attributes)
        for index, (op, inputs, output, attributes) in enumerate(steps)
    ]


def judge(case, precision, path="case.onnx"):
    """Rewrite the case, run it with its rounding simulated, and compare. An unexpected exception is a fault."""
    onnx.save(case.model, path)
    try:
        source = Source.open(path)
        # Only samples can show mgym that the last identity layer is given more than the type holds.
        samples = [case.feed] if case.layered_inputs and _overflows(case.expected, precision) else None
        graph = Recipe(settings=PrecisionSettings(precision, calib_data=samples)).apply(source)
    except MgymError as error:
        return Result(Outcome.FAULT if "fault in mgym" in str(error) else Outcome.REFUSED, error.message)
    except Exception as error:
        return Result(Outcome.FAULT, repr(error))
    return judge_graph(case, source, graph.model, precision)


def judge_graph(case, source, model, precision, fallback=None):
    """Compare a rewritten graph with the case. `fallback(model, feed)` runs it if ONNX Runtime is no judge."""
    narrowed = precision != "fp32" and _has_narrow_node(model, _TYPES[precision])
    tolerance = max(TOLERANCES[each] for each in (precision, _precision_of_file(case)))
    try:
        actual = _run(CpuModel.rounded(clone_model(model)), case.feed)
        difference = _difference(actual, case.expected, tolerance)
    except MgymError as error:
        actual, difference = None, error.message
    if not difference:
        return Result(Outcome.RIGHT, narrowed=narrowed)
    result = _explain(case, source, precision, actual, tolerance) or Result(Outcome.WRONG, difference, narrowed)
    if fallback is None or (actual is not None and result.outcome != Outcome.NO_REFERENCE):
        return result
    try:
        actual = [np.asarray(each) for each in fallback(model, case.feed)]
    except Exception:
        return result
    difference = _difference(actual, case.expected, tolerance)
    return Result(Outcome.WRONG if difference else Outcome.RIGHT, difference or "", narrowed)


def _overflows(values, precision):
    arrays = [each for each in values if getattr(each, "dtype", None) == np.float32]
    return any((np.isfinite(array) & np.isinf(_rounded(array, precision))).any() for array in arrays)


def _explain(case, source, precision, actual, tolerance):
    """The outcome of a case that missed its expected outputs through no fault of the rewrite, or else None."""
    try:
        unconverted = CpuModel.exact(source.clone().model)
        if difference := _difference(_run(unconverted, case.feed), case.expected, tolerance):
            return Result(Outcome.NO_REFERENCE, difference)
    except MgymError as error:
        return Result(Outcome.NO_REFERENCE, error.message)
    if actual is None or not case.layered_inputs or _overflows(case.feed.values(), precision):
        return None
    rounded = {name: _rounded(case.feed[name], precision) for name in case.layered_inputs}
    if _difference(actual, _run(unconverted, case.feed | rounded), tolerance):
        return None
    return Result(Outcome.RIGHT_FOR_ROUNDED_INPUTS, narrowed=True)


def _rounded(array, precision):
    with np.errstate(over="ignore"):
        return array.astype(_TYPES[precision].numpy()).astype(np.float32)


def _has_narrow_node(model, dtype):
    own = [node for node in model.graph.all_nodes() if _LAYER not in node.name and node.op_type != "Cast"]
    return any(value is not None and value.dtype == dtype for node in own for value in [*node.inputs, *node.outputs])


def _precision_of_file(case):
    types = {getattr(array, "dtype", None) for array in [*case.feed.values(), *case.expected]}
    return next((name for name in ("bf16", "fp16") if _TYPES[name].numpy() in types), "fp32")


def _run(runner, feed):
    return list(runner.run(feed).values())


def _difference(actual, expected, tolerance):
    """How the first output that is not right differs, or None. Whole numbers, inf and NaN must match exactly."""
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != wanted.shape:
            return f"output {index} has shape {got.shape}, not {wanted.shape}"
        if wanted.dtype.kind in "biu":
            close = got == wanted
        else:
            exact = wanted.astype(np.float64)
            largest = np.abs(exact[np.isfinite(exact)]).max(initial=0)
            close = np.isclose(got.astype(np.float64), exact, rtol=0, atol=tolerance * largest, equal_nan=True)
        if not close.all():
            return f"output {index} has {got[~close][:3]}, not {wanted[~close][:3]}"
    return None
