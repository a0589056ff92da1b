from tests.support.foreign.definitions import mel_filters
from tests.support.graphs import f32, normal, write
from tests.support.repairs import assert_declined, assert_repaired


def test_mel_filters_become_a_weight():
    mel_filters("m.onnx")
    assert_repaired("m.onnx", "constant-folding", "MelWeightMatrix", x=normal(2, 33))


def test_only_the_outputs_that_are_read_are_made():
    text = """g (float[n, 3] x) => (float[n, 3] y) {
        values, first, places, counts = Unique(c)
        weights = Cast<to = 1>(counts)
        y = Mul(x, weights) }"""
    assert_repaired(write("m.onnx", text, c=f32([2, 1, 2, 5, 2])), "constant-folding", "Unique", x=normal(2, 3))


def test_a_grid_of_a_static_shape():
    text = """g (float[1, 2, 4, 6] x) => (float[1, 2, 4, 6] y) {
        size = Shape(x)
        grid = AffineGrid(theta, size)
        y = GridSample(x, grid) }"""
    path = write("m.onnx", text, opset=20, theta=normal(1, 2, 3, scale=0.5))
    assert_repaired(path, "constant-folding", "AffineGrid", x=normal(1, 2, 4, 6))


def test_an_operator_on_the_data_is_declined():
    path = write("m.onnx", "g (float[3, 3] x) => (float y) { y = Det(x) }")
    assert_declined(path, "constant-folding", "depends on the data")
