"""The rules for uint8, which work as one."""

import numpy as np
import onnx_ir as ir
import pytest

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.editing import all_values, op_of
from tests.support.foreign.quant import UINT8_STEPS, uint8_graph
from tests.support.graphs import f32, run_exact, write
from tests.support.releases import skip_on_old_onnx_runtime
from tests.support.repairs import assert_declined, repaired

BYTES = np.arange(256, dtype=np.uint8)


def assert_equal_with_no_inner_uint8(path, **feed):
    model, _ = repaired(path)
    for value in all_values(model):
        if value.dtype != ir.DataType.UINT8:
            continue
        assert value in [*model.graph.inputs, *model.graph.outputs], value
        neighbours = (
            [value.producer().inputs[0]] if value.producer() else [node.outputs[0] for node in value.consumers()]
        )
        assert all(each.dtype == ir.DataType.FLOAT for each in neighbours)
    actual = CpuModel.exact(model).run(feed)
    for name, expected in run_exact(path, **feed).items():
        np.testing.assert_array_equal(actual[name], expected, strict=True)
    return model


@pytest.mark.parametrize("name", UINT8_STEPS)
def test_the_result_is_the_same_for_every_pair_of_bytes(name):
    skip_on_old_onnx_runtime(name == "remainder")
    a, b = (each.reshape(-1, 2, 4, 4) for each in np.meshgrid(BYTES, BYTES))
    assert_equal_with_no_inner_uint8(uint8_graph("m.onnx", [name]), a=a, b=b)


@pytest.mark.parametrize(
    "x", [np.int64([-1, 256, 2**40 + 7, -300]), np.int32([-1, 511]), f32([0.9, 254.99, -0.5, 300.5])]
)
def test_a_cast_truncates_and_wraps(x):
    kind = "float" if x.dtype.kind == "f" else x.dtype.name
    text = f"g ({kind}[n] x) => (float[n] y, uint8[n] u) {{ u = Cast<to = 2>(x) y = Cast<to = 1>(u) }}"
    assert_equal_with_no_inner_uint8(write("m.onnx", text), x=x)


@pytest.mark.parametrize(("scales", "antialias"), [([1, 1, 1.5, 2], 0), ([1, 1.5, 1.5, 1], 0), ([1, 1, 0.5, 0.5], 1)])
def test_an_interpolated_pixel_is_within_one(scales, antialias):
    text = f"""g (uint8[1, 4, 8, 8] x) => (uint8[n, c, h, w] y) {{
        y = Resize<mode = "linear", antialias = {antialias}>(x, , s)
    }}"""
    path, x = write("m.onnx", text, 18, s=f32(scales)), np.random.default_rng(0).permutation(BYTES).reshape(1, 4, 8, 8)
    model, reports = repaired(path)
    assert reports["uint8-resize"].nodes
    difference = CpuModel.exact(model).run({"x": x})["y"].astype(int) - run_exact(path, x=x)["y"]
    assert np.abs(difference).max() <= 1
    # Rounding where the file truncates, or the reverse, would shift the mean by a half.
    assert abs(difference.mean()) < 0.25


def test_what_cannot_wrap_costs_no_mod():
    feed = dict.fromkeys("ab", BYTES.reshape(-1, 2, 4, 4))
    model = assert_equal_with_no_inner_uint8(uint8_graph("m.onnx", ["moves", "mask"]), **feed)
    assert "Mod" not in map(op_of, model.graph)


def test_an_input_that_is_cast_to_float_at_once_is_left():
    text = "g (uint8[n] x) => (uint8[n] y, int64[1] s) { f = Cast<to = 1>(x) y = Cast<to = 2>(f) s = Shape(x) }"
    assert not repaired(write("m.onnx", text))[1]


def test_scales_for_each_channel_are_declined():
    text = "g (uint8[n, 2] x) => (float[n, 2] y) { y = DequantizeLinear(x, s) }"
    assert_declined(write("m.onnx", text, s=f32([1, 2])), "uint8-operators", "each channel")


def test_the_result_of_an_unknown_operator_is_declined():
    text = "g (float[n] x) => (float[n] y) <uint8[n] u> { u = custom.Decode(x) y = Cast<to = 1>(u) }"
    assert_declined(write("m.onnx", text), "uint8-casts", "Decode")


@pytest.mark.parametrize("x", [[0.3, -2, 1.7, 0], [1, 2.5, 9], [-1, -0.25], [0, 0]])
def test_a_dynamic_quantization_whose_results_are_the_outputs(x):
    text = "g (float[n] x) => (uint8[n] y, float scale, uint8 zero) { y, scale, zero = DynamicQuantizeLinear(x) }"
    model = assert_equal_with_no_inner_uint8(write("m.onnx", text), x=f32(x))
    assert "DynamicQuantizeLinear" not in map(op_of, model.graph)
