import pytest

from modelgym_cli.graph.speed.alignment import align_widths
from modelgym_cli.graph.speed.context import PROTECTED
from tests.graph.speed.checks import after_pass, operators
from tests.support.graphs import normal, write


def layer(width):
    text = f"g (float[batch, 8] x) => (float[batch, {width}] y) {{ y = Gemm<transB = 1>(x, w, bias) }}"
    return write("m.onnx", text, w=normal(width, 8), bias=normal(width))


def test_an_odd_vocabulary_is_padded_and_the_padding_cut_off():
    context = after_pass(align_widths, layer(2051), {"x": normal(3, 8)})
    assert operators(context) == ["Gemm", "Slice"]
    assert context.dims(context.graph[0].inputs[1]) == (2112, 8)


@pytest.mark.parametrize("width", [2056, 1001], ids=["aligned", "narrow"])
def test_other_widths_are_left(width):
    assert operators(after_pass(align_widths, layer(width))) == ["Gemm"]


def test_a_protected_layer_is_declined():
    assert after_pass(align_widths, layer(2051), protected=["node_y"]).declined == {PROTECTED: 1}
