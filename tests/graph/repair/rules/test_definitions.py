import pytest

from tests.support.foreign.definitions import center_crop
from tests.support.graphs import i64, normal, write
from tests.support.repairs import assert_declined, assert_repaired


@pytest.mark.parametrize(("axes", "shape"), [("[2, 3]", (6, 12)), ("[-1]", (4,)), ("[3, 2]", (10, 9))])
def test_a_center_crop_or_pad(axes, shape):
    center_crop("m.onnx", axes, shape)
    assert_repaired("m.onnx", "onnx-definition", "CenterCropPad", x=normal(2, 3, 9, 9))


@pytest.mark.parametrize(("reduction", "shape"), [("none", "[n]"), ("sum", ""), ("mean", "")])
def test_a_loss(reduction, shape):
    text = f"""g (float[n, 5] x, int64[n] labels) => (float{shape} y) {{
        y = NegativeLogLikelihoodLoss<reduction = "{reduction}", ignore_index = 2>(x, labels) }}"""
    feed = {"x": normal(3, 5), "labels": i64([4, 2, 0])}
    assert_repaired(write("m.onnx", text), "onnx-definition", "NegativeLogLikelihoodLoss", **feed)


def test_an_input_of_unknown_type_is_declined():
    text = "g (float[9, 9] x) => (float[4, 4] y) { p = custom.Plugin(x) y = CenterCropPad(p, shape) }"
    assert_declined(write("m.onnx", text, opset=18, shape=i64([4, 4])), "onnx-definition", "types of its inputs")
