from pathlib import Path

import numpy as np
import onnx
import pytest

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.cpu.session import CpuSession
from modelgym_cli.graph.repair.opset import OpsetError, convert_opset
from tests.support.arrays import assert_close
from tests.support.graphs import error_of, f32, i64, normal, write
from tests.support.precision import (
    node,
    normalized,
)


def test_opset_9_is_converted(tmp_path):
    text = "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { c = Clip<min = -1.0, max = 1.0>(x) y = Softmax<axis = 1>(c) }"
    assert error_of(write(tmp_path / "m.onnx", text, opset=9), {"x": normal(2, 3, 4)})[0] < 2e-3


def test_opset_18_is_lowered_to_17():
    text = """g (float[2, 5] x) => (float[2, 1] y, float[2, 2] b) {
        a, b = Split<axis = 1, num_outputs = 2>(x) y = ReduceMean(a, axes) }"""
    model = normalized(write("m.onnx", text, opset=18, axes=i64([1])))
    convert_opset(model, 17)
    assert model.opset_imports[""] == 17
    assert node(model, "node_a").inputs[1].const_value.numpy().tolist() == [3, 2]
    assert list(node(model, "node_y").attributes["axes"].value) == [1]


def test_a_node_that_needs_opset_18_is_named():
    text = "g (float[2, 5] x, int64[1] axes) => (float[2, 1] y) { y = ReduceMean(x, axes) }"
    model = normalized(write("m.onnx", text, opset=18))
    with pytest.raises(OpsetError, match="ReduceMean 'node_y' has axes that are not constant"):
        convert_opset(model, 17)
    assert model.opset_imports[""] == 18


def resize_at_opset_10(scales):
    text = "g (float[1, 1, 5, 6] x) => (float[1, 1, height, width] y) { y = Resize(x, scales) }"
    return write("m.onnx", text, opset=10, scales=f32([1, 1, *scales]))


@pytest.mark.parametrize("scales", [(0.6, 0.6), (1, 0.7), (1.5, 2)])
def test_a_nearest_resize_of_opset_10_picks_the_same_pixels(scales):
    assert error_of(resize_at_opset_10(scales), {"x": normal(1, 1, 5, 6)}, "fp32")[0] == 0


def test_a_resize_that_no_later_opset_can_express_is_refused():
    with pytest.raises(OpsetError, match="'node_y' shrinks one axis and enlarges another"):
        normalized(resize_at_opset_10((0.6, 1.5)))


def test_a_scan_of_opset_8_over_one_sequence_keeps_its_results():
    text = """g (float[1, 2] start, float[1, 3, 2] x) => (float[1, 2] y, float[1, 3, 2] z) {
        y, z = Scan<num_scan_inputs = 1, directions = [1],
            body = step (float[2] total, float[2] row) => (float[2] sum, float[2] shown) {
                sum = Add(total, row) shown = Neg(sum) }>("", start, x) }"""
    start, x = normal(1, 2), normal(1, 3, 2)
    results = CpuModel.exact(normalized(write("m.onnx", text, opset=8))).run({"start": start, "x": x})
    sums = start[:, None] + np.cumsum(x[:, ::-1], axis=1)
    assert_close(results["y"], sums[:, -1], atol=1e-6)
    assert_close(results["z"], -sums, atol=1e-6)


def test_a_scan_of_opset_8_is_refused_and_does_not_lose_its_batch_axis():
    text = """g (float[4, 2] start, float[4, 3, 2] x) => (float[4, 2] y) {
        y = Scan<num_scan_inputs = 1, body = step (float[2] total, float[2] row) => (float[2] sum) {
            sum = Add(total, row) }>("", start, x) }"""
    with pytest.raises(OpsetError, match="Scan has a batch axis"):
        normalized(write("m.onnx", text, opset=8))


def test_a_file_that_is_newer_than_onnx_runtime_still_runs():
    model = onnx.load(write("m.onnx", "g (float[2] x) => (float[2] y) { y = Neg(x) }", onnx.defs.onnx_opset_version()))
    model.ir_version = onnx.IR_VERSION + 1
    onnx.save(model, "m.onnx")
    assert CpuSession(Path("m.onnx")).run({"x": f32([1, -2])})["y"].tolist() == [-1, 2]
