import numpy as np
import onnx_ir as ir
import pytest

from modelgym_cli.formats.rewrite_report import SdkCapabilities
from tests.support import graphs
from tests.support.graphs import error_of, f32, normal, rewritten, samples, write
from tests.support.precision import (
    RTX_1_6,
    feeder,
    nodes,
    table,
)


def assert_follows_nvidias_rules(model):
    """RTX builds forms that TensorRT 10 and 11 forbid, so a build proves nothing here."""
    assert model.opset_imports[""] >= 19
    for node in nodes(model, "DequantizeLinear"):
        stored, scale, zero = node.inputs
        values = scale.const_value.numpy()
        assert np.isfinite(values).all()
        assert (values > 0).all()
        np.testing.assert_array_equal(zero.const_value.numpy().astype(float), 0)
        assert stored.dtype in (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
        for user in node.outputs[0].consumers():
            assert user.op_type in ("Add", "Conv", "ConvTranspose", "Gemm", "MatMul")
            assert scale.dtype == user.outputs[0].dtype
            if values.ndim:
                axes = {"Conv": 0, "ConvTranspose": 1, "MatMul": 1, "Gemm": 1 - user.attributes.get_int("transB", 0)}
                assert stored.const_value is not None
                assert node.attributes["axis"].value == axes[user.op_type]
    for node in nodes(model, "QuantizeLinear"):
        assert [user.op_type for user in node.outputs[0].consumers()] == ["DequantizeLinear"]


@pytest.mark.parametrize("capabilities", [SdkCapabilities(), RTX_1_6])
@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.04), ("fp8", 0.09)])
@pytest.mark.parametrize("make", [graphs.mlp, graphs.convnet, graphs.encoder])
def test_placement_is_legal_and_accurate(make, precision, limit, capabilities):
    data = [samples(make("m.onnx"), 128)]
    model, _ = rewritten("m.onnx", precision, capabilities, calib_data=data)
    assert_follows_nvidias_rules(model)
    error, report = error_of("m.onnx", samples("m.onnx", 8, seed=1), precision, forms=capabilities, calib_data=data)
    assert 1e-3 < error < limit
    assert report.effective == precision
    assert "fp16" in report.nodes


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


@pytest.mark.parametrize("groups", [4, 8])
@pytest.mark.parametrize(("precision", "weights_only"), [("int8", False), ("int8", True), ("fp8", False)])
def test_a_grouped_conv_transpose_stays_in_float_and_says_why(groups, precision, weights_only):
    """Scales along its weight's second axis would be shared by the groups, whose sizes differ 1,000 times here."""
    sizes = f32(np.logspace(-2, 1, groups)).repeat(8 // groups)
    text = f"""g (float[1, 8, 4, 4] x) => (float[1, 8, 5, 5] y) {{
        h = MatMul(x, m) up = ConvTranspose<group = {groups}>(h, w) y = Div(up, sizes) }}"""
    w = normal(8, 8 // groups, 2, 2) * sizes[:, None, None, None]
    write("m.onnx", text, m=normal(4, 4), w=w, sizes=sizes[:, None, None])
    ranges = {"weights_only": True} if weights_only else {"calib_table": table(x=4, h=10)}
    error, report = error_of("m.onnx", {"x": normal(1, 8, 4, 4)}, precision, **ranges)
    assert error < 0.05
    assert "grouped ConvTranspose" in {layer.name: layer.reason for layer in report.quantization.left}["node_up"]


def test_scaling_the_result_keeps_per_channel_accuracy():
    w = normal(64, 8) * f32(10.0 ** -(np.arange(8) ** 0.5))
    write("m.onnx", "g (float[n, 64] x) => (float[n, 8] y) { y = Gemm(x, w, b) }", w=w, b=f32([1e-3] * 8))
    x = normal(64, 64)
    actual = graphs.run_rounded(rewritten("m.onnx", "int8", RTX_1_6, calib_table=table(x=4))[0], x=x)["y"]
    assert graphs.relative_l2(actual[:, 7], x @ w[:, 7] + 1e-3) < 0.02
