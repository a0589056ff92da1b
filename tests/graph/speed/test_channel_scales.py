import numpy as np
import pytest

from modelgym_cli.graph.analysis.folding import LEAVES_FP16_RANGE, SWAMPS_RESULT
from modelgym_cli.graph.speed.channel_scales import fold_channel_scales
from modelgym_cli.graph.speed.context import PROTECTED
from tests.graph.speed.checks import after_pass, operators, optimized
from tests.support.graphs import f32, normal, write

FEED = {"x": normal(2, 8, 8, 8)}


def scaled_conv(shape):
    text = """g (float[batch, 8, 8, 8] x) => (float[batch, 8, 8, 8] y) {
        c = Conv(x, kernel)
        scaled = Mul(gain, c)
        y = Add(scaled, shift)
    }"""
    return write("m.onnx", text, kernel=normal(8, 8, 1, 1), gain=normal(*shape), shift=normal(*shape, seed=1))


@pytest.mark.parametrize("shape", [(1, 8, 1, 1), (8, 1, 1)])
def test_a_frozen_batch_normalization_is_folded(shape):
    result = optimized(scaled_conv(shape), FEED)
    assert result.applied == {"channel-scales": 2}
    assert result.operators == {"Conv": 1}


def test_a_scale_along_the_width_is_not_folded():
    result = optimized(scaled_conv((8,)), FEED)
    assert result.applied == {}
    assert result.declined == {}


def test_folding_stops_at_a_protected_node():
    context = after_pass(fold_channel_scales, scaled_conv((8, 1, 1)), FEED, protected=["node_y"])
    assert operators(context) == ["Conv", "Add"]
    assert context.declined == {PROTECTED: 1}


def test_fp16_weights_are_declined():
    text = """g (float16[batch, 8, 8, 8] x) => (float16[batch, 8, 8, 8] y) {
        c = Conv(x, kernel)
        y = Mul(gain, c)
    }"""
    write("m.onnx", text, kernel=np.ones((8, 8, 1, 1), np.float16), gain=np.ones((8, 1, 1), np.float16))
    assert after_pass(fold_channel_scales, "m.onnx").declined == {"the convolution's weights are not fp32": 1}


@pytest.mark.parametrize(
    ("step", "numbers", "reason"),
    [
        ("Mul", [1e-6] * 8, LEAVES_FP16_RANGE),
        ("Mul", [1e-6, 1] * 4, LEAVES_FP16_RANGE),
        ("Mul", [6e4] + [1] * 7, LEAVES_FP16_RANGE),
        ("Add", [1e5] * 8, LEAVES_FP16_RANGE),
        ("Add", [1e3] * 8, SWAMPS_RESULT),
        ("Mul", [1e-9] + [1] * 7, None),
    ],
)
def test_numbers_that_16_bits_would_lose_are_declined(step, numbers, reason):
    text = f"g (float[batch, 8, 8, 8] x) => (float[batch, 8, 8, 8] y) {{ c = Conv(x, kernel) y = {step}(c, numbers) }}"
    write("m.onnx", text, kernel=normal(8, 8, 1, 1), numbers=f32(numbers).reshape(8, 1, 1))
    assert after_pass(fold_channel_scales, "m.onnx").declined == ({reason: 1} if reason else {})
