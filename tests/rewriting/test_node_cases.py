"""ONNX's backend node tests, through each float route."""

from collections import Counter
from dataclasses import replace

import onnx
import pytest

from modelgym_cli import ToolError
from modelgym_cli.rewriting import pipeline
from tests.support.graphs import f32, normal, write
from tests.support.node_cases import Case, Outcome, between_layers, judge, node_cases


def sweep(cases, precision):
    """Insist that no case is wrong or a fault, and return the results."""
    results = {case.name: judge(case, precision) for case in cases}
    print(precision, dict(Counter(str(result.outcome) for result in results.values())))
    failures = [
        f"{name}: {result.outcome}: {result.detail}"
        for name, result in results.items()
        if result.outcome in (Outcome.WRONG, Outcome.FAULT)
    ]
    assert not failures, "\n".join(failures)
    return list(results.values())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_no_case_is_wrong(precision):
    results = sweep(node_cases(), precision)
    assert sum(result.outcome == Outcome.RIGHT for result in results) > 0.6 * len(results), "too few cases ran"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_no_case_is_wrong_between_weight_layers(precision):
    results = sweep(filter(None, map(between_layers, node_cases())), precision)
    assert sum(result.narrowed for result in results) > 0.5 * len(results), "too few cases were converted and run"


def layered(op, x, expected):
    model = onnx.load(write("m.onnx", f"g (float[{len(x)}] x) => (float[{len(x)}] y) {{ y = {op}(x) }}"))
    return between_layers(Case(name=op, model=model, feed={"x": x}, expected=[expected]))


def test_the_layers_get_the_operator_converted():
    x = normal(8)
    result = judge(layered("Abs", x, abs(x)), "fp16")
    assert (result.outcome, result.narrowed) == (Outcome.RIGHT, True)


def test_a_result_that_rounding_flips_is_told_from_a_wrong_one(monkeypatch):
    case = layered("Floor", f32([0.9999, 2.5]), f32([0, 2]))
    assert judge(case, "fp16").outcome == Outcome.RIGHT_FOR_ROUNDED_INPUTS
    assert judge(replace(case, expected=[f32([7, 7])]), "fp16").outcome == Outcome.NO_REFERENCE

    def round_up(model):
        next(node for node in model.graph if node.op_type == "Floor").op_type = "Ceil"

    monkeypatch.setattr(pipeline, "refuse_unsupported_tensors", round_up)
    assert judge(case, "fp16").outcome == Outcome.WRONG


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ToolError("It lacks that."), Outcome.REFUSED),
        (ToolError("It broke.", pipeline._MGYM_BUG_HINT), Outcome.FAULT),
        (KeyError("x"), Outcome.FAULT),
    ],
)
def test_a_refusal_is_told_from_a_fault(monkeypatch, error, outcome):
    def fail(model):
        raise error

    monkeypatch.setattr(pipeline, "refuse_unsupported_tensors", fail)
    assert judge(layered("Abs", f32([1]), f32([1])), "fp16").outcome == outcome
