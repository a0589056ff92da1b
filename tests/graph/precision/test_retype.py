import numpy as np

from modelgym_cli import TensorRTBuilder
from tests.support.graphs import normal, rewritten, write
from tests.support.precision import (
    FP16,
)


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
