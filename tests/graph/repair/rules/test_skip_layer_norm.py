import numpy as np
import pytest

from modelgym_cli.graph.editing import opset_of
from tests.support.foreign.fused import write_fused
from tests.support.graphs import normal, run_exact, run_rounded
from tests.support.repairs import assert_declined, assert_repaired, repaired

# They are small enough for epsilon to count.
FEED = {"x": normal(2, 3, 8, scale=0.003), "skip": normal(3, 8, seed=1, scale=0.003)}


def norm(line, outputs="", opset=11):
    text = f"g (float[n, 3, 8] x, float[3, 8] skip) => (float[n, 3, 8] y {outputs}) {{ {line} }}"
    weights = {"gain": normal(8, seed=2), "offset": normal(8, seed=3), "b": normal(8, seed=4, scale=0.003)}
    return write_fused("m.onnx", text, opset, plane=normal(3, 8, seed=5), **weights)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    "call",
    [
        "ms.SkipLayerNormalization(x, skip, gain)",
        "ms.SkipLayerNormalization<epsilon = 1e-5>(x, skip, gain, offset, b)",
        'ms.SkipLayerNormalization(x, skip, gain, "", b)',
        "ms.SkipSimplifiedLayerNormalization(x, skip, gain)",
        "ms.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(x, skip, gain, b)",
        "SimplifiedLayerNormalization(x, gain)",
        "SimplifiedLayerNormalization<axis = 1, epsilon = 1e-6>(x, plane)",
    ],
)
def test_it_equals_the_source(call, opset):
    gone = call.split("(")[0].split("<")[0].replace("ms.", "com.microsoft::")
    assert_repaired(norm(f"y = {call}", opset=opset), "skip-layer-norm", gone, **FEED)


def test_the_sum_is_given_too():
    path = norm('y, "", "", total = ms.SkipLayerNormalization(x, skip, gain, offset, b)', ", float[n, 3, 8] total")
    assert_repaired(path, "skip-layer-norm", "com.microsoft::SkipLayerNormalization", **FEED)


def test_a_layer_normalization_from_before_opset_17_becomes_the_standard_one():
    path = norm("p = Softmax<axis = 1>(x) y = LayerNormalization<axis = 1>(p, plane, plane)")
    model = repaired(path)[0]
    assert opset_of(model) == 17
    np.testing.assert_allclose(run_rounded(model, **FEED)["y"], run_exact(path, **FEED)["y"], atol=1e-5)


def test_squares_that_do_not_fit_fp16_are_taken_in_fp32():
    text = "g (float16[n, 8] x) => (float16[n, 8] y) { y = SimplifiedLayerNormalization(x, gain) }"
    path = write_fused("m.onnx", text, gain=np.ones(8, np.float16))
    x = normal(2, 8, scale=1000).astype(np.float16)
    np.testing.assert_allclose(run_rounded(repaired(path)[0], x=x)["y"], run_exact(path, x=x)["y"], atol=2e-3)


def test_it_declines_when_the_mean_is_read():
    path = norm("y, mean = ms.SkipLayerNormalization(x, skip, gain)", ", float[n, 3, 1] mean")
    assert_declined(path, "skip-layer-norm", "its mean")
