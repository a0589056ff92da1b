import numpy as np
import onnx_ir as ir
import pytest

from modelgym_cli import InputError, TensorRTBuilder
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.graph.io.saving import save_model
from modelgym_cli.graph.precision.cast import apply_types
from modelgym_cli.graph.repair.normalize import normalize
from tests.support import graphs
from tests.support.graphs import error_of, f32, i64, kept, normal, rewritten, run_exact, run_rounded, write

FP16, FP32 = ir.DataType.FLOAT16, ir.DataType.FLOAT


def naive_fp16(path, **feed):
    """Every node in fp16: the result that each test's graph must be able to spoil."""
    model = load_model(path).model
    normalize(model)
    apply_types(model, dict.fromkeys(model.graph, FP16))
    with np.errstate(over="ignore"):
        return run_rounded(model, **feed)["y"]


def node(model, name):
    return next(each for each in model.graph.all_nodes() if each.name == name)


@pytest.mark.parametrize(("precision", "dtype", "limit"), [("fp16", FP16, 2e-3), ("bf16", ir.DataType.BFLOAT16, 2e-2)])
def test_converts_the_inside_and_keeps_the_interface(tmp_path, precision, dtype, limit):
    path = graphs.mlp(tmp_path / "m.onnx")
    model, report = rewritten(path, precision)
    assert [(v.name, v.dtype) for v in [*model.graph.inputs, *model.graph.outputs]] == [("x", FP32), ("logits", FP32)]
    assert {value.dtype for value in model.graph.initializers.values()} == {dtype}
    assert (report.effective, report.nodes, report.kept) == (precision, {precision: 4}, ())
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
    assert "overflow" in kept(report)["node_sq"].reason
    assert "node_y" not in kept(report)


def test_rms_norm_by_reciprocal_ends_at_its_product(tmp_path):
    path = write(
        tmp_path / "m.onnx",
        """g (float[4, 64] x) => (float[4, 64] y) {
            sq = Pow(x, two)
            var = ReduceMean<axes = [-1]>(sq)
            sd = Sqrt(var)
            inverse = Reciprocal(sd)
            n = Mul(x, inverse)
            y = Mul(n, gamma)
        }""",
        two=f32(2),
        gamma=normal(64),
    )
    error, report = error_of(path, {"x": normal(4, 64, scale=500)})
    assert error < 2e-3
    assert set(kept(report)) == {"node_sq", "node_var", "node_sd", "node_inverse", "node_n"}


MASKINGS = {
    "product": "k = Cast<to = 1>(mask) d = Sub(one, k) m = Mul(d, lowest) s = Add(scores, m)",
    "where": "k = Cast<to = 9>(mask) s = Where(k, scores, lowest)",
    "additive where": "k = Cast<to = 9>(mask) m = Where(k, zero, lowest) s = Add(scores, m)",
    "two masks": "k = Cast<to = 9>(mask) m = Where(k, zero, half) once = Add(scores, m) s = Add(once, m)",
}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("lowest", [np.finfo(np.float32).min, -65504, -1e9])
@pytest.mark.parametrize("masking", MASKINGS)
def test_masks_give_no_nan_even_on_a_fully_masked_row(tmp_path, masking, lowest, precision):
    path = write(
        tmp_path / "m.onnx",
        f"g (float[3, 8] scores, int64[3, 8] mask) => (float[3, 8] y) {{ {MASKINGS[masking]} y = Softmax(s) }}",
        one=f32(1),
        zero=f32(0),
        lowest=f32(lowest),
        half=f32(lowest / 2),
    )
    feed = {"scores": normal(3, 8) - 20, "mask": i64([[1] * 8, [1] * 3 + [0] * 5, [0] * 8])}
    # -65504 overflows only once a score is added to it.
    assert np.isnan(naive_fp16(path, **feed)).any() == ((masking, lowest) != ("where", -65504))
    model, report = rewritten(path, precision)
    assert "node_y" not in kept(report)
    result = run_rounded(model, **feed)["y"]
    np.testing.assert_allclose(result.sum(axis=1), 1, atol=1e-2)
    assert (result[1, 3:] == 0).all()
    np.testing.assert_allclose(result[:2], run_exact(path, **feed)["y"][:2], atol=3e-2)


def test_a_float_mask_input_is_softened_too(tmp_path):
    text = "g (float[2, 4] x, float[2, 4] attn_mask) => (float[2, 4] y) { s = Add(x, attn_mask) y = Softmax(s) }"
    model, _ = rewritten(write(tmp_path / "m.onnx", text))
    result = run_rounded(model, x=normal(2, 4), attn_mask=np.full((2, 4), np.finfo(np.float32).min))
    np.testing.assert_allclose(result["y"], 0.25, atol=1e-3)


def test_a_large_constant_that_is_no_mask_keeps_its_value(tmp_path):
    text = "g (float[4, 8] x) => (float[4, 8] y) { big = Mul(x, c) y = MatMul(big, w) }"
    error, report = error_of(write(tmp_path / "m.onnx", text, c=f32(1e6), w=normal(8, 8)), {"x": normal(4, 8)})
    assert error < 1e-6
    assert "too large" in kept(report)["node_big"].reason


def test_a_tiny_epsilon_does_not_become_zero(tmp_path):
    text = "g (float[2, 4] x) => (float[2, 4] y) { size = Abs(x) d = Add(size, eps) y = Div(x, d) }"
    path = write(tmp_path / "m.onnx", text, eps=f32(1e-12))
    zeros = np.zeros((2, 4), np.float32)
    assert np.isnan(naive_fp16(path, x=zeros)).all()
    model, report = rewritten(path)
    assert "1e-12 is too small" in kept(report)["node_d"].reason
    assert (run_rounded(model, x=zeros)["y"] == 0).all()


def test_positions_stay_exact(tmp_path):
    text = """g (float[1, 5000] x, int64[1, 5000] position) => (float[1, 5000] y) {
        p = Cast<to = 1>(position) angle = Mul(p, frequency) wave = Sin(angle) y = Mul(x, wave) }"""
    feed = {"x": normal(1, 5000), "position": i64([range(5000)])}
    assert error_of(write(tmp_path / "m.onnx", text, frequency=f32(0.9)), feed)[0] < 2e-3


def test_resize_scales_shared_with_a_product_stay_fp32(tmp_path):
    text = """g (float[1, 1, 4, 4] x) => (float[1, 1, 8, 8] y, float[1, 1, 4, 4] z) {
        y = Resize<mode = "nearest">(x, , scales) z = Mul(x, scales) }"""
    path = write(tmp_path / "m.onnx", text, scales=f32([1, 1, 2, 2]))
    model, _ = rewritten(path)
    assert [value and value.dtype for value in node(model, "node_y").inputs] == [FP16, None, FP32]
    assert node(model, "node_z").inputs[1].dtype == FP16
    assert TensorRTBuilder().build(path).manifest.precision.nodes == {"fp16": 2}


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


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_file_that_is_already_fp16_is_not_converted_again(tmp_path, precision):
    first, _ = rewritten(graphs.encoder(tmp_path / "m.onnx"))
    save_model(first, tmp_path / "half.onnx")
    second, report = rewritten(tmp_path / "half.onnx", precision, optimize=False)
    assert [each.op_type for each in second.graph] == [each.op_type for each in first.graph]
    assert report.effective == "fp16"
    assert "already has fp16" in report.notes[0]


def test_fp32_widens_an_fp16_file_and_none_does_not(tmp_path):
    text = "g (float16[2, 8] x) => (float16[2, 8] y) { y = MatMul(x, w) }"
    path = write(tmp_path / "m.onnx", text, w=normal(8, 8).astype(np.float16))
    model, report = rewritten(path, "fp32")
    assert report.nodes == {"fp32": 1}
    assert [(v.name, v.dtype) for v in [*model.graph.inputs, *model.graph.outputs]] == [("x", FP16), ("y", FP16)]
    assert rewritten(path, "none")[1].nodes == {"fp16": 1}


def test_data_finds_an_overflow_that_no_pattern_shows(tmp_path):
    path = graphs.encoder(tmp_path / "m.onnx", gains={0: 5e4})
    feed = {"input_ids": i64([range(16)]), "attention_mask": i64([[1] * 12 + [0] * 4])}
    assert not error_of(path, feed)[0] < 0.1
    error, report = error_of(path, feed, calib_data=[feed])
    assert error < 5e-3
    measured = {name for name, each in kept(report).items() if "measured" in each.reason}
    assert measured == {"node_up0", "node_act0", "node_down0"}

    error, report = error_of(path, feed, "bf16_fp16", calib_data=[feed])
    assert error < 2e-2
    assert {kept(report)[name].type for name in measured} == {"bf16"}
    assert report.nodes["fp16"] > report.nodes["bf16"]


def test_bf16_raises_the_opset_for_convolutions(tmp_path):
    error, report = error_of(graphs.convnet(tmp_path / "m.onnx"), {"image": normal(2, 3, 32, 32)}, "bf16")
    assert error < 2e-2
    assert set(report.nodes) == {"bf16"}


@pytest.mark.parametrize("before", ["Conv(x, w)", "Abs(x)"])
def test_batch_norm_with_a_variance_beyond_fp16(tmp_path, before):
    text = f"g (float[2, 2, 4, 4] x) => (float[2, 2, 4, 4] y) {{ c = {before} y = BatchNormalization(c, s, b, m, v) }}"
    weights = {"w": normal(2, 2, 1, 1), "s": f32([400, 0.01]), "b": f32([0, 1]), "m": f32([3, 0]), "v": f32([2e5, 0])}
    error, report = error_of(write(tmp_path / "m.onnx", text, **weights), {"x": normal(2, 2, 4, 4)})
    assert error < 2e-3
    assert set(report.nodes) == {"fp16"}


def test_keep_fp32_by_name_or_operator(tmp_path):
    path = graphs.mlp(tmp_path / "m.onnx")
    assert set(kept(rewritten(path, keep_fp32=["Relu", "node_h*"])[1])) == {"node_active", "node_h"}
    with pytest.raises(InputError, match=r"(?s)matches no node.*Did you mean 'Relu'"):
        rewritten(path, keep_fp32=["Rellu"])


def test_float64_is_narrowed_and_strings_are_named(tmp_path):
    path = write(tmp_path / "m.onnx", "g (double[2] x) => (double[2] y) { y = Mul(x, c) }", c=np.float64(2))
    manifest = TensorRTBuilder("fp32").build(path).manifest
    assert manifest.inputs[0].dtype == "float32"
    assert "float64" in manifest.precision.notes[0]
    with pytest.raises(InputError, match="'words' is of type string"):
        rewritten(write(tmp_path / "s.onnx", "g (string[2] words) => (string[2] y) { y = Identity(words) }"))


def test_opset_9_is_converted(tmp_path):
    text = "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { c = Clip<min = -1.0, max = 1.0>(x) y = Softmax<axis = 1>(c) }"
    assert error_of(write(tmp_path / "m.onnx", text, opset=9), {"x": normal(2, 3, 4)})[0] < 2e-3


def test_the_log_of_a_probability_stays_finite():
    text = "g (float[4, 8] x) => (float[4, 8] y) { h = MatMul(x, w) p = Softmax(h) y = Log(p) }"
    path, x = write("m.onnx", text, w=normal(8, 8, scale=3)), normal(4, 8)
    assert np.isinf(naive_fp16(path, x=x)).any()
    assert error_of(path, {"x": x})[0] < 2e-3


def test_bf16_builds_around_an_operator_that_the_sdk_lacks():
    text = "g (float[1, 4, 5, 5] x) => (float[1, 6, 6, 6] y) { up = ConvTranspose(x, w) y = Relu(up) }"
    assert TensorRTBuilder("bf16").build(write("m.onnx", text, w=normal(4, 6, 2, 2))).manifest.precision.nodes["bf16"]
