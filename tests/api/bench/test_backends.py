"""`bench` on an engine."""

import pytest

from tests.support import graphs

pytestmark = pytest.mark.gpu


def test_bench_times_an_engine_and_its_layers(mgym):
    mgym("build", graphs.mlp("m.onnx"))
    timings = mgym("bench", "m.onnx", "--batch-sizes", "1,8", "--runs", 20, "--layers", "--json").json["timings"]
    assert [(each["backend"], each["batch"]) for each in timings] == [("trt", 1), ("trt", 8), ("onnx", 1), ("onnx", 8)]
    for timing in timings[:2]:
        assert timing["gpu"]["median"] > 0
        assert timing["layers"]
    assert "allowed range" in mgym("bench", "m.onnx", "--batch-sizes", "33", code=2).stderr
