import pytest

from modelgym_cli.graph.analysis.folding import LEAVES_FP16_RANGE, SWAMPS_RESULT
from modelgym_cli.graph.speed.biases import fold_biases
from modelgym_cli.graph.speed.context import PROTECTED
from tests.graph.speed.checks import after_pass, operators
from tests.support.graphs import normal, write


def biased(rows, bias_shape):
    text = f"""g (float[{rows}, 8] x) => (float[{rows}, 4] y) {{
        bare = MatMul(x, w)
        y = Add(bias, bare)
    }}"""
    return write("m.onnx", text, w=normal(8, 4), bias=normal(*bias_shape))


@pytest.mark.parametrize("bias_shape", [(4,), (1, 4)])
def test_a_bias_goes_into_a_gemm(bias_shape):
    assert operators(after_pass(fold_biases, biased("3", bias_shape), {"x": normal(3, 8)})) == ["Gemm"]


@pytest.mark.parametrize(("rows", "bias_shape"), [("2, 3", (4,)), ("3", (3, 4))], ids=["3-D input", "no bias"])
def test_what_gemm_cannot_do_is_left(rows, bias_shape):
    assert operators(after_pass(fold_biases, biased(rows, bias_shape))) == ["MatMul", "Add"]


def test_a_protected_add_is_declined():
    assert after_pass(fold_biases, biased("3", (4,)), protected=["node_y"]).declined == {PROTECTED: 1}


@pytest.mark.parametrize(("offset", "reason"), [(1e3, SWAMPS_RESULT), (1e5, LEAVES_FP16_RANGE)])
def test_a_last_offset_that_needs_fp32_stays_apart(offset, reason):
    text = "g (float[batch, 8] x) => (float[batch, 4] y) { h = MatMul(x, w) y = Add(h, bias) }"
    write("m.onnx", text, w=normal(8, 4), bias=offset + normal(4))
    assert after_pass(fold_biases, "m.onnx").declined == {reason: 1}
