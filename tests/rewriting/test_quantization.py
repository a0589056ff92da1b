import json
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import TensorRTBuilder, calibrate, verify
from tests.support import graphs
from tests.support.graphs import error_of, rewritten, samples
from tests.support.precision import (
    RTX_1_6,
    feeder,
    nodes,
    table,
)


@pytest.mark.parametrize(("precision", "largest"), [("int8", 127), ("fp8", 448)])
def test_the_tables_scales_are_used_as_they_are(precision, largest):
    model, report = rewritten(graphs.mlp("m.onnx"), precision, calib_table=table(x=4, active=2.5))
    scales = [node.inputs[1].const_value.numpy() for node in nodes(model, "QuantizeLinear")]
    assert scales == [np.float16(4 / largest), np.float16(2.5 / largest)]
    assert report.quantization.share == 1


def test_layers_that_the_sdk_gets_wrong_are_not_emitted():
    ranges = table(image=4, a=4, r1=4, pooled=2)
    model, report = rewritten(graphs.convnet("m.onnx"), "int8", RTX_1_6, calib_table=ranges)
    assert len(nodes(model, "QuantizeLinear")) == 1
    assert feeder(model, "node_logits", 1).inputs[1].const_value.size == 1
    assert report.quantization.share < 0.001
    assert report.quantization.weights_only_share > 0.999
    assert "no working INT8 convolution" in report.notes[0]
    model, _ = rewritten("m.onnx", "fp8", RTX_1_6, calib_table=ranges)
    assert all(node.inputs[1].const_value is not None for node in nodes(model, "Conv"))


def test_the_share_counts_macs_and_thin_coverage_is_loud(mgym):
    outcome = mgym("build", graphs.mlp("m.onnx"), "--int8", "--calib-table", table(active=3), "--json")
    report = outcome.json["precision_report"]["quantization"]
    assert report["share"] == pytest.approx(1280 / (1280 + 8192))
    [layer] = report["left"]
    assert layer["name"] == "node_h"
    assert "no entry" in layer["reason"]
    assert "THIN COVERAGE" in outcome.stderr
    assert json.loads(Path("m.engine.json").read_text())["precision"]["quantization"] == report


@pytest.mark.parametrize("amax", [0, np.inf, np.finfo(np.float32).max])
def test_an_unusable_scale_leaves_its_tensor_in_float(amax):
    manifest = TensorRTBuilder("int8", calib_table=table(x=4, active=amax)).build(graphs.mlp("m.onnx")).manifest
    [layer] = manifest.precision.quantization.left
    assert layer.name == "node_logits"
    assert "scale of 0" in layer.reason


def test_never_a_float_engine_labelled_int8(mgym):
    graphs.mlp("m.onnx")
    assert "--calib-table" in mgym("build", "m.onnx", "--int8", code=2).stderr
    assert "none of the 2 tensors" in mgym("build", "m.onnx", "--int8", "--calib-table", table(other=1), code=2).stderr
    assert "Nothing in" in mgym("build", "m.onnx", "--int8", "--calib-table", table(x=0), code=2).stderr
    assert "no use at fp16" in mgym("build", "m.onnx", "--calib-table", "c.cache", code=2).stderr
    assert not Path("m.engine").exists()


def test_weights_only_needs_no_ranges():
    model, report = rewritten(graphs.convnet("m.onnx"), "int8", weights_only=True)
    assert len(nodes(model, "DequantizeLinear")) == 4
    assert nodes(model, "QuantizeLinear") == []
    assert report.quantization.share == 0
    assert report.quantization.weights_only_share == 1
    assert verify("m.onnx", TensorRTBuilder("int8", weights_only=True).build("m.onnx"), no_engine=True).passed


def test_a_table_that_shows_an_overflow_keeps_those_nodes_in_fp32():
    feed = samples(graphs.encoder("m.onnx", gains={0: 5e4}), 4)
    error, report = error_of("m.onnx", feed, "int8", calib_table=calibrate("m.onnx", [feed]))
    assert error < 0.05
    assert "node_up0" in graphs.kept(report)
