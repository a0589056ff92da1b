import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import error_of, f32, i64, kept, normal, rewritten, run_rounded, write
from tests.support.precision import (
    naive_fp16,
)


def test_rms_norm_by_reciprocal_ends_at_its_multiplication(tmp_path):
    path = write(
        tmp_path / "m.onnx",
        """g (float[4, 64] x) => (float[4, 64] y) {
            h = MatMul(x, w)
            sq = Pow(h, two)
            var = ReduceMean<axes = [-1]>(sq)
            sd = Sqrt(var)
            inverse = Reciprocal(sd)
            n = Mul(h, inverse)
            scaled = Mul(n, gamma)
            y = MatMul(scaled, w)
        }""",
        two=f32(2),
        gamma=normal(64),
        w=normal(64, 64, scale=0.12),
    )
    error, report = error_of(path, {"x": normal(4, 64, scale=500)})
    assert error < 2e-3
    assert set(kept(report)) == {"node_sq", "node_var", "node_sd", "node_inverse", "node_n"}


def test_a_large_constant_that_is_no_mask_keeps_its_value(tmp_path):
    text = "g (float[4, 8] x) => (float[4, 8] y) { h = MatMul(x, w) big = Mul(h, c) y = MatMul(big, w) }"
    error, report = error_of(write(tmp_path / "m.onnx", text, c=f32(1e6), w=normal(8, 8)), {"x": normal(4, 8)})
    assert error < 1e-3
    assert "too large" in kept(report)["node_big"].reason


def test_a_tiny_epsilon_does_not_become_zero(tmp_path):
    text = """g (float[2, 4] x) => (float[2, 4] y) {
        h = MatMul(x, w) size = Abs(h) d = Add(size, eps) y = Div(h, d) }"""
    path = write(tmp_path / "m.onnx", text, eps=f32(1e-12), w=normal(4, 4))
    zeros = np.zeros((2, 4), np.float32)
    assert np.isnan(naive_fp16(path, x=zeros)).all()
    model, report = rewritten(path)
    assert "1e-12 is too small" in kept(report)["node_d"].reason
    np.testing.assert_array_equal(run_rounded(model, x=zeros)["y"], 0)


def test_data_finds_an_overflow_that_no_pattern_shows(tmp_path):
    path = graphs.encoder(tmp_path / "m.onnx", gains={0: 5e4})
    feed = {"input_ids": i64([range(16)]), "attention_mask": i64([[1] * 12 + [0] * 4])}
    error, _ = error_of(path, feed)
    assert np.isnan(error) or error >= 0.1
    error, report = error_of(path, feed, calib_data=[feed])
    assert error < 5e-3
    measured = {name for name, each in kept(report).items() if "measured" in each.reason}
    assert measured == {"node_up0", "node_act0"}
    # Its weights are as much smaller, which shows without data.
    assert "too small" in kept(report)["node_down0"].reason

    error, report = error_of(path, feed, "bf16_fp16", calib_data=[feed])
    assert error < 2e-2
    assert {kept(report)[name].type for name in [*measured, "node_down0"]} == {"bf16"}
    assert report.nodes["fp16"] > report.nodes["bf16"]


FACTORS = {"tiny": f32(1e-7), "huge": f32(1e7), "gains": f32([1e-7] * 8), "bias": normal(8, scale=1e-8)}
WEIGHTS = {"w": normal(8, 8), "small": normal(8, 8, scale=3e-8), "large": normal(8, 8, scale=1e4)}
SCALED_LAYERS = {
    "a tiny alpha": "y = Gemm<alpha = 1e-9>(x, w)",
    "a huge alpha": "y = Gemm<alpha = 1e6>(x, w)",
    "tiny weights": "h = MatMul(x, small) y = Relu(h)",
    "scaled down before and up after": "s = Div(x, huge) t = Mul(s, tiny) h = MatMul(t, large) y = Div(h, tiny)",
    "scaled up after a bias": "s = Div(x, huge) t = Div(s, huge) h = Gemm(t, w) b = Add(h, bias) y = Mul(huge, b)",
    "scaled down": "h = MatMul(x, large) y = Mul(h, gains)",
    "scaled down between layers": "h = Gemm(x, large) b = Add(bias, h) s = Div(b, huge) y = MatMul(s, w)",
}


@pytest.mark.parametrize("body", SCALED_LAYERS.values(), ids=SCALED_LAYERS)
def test_a_layer_whose_factors_show_its_result_to_be_out_of_range_stays_wider(tmp_path, body):
    path = write(tmp_path / "m.onnx", f"g (float[4, 8] x) => (float[4, 8] y) {{ {body} }}", **FACTORS, **WEIGHTS)
    error, _ = error_of(path, {"x": normal(4, 8, scale=10)})
    assert error < 2e-3


def test_a_tiny_layer_scale_leaves_its_layer_in_16_bits(tmp_path):
    text = """g (float[4, 8] x) => (float[4, 8] y) {
        h = MatMul(x, w) branch = MatMul(h, w) s = Mul(branch, gains) sum = Add(h, s) y = MatMul(sum, w) }"""
    _, report = rewritten(write(tmp_path / "m.onnx", text, **FACTORS, **WEIGHTS))
    assert not {"node_h", "node_branch", "node_y"} & set(kept(report))


@pytest.mark.parametrize("operator", ["Relu", "LeakyRelu", "Abs", "Neg"])
def test_tiny_values_are_not_rounded_between_two_nodes_in_fp32(operator):
    text = f"""g (float[4, 32] x) => (float[4, 32] y) {{
        h = MatMul(x, w) tiny = Div(h, k) passed = {operator}(tiny) usual = Mul(passed, k) y = MatMul(usual, w) }}"""
    path = write("m.onnx", text, w=normal(32, 32, scale=0.2), k=f32(3e7))
    assert error_of(path, {"x": normal(4, 32)})[0] < 1e-3
