import numpy as np
import onnx_ir as ir
import pytest

from modelgym_cli import InputError
from tests.support import graphs
from tests.support.graphs import error_of, f32, i64, kept, normal, rewritten, run_exact, write
from tests.support.precision import (
    FP16,
    FP32,
    naive_fp16,
)


@pytest.mark.parametrize(("precision", "dtype", "limit"), [("fp16", FP16, 2e-3), ("bf16", ir.DataType.BFLOAT16, 2e-2)])
def test_converts_the_inside_and_keeps_the_interface(tmp_path, precision, dtype, limit):
    path = graphs.mlp(tmp_path / "m.onnx")
    model, report = rewritten(path, precision)
    assert [(v.name, v.dtype) for v in [*model.graph.inputs, *model.graph.outputs]] == [("x", FP32), ("logits", FP32)]
    assert {value.dtype for value in model.graph.initializers.values()} == {dtype}
    assert report.effective == precision
    assert report.nodes == {precision: 4}
    assert report.kept == ()
    assert limit / 20 < error_of(path, {"x": normal(4, 64)}, precision)[0] < limit


@pytest.mark.parametrize("square", ["Pow(d, two)", "Mul(d, d)"])
def test_written_out_layer_norm_near_300(tmp_path, square):
    path = write(
        tmp_path / "m.onnx",
        f"""g (float[4, 64] x) => (float[4, 64] y) {{
            mean = ReduceMean<axes = [-1]>(x)
            d = Sub(x, mean)
            sq = {square}
            var = ReduceMean<axes = [-1]>(sq)
            padded = Add(var, eps)
            sd = Sqrt(padded)
            n = Div(d, sd)
            y = MatMul(n, w)
        }}""",
        two=f32(2),
        eps=f32(1e-12),
        w=normal(64, 64),
    )
    for x in (normal(4, 64, scale=300), 300 + normal(4, 64)):
        assert graphs.relative_l2(naive_fp16(path, x=x), run_exact(path, x=x)["y"]) > 0.03
        error, report = error_of(path, {"x": x})
        assert error < 2e-3
    assert "node_sq" in kept(report)
    assert "node_y" not in kept(report)


def test_a_written_out_layer_norm_between_layers_stays_in_fp32():
    text = """g (float[4, 64] x) => (float[4, 64] y) {
        h = MatMul(x, w) mean = ReduceMean<axes = [-1]>(h) d = Sub(h, mean) sq = Mul(d, d)
        var = ReduceMean<axes = [-1]>(sq) sd = Sqrt(var) n = Div(d, sd) y = MatMul(n, w) }"""
    error, report = error_of(write("m.onnx", text, w=normal(64, 64)), {"x": normal(4, 64, scale=100)})
    assert error < 2e-3
    assert set(kept(report)) == {"node_mean", "node_d", "node_sq", "node_var", "node_sd", "node_n"}
    assert "overflow" in kept(report)["node_sq"].reason


def test_positions_stay_exact(tmp_path):
    text = """g (float[1, 5000] x, int64[1, 5000] position) => (float[1, 5000] y) {
        p = Cast<to = 1>(position) angle = Mul(p, frequency) wave = Sin(angle) y = Mul(x, wave) }"""
    feed = {"x": normal(1, 5000), "position": i64([range(5000)])}
    assert error_of(write(tmp_path / "m.onnx", text, frequency=f32(0.9)), feed)[0] < 2e-3


def test_keep_fp32_by_name_or_operator(tmp_path):
    path = graphs.mlp(tmp_path / "m.onnx")
    assert set(kept(rewritten(path, keep_fp32=["Relu", "node_h*"])[1])) == {"node_active", "node_h"}
    with pytest.raises(InputError, match=r"(?s)matches no node.*Did you mean 'Relu'"):
        rewritten(path, keep_fp32=["Rellu"])


def test_the_log_of_a_probability_stays_finite():
    text = "g (float[4, 8] x) => (float[4, 8] y) { h = MatMul(x, w) p = Softmax(h) y = Log(p) }"
    path, x = write("m.onnx", text, w=normal(8, 8, scale=3)), normal(4, 8)
    assert np.isinf(naive_fp16(path, x=x)).any()
    assert error_of(path, {"x": x})[0] < 2e-3


def test_values_are_not_rounded_on_their_way_between_two_nodes_in_fp32():
    text = """g (float[4, 8] x) => (float[8, 8] y) {
        h = MatMul(x, w) up = MatMul(h, large) t = Transpose(up) r = Reshape(t, shape)
        down = MatMul(r, small) y = MatMul(down, w) }"""
    weights = {"w": normal(8, 8), "large": normal(8, 8, scale=3e4), "small": normal(4, 8, scale=1e-4)}
    path = write("m.onnx", text, shape=i64([8, 4]), **weights)
    error, report = error_of(path, {"x": normal(4, 8)}, keep_fp32=["node_up", "node_down"])
    assert error < 5e-3
    assert {"node_t", "node_r"} <= set(kept(report))
