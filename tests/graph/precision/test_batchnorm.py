import pytest

from tests.support.graphs import error_of, f32, kept, normal, write


def conv_and_norm(between, **constants):
    text = f"""g (float[2, 2, 4, 4] x) => (float[2, 2, 4, 4] y) {{
        c = Conv(x, w) {between} n = BatchNormalization({"a" if between else "c"}, s, b, m, v) y = Conv(n, w2) }}"""
    defaults = {"w": normal(2, 2, 1, 1), "w2": normal(2, 2, 1, 1), "s": [1, 1], "b": [0, 0], "m": [0, 0], "v": [1, 1]}
    return write("m.onnx", text, **{name: f32(value) for name, value in (defaults | constants).items()})


@pytest.mark.parametrize("between", ["", "a = Abs(c)"])
def test_batch_norm_with_a_variance_beyond_fp16(between):
    path = conv_and_norm(between, s=[400, 0.01], b=[0, 1], m=[3, 0], v=[2e5, 0])
    error, report = error_of(path, {"x": normal(2, 2, 4, 4)})
    assert error < 2e-3
    assert set(report.nodes) == {"fp16"}


@pytest.mark.parametrize(
    ("constants", "input_size"),
    [
        ({"v": [1e15, 1e15]}, 3e7),
        ({"s": [1e-7, 1e-7], "w2": normal(2, 2, 1, 1, scale=100)}, 1e4),
    ],
)
def test_a_factor_that_would_make_the_weights_vanish_is_not_folded(constants, input_size):
    error, report = error_of(conv_and_norm("", **constants), {"x": normal(2, 2, 4, 4, scale=input_size)})
    assert error < 2e-3
    assert set(kept(report)) == {"node_c", "node_n"}


def test_a_factor_that_would_overflow_the_weights_is_not_folded():
    path = conv_and_norm("", w=normal(2, 2, 1, 1, scale=1e4), s=[100, 100])
    error, report = error_of(path, {"x": normal(2, 2, 4, 4, scale=1e-3)})
    assert error < 2e-3
    assert report.nodes == {"fp16": 3}


def test_a_dead_channel_does_not_stop_the_fold():
    assert error_of(conv_and_norm("", s=[1, 1e-9]), {"x": normal(2, 2, 4, 4)})[1].nodes == {"fp16": 2}
