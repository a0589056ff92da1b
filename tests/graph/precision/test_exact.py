"""Which nodes keep their exact type. `test_drawn_graphs.py` checks the results that they give."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.support.graphs import f32, i64, kept, normal, rewritten, write
from tests.support.precision import table

CONSTANTS = {
    "w": normal(32, 32, scale=0.2),
    "uneven": normal(32, 32) * f32([[1e-9]] + [[1]] * 31),
    "kernel": normal(32, 32, 1),
    "rows": normal(50, 32),
    "statistics": 2000 + normal(50, 1),
    "bias": normal(32, scale=0.1),
    "gain": 1 + normal(32, scale=0.1),
    "far": 1000 + normal(32),
    "grid": f32(np.arange(4 * 32).reshape(4, 32) % 5),
    "strides": f32(np.arange(32 * 32).reshape(32, 32) % 7),
    "zero": f32(0),
    "half": f32(0.5),
    "large": f32(640),
    "two": i64([2]),
    "steps": i64(2),
}
INPUTS = "float[4, 32] x, float[4, 32] extra, int64[4] ids, int64[4, 32] counts, int64[4, 32] mask, bool flag"
BRANCHES = """If(flag) <
    then_branch = yes () => (float[4, 32] a) {{ a = {0} }}, else_branch = no () => (float[4, 32] b) {{ b = {0} }}>"""
ATTEND = "t = Transpose(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, k)"

# Each graph, and the nodes of it that stay in fp32. `h` is a weight layer's result.
EXACT = {
    "standardizing": ("d = Sub(x, far) n = Div(d, gain) y = MatMul(n, w)", "d n"),
    "no layer": ("t = Transpose(extra) p = MatMul(x, t) y = Tanh(p)", "t p y"),
    "standardizing after a Concat": (
        "c = Concat<axis = 0>(h, extra) d = Sub(c, far) y = MatMul(d, w)",
        "c d",
    ),
    "statistics from a table": ("m = Gather(statistics, ids) d = Sub(x, m) y = MatMul(d, w)", "m d"),
    "preprocessing in a subgraph": (
        f"n = {BRANCHES.format('Sub(x, far)')} d = Mul(n, gain) y = MatMul(d, w)",
        "n a b d",
    ),
    "a count": ("c = Cast<to = 1>(counts) m = Mul(h, c) n = Mul(m, half) y = MatMul(n, w)", "c m n"),
    "counts into a layer": ("c = Cast<to = 1>(counts) y = MatMul(c, w)", "c y"),
    "counts into a convolution": (
        "c = Cast<to = 1>(counts) u = Unsqueeze(c, two) y = Conv(u, kernel)",
        "c u y",
    ),
    "a mean folded into the bias": ("g = Gemm(extra, w, far) t = Tanh(g) y = MatMul(t, w)", "g t"),
    "a mean folded into an Add": ("m = MatMul(extra, w) a = Add(far, m) t = Tanh(a) y = MatMul(t, w)", "m a t"),
    "a timestamp's deviation folded into the weights": ("y = MatMul(extra, uneven)", "y"),
    "an input as a divisor": ("y = Div(h, extra)", "y"),
    "a threshold": ("s = Sigmoid(h) y = Greater(s, half)", "s y"),
    "a threshold between layers": (
        "s = Sigmoid(h) g = Less(half, s) c = Cast<to = 1>(g) y = MatMul(c, w)",
        "s g c",
    ),
    "a threshold after a subgraph": (f"s = {BRANCHES.format('Sigmoid(h)')} y = Greater(s, half)", "a b s y"),
    "a gate": ("s = Sigmoid(h) g = Greater(s, half) a = Where(g, h, zero) y = MatMul(a, w)", "s g"),
    "a fraction": ("m = Mul(h, large) f = Floor(m) d = Sub(m, f) y = MatMul(d, w)", "m f"),
    "preprocessing in a loop": (
        """y = Loop(steps, flag, h) <body = step (int64 i, bool go, float[4, 32] state) => (bool on, float[4, 32] n) {
            on = Identity(go) a = Sub(x, far) b = Div(a, gain) n = MatMul(b, w) }>""",
        "y a b",
    ),
    "scores": ("s = Softmax(h) best, y = TopK(s, two)", "s best"),
    "a flat index": ("f = MatMul(x, strides) y = Cast<to = 7>(f)", "f y"),
    "angles from a MatMul": ("s = Sin(h) y = MatMul(s, w)", "h s"),
    "a large offset": ("m = MatMul(h, w) o = Add(far, m) y = Softmax(o)", "o y"),
    "a large bias": ("y = Gemm(h, w, far)", "y"),
    "boxes": ("s = Sigmoid(h) c = Add(s, grid) p = Mul(c, large) y = Concat<axis = 0>(p, h)", "s c p y"),
}
FAST = {
    "a stem": ("t = Transpose(x) y = MatMul(w, t)", ""),
    "embeddings": ("e = Gather(rows, ids) s = Add(e, e) n = LayerNormalization(s, gain) y = MatMul(n, w)", ""),
    "attention on inputs": (f"q = Mul(x, half) k = Identity(extra) {ATTEND}", ""),
    "a cache": (f"q = Identity(h) k = Concat<axis = 0>(extra, h) {ATTEND}", ""),
    "a rotary table": (f"q = Mul(h, extra) k = Identity(h) {ATTEND}", ""),
    "a leaky ReLU": ("g = Greater(h, zero) l = Mul(h, half) a = Where(g, h, l) y = MatMul(a, w)", ""),
    "a snake": ("m = Mul(h, gain) s = Sin(m) a = Add(h, s) y = MatMul(a, w)", ""),
    "a plain bias": ("y = Add(h, bias)", ""),
    "a final LayerNorm": ("o = Add(h, grid) y = LayerNormalization(o, gain, bias)", ""),
    "the largest logit": ("t = Transpose(h) y = ArgMax(t)", ""),
    "masked features": ("m = Cast<to = 1>(mask) y = Mul(h, m)", "m"),
    "a residual stream from an input": ("r = Add(x, h) f = MatMul(r, w) r2 = Add(r, f) y = MatMul(r2, w)", "r"),
    "a residual stream to a threshold": (
        "f = MatMul(h, w) r = Add(h, f) f2 = MatMul(r, w) r2 = Add(r, f2) y = Greater(r2, half)",
        "r2 y",
    ),
}


def graph_with(body):
    path = write("m.onnx", f"g ({INPUTS}) => (y) {{ h = MatMul(x, w) {body} }}", **CONSTANTS)
    model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(path)))
    for node in model.graph.all_nodes():
        node.name = node.outputs[0].name
    # A loop's result has no shape to infer.
    model.graph.outputs[0].shape = model.graph.outputs[0].shape or ir.Shape([4, 32])
    ir.save(model, path)
    return path


@pytest.mark.parametrize("name", [*EXACT, *FAST])
def test_the_nodes_that_stay_in_fp32(name):
    body, expected = (EXACT | FAST)[name]
    _, report = rewritten(graph_with(body), optimize=False)
    assert set(kept(report)) == set(expected.split())


def test_an_int8_build_standardizes_in_fp32_and_quantizes_the_layer():
    _, report = rewritten(graph_with(EXACT["standardizing"][0]), "int8", calib_table=table(n=4))
    assert set(kept(report)) == {"d", "n"}
    assert report.quantization.quantized == 1
