import pytest

from modelgym_cli.graph.analysis.folding import LEAVES_FP16_RANGE
from modelgym_cli.graph.speed.norm_biases import hide_qkv_biases
from tests.graph.speed.checks import after_pass, operators, optimized_transformer
from tests.support.graphs import normal, write

FEED = {"x": normal(3, 32)}


def merged_layer(first_node, bias_size=1):
    text = f"""g (float[batch, 32] x)
        => (float[batch, 4] q, float[batch, 4] k, float[batch, 4] v, float[batch, 32] h) {{
        h = {first_node}
        qkv = Gemm(h, w, bias)
        q, k, v = Split<axis = 1>(qkv)
    }}"""
    gain = 1 + normal(32, scale=0.1)
    bias = normal(12, scale=bias_size)
    return write("m.onnx", text, w=normal(32, 12), bias=bias, gain=gain, offset=normal(32, seed=1, scale=0.1))


def test_the_bias_is_hidden_and_the_rows_are_restored_for_an_output():
    context = after_pass(hide_qkv_biases, merged_layer("LayerNormalization(x, gain, offset)"), FEED)
    assert operators(context) == ["LayerNormalization", "Sub", "Gemm", "Split"]
    (gemm,) = context.nodes("Gemm")
    assert len(gemm.inputs) == 2


@pytest.mark.parametrize("first_node", ["Relu(x)", "LayerNormalization(x, gain)"])
def test_a_layer_without_a_layer_norm_before_it_is_declined(first_node):
    context = after_pass(hide_qkv_biases, merged_layer(first_node), FEED)
    assert context.applied == 0
    assert context.declined == {"the layer does not follow a LayerNormalization with an offset": 1}


def test_a_tiny_gain_is_declined():
    result = optimized_transformer(least_gain=1e-4)
    assert "qkv-bias" not in result.applied
    assert result.declined["qkv-bias"] == {"the normalization's gains are too small to carry a bias accurately": 2}


def test_a_bias_that_would_overflow_the_weights_is_declined():
    context = after_pass(hide_qkv_biases, merged_layer("LayerNormalization(x, gain, offset)", bias_size=1e6))
    assert context.declined == {LEAVES_FP16_RANGE: 1}
