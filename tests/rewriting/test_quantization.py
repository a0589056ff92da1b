import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from onnxruntime import quantization

from modelgym_cli import InputError, TensorRTBuilder, calibrate, verify
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.formats.tables.table import Table
from modelgym_cli.graph.io.saving import save_model
from modelgym_cli.rewriting.calibration.histogram import Histogram
from tests.support import graphs
from tests.support.graphs import error_of, f32, i64, normal, rewritten, samples, write

RTX_1_6 = SdkCapabilities(int8_conv=False, fp8_conv=False, per_channel_matmul=False)


def table(**amax):
    Path("c.cache").write_bytes(Table("", {name: value / 127 for name, value in amax.items()}).to_cache())
    return "c.cache"


def nodes(model, op):
    return [node for node in model.graph if node.op_type == op]


def feeder(model, name, slot):
    return next(node for node in model.graph if node.name == name).inputs[slot].producer()


def assert_follows_nvidias_rules(model):
    """RTX builds forms that TensorRT 10 and 11 forbid, so a build proves nothing here."""
    assert model.opset_imports[""] >= 19
    for node in nodes(model, "DequantizeLinear"):
        stored, scale, zero = node.inputs
        values = scale.const_value.numpy()
        assert np.isfinite(values).all() and (values > 0).all() and not zero.const_value.numpy().astype(float).any()
        assert stored.dtype in (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
        for user in node.outputs[0].consumers():
            assert user.op_type in ("Add", "Conv", "ConvTranspose", "Gemm", "MatMul")
            assert scale.dtype == user.outputs[0].dtype
            if values.ndim:
                axes = {"Conv": 0, "ConvTranspose": 1, "MatMul": 1, "Gemm": 1 - user.attributes.get_int("transB", 0)}
                assert stored.const_value is not None and node.attributes["axis"].value == axes[user.op_type]
    for node in nodes(model, "QuantizeLinear"):
        assert [user.op_type for user in node.outputs[0].consumers()] == ["DequantizeLinear"]


@pytest.mark.parametrize("forms", [SdkCapabilities(), RTX_1_6])
@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.04), ("fp8", 0.09)])
@pytest.mark.parametrize("make", [graphs.mlp, graphs.convnet, graphs.encoder])
def test_placement_is_legal_and_accurate(make, precision, limit, forms):
    options = {"calib_data": [samples(make("m.onnx"), 128)], "forms": forms}
    assert_follows_nvidias_rules(rewritten("m.onnx", precision, **options)[0])
    error, report = error_of("m.onnx", samples("m.onnx", 8, seed=1), precision, **options)
    assert 1e-3 < error < limit
    assert report.effective == precision and set(report.nodes) >= {"fp16"}


@pytest.mark.parametrize(("precision", "largest"), [("int8", 127), ("fp8", 448)])
def test_the_tables_scales_are_used_as_they_are(precision, largest):
    model, report = rewritten(graphs.mlp("m.onnx"), precision, calib_table=table(x=4, active=2.5))
    scales = [node.inputs[1].const_value.numpy() for node in nodes(model, "QuantizeLinear")]
    assert scales == [np.float16(4 / largest), np.float16(2.5 / largest)]
    assert report.quantization.share == 1


def test_residual_adds_biases_and_scales_carried_through_reshapes():
    ranges = table(image=4, a=4, r1=4, pooled=2)
    model, report = rewritten(graphs.convnet("m.onnx"), "int8", calib_table=ranges)
    assert report.quantization.left == ()
    assert feeder(model, "node_joined", 0).op_type == "Conv"
    assert feeder(model, "node_joined", 1) is feeder(model, "node_c1", 0)
    assert feeder(model, "node_c1", 2) is None
    assert feeder(model, "node_logits", 0).inputs[1].const_value.numpy() == np.float16(2 / 127)


def test_conv_transpose_a_zero_channel_and_an_old_opset():
    w = normal(4, 6, 2, 2)
    w[:, 2] = 0
    write("m.onnx", "g (float[1, 4, 5, 5] x) => (float[1, 6, 6, 6] y) { y = ConvTranspose(x, w) }", opset=11, w=w)
    assert_follows_nvidias_rules(rewritten("m.onnx", "int8", calib_table=table(x=4))[0])
    assert error_of("m.onnx", {"x": normal(1, 4, 5, 5)}, "int8", calib_table="c.cache")[0] < 0.02


def test_forms_that_the_sdk_gets_wrong_are_not_emitted():
    ranges = table(image=4, a=4, r1=4, pooled=2)
    model, report = rewritten(graphs.convnet("m.onnx"), "int8", RTX_1_6, calib_table=ranges)
    assert len(nodes(model, "QuantizeLinear")) == 1
    assert feeder(model, "node_logits", 1).inputs[1].const_value.size == 1
    assert report.quantization.share < 0.001 and report.quantization.weights_only_share > 0.999
    assert "no working INT8 convolution" in report.notes[0]
    model, _ = rewritten("m.onnx", "fp8", RTX_1_6, calib_table=ranges)
    assert all(node.inputs[1].const_value is not None for node in nodes(model, "Conv"))


def test_scaling_the_result_keeps_per_channel_accuracy():
    w = normal(64, 8) * f32(10.0 ** -(np.arange(8) ** 0.5))
    write("m.onnx", "g (float[n, 64] x) => (float[n, 8] y) { y = Gemm(x, w, b) }", w=w, b=f32([1e-3] * 8))
    x = normal(64, 64)
    actual = graphs.run_rounded(rewritten("m.onnx", "int8", RTX_1_6, calib_table=table(x=4))[0], x=x)["y"]
    assert graphs.relative_l2(actual[:, 7], x @ w[:, 7] + 1e-3) < 0.02


def test_the_share_counts_arithmetic_and_thin_coverage_is_loud(mgym):
    outcome = mgym("build", graphs.mlp("m.onnx"), "--int8", "--calib-table", table(active=3), "--json")
    eight = outcome.json["precision_report"]["quantization"]
    assert eight["share"] == pytest.approx(1280 / (1280 + 8192))
    assert [(each["name"], "no entry" in each["reason"]) for each in eight["left"]] == [("node_h", True)]
    assert "THIN COVERAGE" in outcome.stderr
    assert json.loads(Path("m.engine.json").read_text())["precision"]["quantization"] == eight


@pytest.mark.parametrize("amax", [0, np.inf, np.finfo(np.float32).max])
def test_an_unusable_scale_leaves_its_tensor_in_float(amax):
    manifest = TensorRTBuilder("int8", calib_table=table(x=4, active=amax)).build(graphs.mlp("m.onnx")).manifest
    assert [(each.name, "scale of 0" in each.reason) for each in manifest.precision.quantization.left] == [
        ("node_logits", True)
    ]


def test_never_a_float_engine_labelled_int8(mgym):
    graphs.mlp("m.onnx")
    assert "--calib-table" in mgym("build", "m.onnx", "--int8", code=2).stderr
    assert "none of the 2 tensors" in mgym("build", "m.onnx", "--int8", "--calib-table", table(other=1), code=2).stderr
    assert "Nothing in" in mgym("build", "m.onnx", "--int8", "--calib-table", table(x=0), code=2).stderr
    assert "no use at fp16" in mgym("build", "m.onnx", "--calib-table", "c.cache", code=2).stderr
    assert not Path("m.engine").exists()


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("make", [graphs.convnet, graphs.encoder])
def test_calibrate_build_and_check_without_the_table(mgym, make, precision):
    graphs.write_samples("d.npz", make("m.onnx"), count=8)
    assert (
        mgym("calibrate", "m.onnx", "--data", "d.npz", "-o", "c.cache", "--samples", 5, "--json").json["samples"] == 5
    )
    assert Path("c.cache").read_text().startswith("TRT-")
    mgym("build", "m.onnx", "--precision", precision, "--calib-table", "c.cache")
    Path("c.cache").unlink()
    assert mgym("verify", "m.onnx", "m.engine", "--no-engine", "--json").json["precision"] == precision


def test_weights_only_needs_no_ranges():
    model, report = rewritten(graphs.convnet("m.onnx"), "int8", weights_only=True)
    assert (len(nodes(model, "DequantizeLinear")), nodes(model, "QuantizeLinear")) == (4, [])
    assert (report.quantization.share, report.quantization.weights_only_share) == (0, 1)
    assert verify("m.onnx", TensorRTBuilder("int8", weights_only=True).build("m.onnx"), no_engine=True).passed


def test_each_method_clips_as_it_should_whatever_the_order():
    values = np.abs(f32(np.random.default_rng(0).laplace(size=2_000_000)))
    values[-1] = 30
    for runs in (np.split(values, 40), np.split(values, 4)[::-1]):
        histogram = Histogram()
        for run in runs:
            histogram.add(run)
        assert histogram.amax("minmax") == 30
        assert histogram.amax("percentile") == pytest.approx(np.percentile(values, 99.99), rel=0.02)
        assert 5 < histogram.amax("entropy") < 20

    def squared_error(amax):
        return np.mean((np.rint(values.clip(0, amax) / amax * 127) * amax / 127 - values) ** 2)

    assert squared_error(histogram.amax("mse")) < 1.03 * min(map(squared_error, np.arange(5, 30)))


@pytest.mark.parametrize("length", ["sequence", 8])
def test_padding_and_mask_constants_do_not_poison_the_ranges(length):
    embeddings = normal(10, 16)
    embeddings[0] = 1000
    text = f"""g (int64[batch, {length}] ids, int64[batch, {length}] mask) => (float[batch, {length}, 16] y) {{
        h = Gather(embeddings, ids) p = MatMul(h, w)
        keep = Cast<to = 9>(mask) column = Unsqueeze(keep, two)
        masked = Where(column, p, lowest) y = Softmax(masked) }}"""
    write("m.onnx", text, embeddings=embeddings, w=normal(16, 16), two=i64([2]), lowest=np.finfo(np.float32).min)
    ids = i64([[1, 2, 3, 4, 5, 0, 0, 0], [6, 7, 8, 9, 0, 0, 0, 0]])
    scales = calibrate("m.onnx", [{"ids": ids, "mask": ids > 0}], method="minmax").table.scales
    assert scales["h"] == pytest.approx(np.abs(embeddings[1:]).max() / 127)
    assert max(scales.values()) < 1000


def outlier_model(**more):
    """One channel is 300 times the rest, and its weights are as much smaller."""
    gain = f32([300] + [1] * 63)
    text = """g (float[batch, 64] x) => (float[batch, 64] y) {
        wide = MatMul(x, w0) active = Tanh(wide) narrow = MatMul(active, w1)
        spiky = Mul(narrow, gain) y = MatMul(spiky, w2) }"""
    weights = {"w0": normal(64, 256, scale=0.1), "w1": normal(256, 64, seed=1, scale=0.1)}
    return write("m.onnx", text, gain=gain, w2=normal(64, 64, seed=2) / gain[:, None], **weights)


def test_outliers_are_smoothed_into_the_weights():
    data, feed = [samples(outlier_model(), 64)], samples("m.onnx", seed=1)
    assert error_of("m.onnx", feed, "int8", calib_table=calibrate("m.onnx", data, all_tensors=True))[0] > 0.5
    error, report = error_of("m.onnx", feed, "int8", calib_data=iter(data))
    assert (error < 0.05, report.quantization.share, report.quantization.smoothed) == (True, 1, 1)
    built = TensorRTBuilder("int8", calib_data=data).build("m.onnx")
    assert verify("m.onnx", built, no_engine=True).stages[0].outputs[0].relative_l2 < 0.15


def test_a_table_cannot_smooth_so_it_leaves_the_outlier_in_float():
    result = calibrate(outlier_model(), [samples("m.onnx", 64)])
    assert (list(result.left_out), result.table.scales["spiky"]) == (["spiky"], 0)
    error, report = error_of("m.onnx", samples("m.onnx", seed=1), "int8", calib_table=result)
    assert error < 0.05 and report.quantization.share == pytest.approx(8 / 9)


def test_a_graph_with_qdq_is_not_converted_again():
    first, _ = rewritten(graphs.mlp("m.onnx"), "int8", calib_table=table(x=4, active=3))
    save_model(first, Path("q.onnx"))
    for precision in ("fp16", "int8", "none"):
        second, report = rewritten("q.onnx", precision)
        assert [node.op_type for node in second.graph] == [node.op_type for node in first.graph]
        assert (report.effective, report.quantization.quantized) == ("int8", 2)
    assert "wrong results" in rewritten("q.onnx", "none", RTX_1_6)[1].notes[0]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("kind", [quantization.QuantType.QUInt8, quantization.QuantType.QInt8])
def test_onnx_runtimes_asymmetric_qdq_is_converted(kind):
    text = "g (float[n, 64] x) => (float[n, 8] y) { h = Gemm(x, w1, b) active = Relu(h) y = Gemm(active, w2) }"
    feed = samples(write("m.onnx", text, w1=normal(64, 32), b=normal(32), w2=normal(32, 8)))
    quantization.quantize_static("m.onnx", "q.onnx", Reader(feed), activation_type=kind, weight_type=kind)
    model, _ = rewritten("q.onnx")
    assert {node.inputs[0].dtype for node in nodes(model, "DequantizeLinear")} == {ir.DataType.INT8}
    assert not any(node.inputs[2].const_value.numpy().any() for node in nodes(model, "DequantizeLinear"))
    error, report = error_of("q.onnx", feed)
    assert error < 0.04
    assert "int32 biases" in report.notes[0] and "symmetric" in report.notes[1]
    assert TensorRTBuilder().build("q.onnx").manifest.precision.effective == "int8"


def test_integer_operators_are_named_with_what_to_supply():
    quantization.quantize_dynamic(graphs.mlp("m.onnx"), "q.onnx")
    with pytest.raises(InputError, match=r"(?s)MatMulInteger.*float model"):
        rewritten("q.onnx")


def test_a_table_that_shows_an_overflow_keeps_those_nodes_in_fp32():
    feed = samples(graphs.encoder("m.onnx", gains={0: 5e4}), 4)
    error, report = error_of("m.onnx", feed, "int8", calib_table=calibrate("m.onnx", [feed]))
    assert error < 0.05 and "node_up0" in graphs.kept(report)


def test_calibrate_refuses_useless_data_and_never_writes_over_a_sample(mgym):
    Path("data").mkdir()
    np.save("data/a.npy", np.zeros((4, 64)))
    assert (
        "also an input" in mgym("calibrate", graphs.mlp("m.onnx"), "--data", "data", "-o", "data/a.npy", code=2).stderr
    )
    write("z.onnx", "g (float[n, 64] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=normal(64, 8))
    log = mgym("calibrate", "z.onnx", "--data", "data", "--mean", 1, "--std", 1, code=2).stderr
    assert "is zero" in log and "--mean has no effect" in log


def test_the_precision_reported_is_the_one_that_the_engine_has(mgym):
    mgym("build", graphs.mlp("m.onnx"), "--int8", "--weights-only", "--save-onnx", "q.onnx")
    assert mgym("build", "q.onnx", "--precision", "fp8", "--json").json["precision"] == "int8"
