from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from onnxruntime import quantization

from modelgym_cli import InputError, TensorRTBuilder
from modelgym_cli.graph.io.saving import save_model
from tests.support import graphs
from tests.support.graphs import error_of, normal, rewritten, samples, write
from tests.support.precision import (
    RTX_1_6,
    nodes,
    table,
)


def test_a_graph_with_qdq_is_not_converted_again():
    first, _ = rewritten(graphs.mlp("m.onnx"), "int8", calib_table=table(x=4, active=3))
    save_model(first, Path("q.onnx"))
    for precision in ("fp16", "int8", "none"):
        second, report = rewritten("q.onnx", precision)
        assert [node.op_type for node in second.graph] == [node.op_type for node in first.graph]
        assert report.effective == "int8"
        assert report.quantization.quantized == 2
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
    assert "int32 biases" in report.notes[0]
    assert "symmetric" in report.notes[1]
    assert TensorRTBuilder().build("q.onnx").manifest.precision.effective == "int8"


def test_integer_operators_that_no_rule_has_repaired_are_named_with_what_to_supply():
    quantization.quantize_dynamic(graphs.mlp("m.onnx"), "q.onnx")
    with pytest.raises(InputError, match=r"(?s)MatMulInteger.*float model"):
        rewritten("q.onnx")


def test_a_uint8_output_is_refused_and_does_not_become_int8():
    text = "g (float[4] x) => (uint8[4] y) { y = QuantizeLinear(x, scale, zero) }"
    with pytest.raises(InputError, match="not plain 8-bit Q/DQ pairs"):
        rewritten(write("m.onnx", text, scale=np.float32(2), zero=np.uint8(128)))
