import numpy as np
import pytest

from tests.support.foreign.forms import GRAPHS
from tests.support.graphs import f32, i64, normal, write
from tests.support.repairs import assert_declined, assert_repaired

POSITIONS = """g (float[n, 5] x) => (int64[1, k] y) {
    shape = Shape(x)
    size = Slice(shape, start, end)
    ones = ConstantOfShape<value = float[1] {1}>(size)
    y = NonZero(ones)
}"""


def test_non_zero_of_a_static_shapes_triangle(tmp_path):
    GRAPHS["constant-non-zero"](tmp_path / "m.onnx")
    assert_repaired(tmp_path / "m.onnx", "constant-non-zero", "NonZero", x=normal(4, 4))


def test_non_zero_of_the_static_axis_of_a_dynamic_shape(tmp_path):
    path = write(tmp_path / "m.onnx", POSITIONS, start=i64([1]), end=i64([2]))
    assert_repaired(path, "constant-non-zero", "NonZero", x=normal(2, 5))


def test_it_declines_a_dynamic_axis_and_random_numbers(tmp_path):
    path = write(tmp_path / "m.onnx", POSITIONS, start=i64([0]), end=i64([1]))
    assert_declined(path, "constant-non-zero", "dynamic axis")
    text = "g (float[1] x) => (int64[1, k] y) { drawn = Bernoulli(odds) y = NonZero(drawn) }"
    assert_declined(write(path, text, odds=f32([0.5, 0.5])), "constant-non-zero", "depends on the data")


@pytest.mark.parametrize(("axis", "shape"), [("", "k"), ("<axis = 0>", "k, 4"), ("<axis = -1>", "n, k")])
def test_compress(tmp_path, axis, shape):
    text = f"g (float[n, 4] x) => (float[{shape}] y) {{ y = Compress{axis}(x, mask) }}"
    path = write(tmp_path / "m.onnx", text, mask=np.array([True, False, True]))
    assert_repaired(path, "constant-compress", "Compress", x=normal(3, 4))


def test_it_declines_compress_by_an_input(tmp_path):
    text = "g (float[4] x, bool[4] mask) => (float[k] y) { y = Compress(x, mask) }"
    assert_declined(write(tmp_path / "m.onnx", text), "constant-compress", "depends on the data")


@pytest.mark.parametrize("step", ["Relu(x)", "MaxPool<kernel_shape = [2]>(x)"])
def test_sizes_declared_before_an_input_was_made_dynamic_are_not_believed(tmp_path, step):
    text = f"""g (float[1, 1, length] x) => (int64[3, k] y) <float[1, 1, 8] inner> {{
        inner = {step}
        shape = Shape(inner)
        ones = ConstantOfShape<value = float[1] {{1}}>(shape)
        y = NonZero(ones)
    }}"""
    assert_declined(write(tmp_path / "m.onnx", text), "constant-non-zero", "dynamic axis")
