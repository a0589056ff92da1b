import numpy as np
import pytest

from modelgym_cli import TensorRTBuilder
from tests.support.graphs import normal, rewritten, run_rounded, write
from tests.support.precision import (
    FP16,
    FP32,
)
from tests.support.releases import skip_on_old_onnx_runtime


def test_fp32_widens_an_fp16_file_and_none_does_not(tmp_path):
    text = "g (float16[2, 8] x) => (float16[2, 8] y) { y = MatMul(x, w) }"
    path = write(tmp_path / "m.onnx", text, w=normal(8, 8).astype(np.float16))
    model, report = rewritten(path, "fp32")
    assert report.nodes == {"fp32": 1}
    assert [(v.name, v.dtype) for v in [*model.graph.inputs, *model.graph.outputs]] == [("x", FP16), ("y", FP16)]
    assert rewritten(path, "none")[1].nodes == {"fp16": 1}


def test_float64_is_narrowed(tmp_path):
    path = write(tmp_path / "m.onnx", "g (double[2] x) => (double[2] y) { y = Mul(x, c) }", c=np.float64(2))
    manifest = TensorRTBuilder("fp32").build(path).manifest
    assert manifest.inputs[0].dtype == "float32"
    assert "float64" in manifest.precision.notes[0]


@pytest.mark.parametrize("precision", ["none", "fp32"])
def test_a_bit_cast_keeps_its_16_bit_types_when_the_rest_is_widened(precision):
    skip_on_old_onnx_runtime()
    text = """g (float16[4] x) => (int32[4] bits, float16[4] y) {
        doubled = Add(x, x) raw = BitCast<to = 5>(doubled) bits = Cast<to = 6>(raw)
        back = BitCast<to = 10>(raw) y = Neg(back) }"""
    x = normal(4).astype(np.float16)
    outputs = run_rounded(rewritten(write("m.onnx", text, opset=26), precision)[0], x=x)
    np.testing.assert_array_equal(outputs["bits"], (x + x).view(np.int16))
    np.testing.assert_array_equal(outputs["y"], -(x + x))


def test_an_attribute_that_asks_for_float64_is_narrowed():
    text = "g (float[1, 2, 4, 8] x) => (float[1, 2, 4, 8] y) { y = Attention<softmax_precision = 11>(x, x, x) }"
    model, _ = rewritten(write("m.onnx", text, opset=23), "none")
    assert model.graph[0].attributes.get_int("softmax_precision") == FP32
