import numpy as np

from modelgym_cli import TensorRTBuilder
from tests.support.graphs import error_of, f32, i64, normal, rewritten, write
from tests.support.precision import (
    FP16,
    FP32,
    node,
)


def test_resize_scales_shared_with_a_mul_stay_fp32(tmp_path):
    text = """g (float[1, 1, 4, 4] x) => (float[1, 1, 8, 8] y, float[1, 1, 4, 4] z) {
        h = MatMul(x, w) y = Resize<mode = "nearest">(h, , scales) z = Mul(h, scales) }"""
    path = write(tmp_path / "m.onnx", text, scales=f32([1, 1, 2, 2]), w=normal(4, 4))
    model, _ = rewritten(path)
    assert [value and value.dtype for value in node(model, "node_y").inputs] == [FP16, None, FP32]
    assert node(model, "node_z").inputs[1].dtype == FP16
    assert TensorRTBuilder().build(path).manifest.precision.nodes == {"fp16": 3}


def test_subgraphs_that_use_outer_tensors(tmp_path):
    text = """g (float[4, 8] x, bool flag) => (float[4, 8] y, float[4, 8] z) {
        h = MatMul(x, w)
        y = If(flag) <
            then_branch = yes () => (float[4, 8] a) { a = MatMul(h, w) },
            else_branch = no () => (float[4, 8] b) { b = Relu(h) }>
        z = Loop(steps, start, h) <body = step (int64 i, bool go, float[4, 8] state) => (bool more, float[4, 8] next) {
            more = Identity(go)
            t = Tanh(h)
            next = Add(state, t)
        }>
    }"""
    path = write(tmp_path / "m.onnx", text, w=normal(8, 8), steps=i64(3), start=np.array(True))
    for flag in (True, False):
        error, report = error_of(path, {"x": normal(4, 8), "flag": np.array(flag)})
        assert 0 < error < 3e-3
    assert report.nodes["fp16"] == 4
    assert TensorRTBuilder().build(path).engine.exists()
