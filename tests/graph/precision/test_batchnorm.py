import pytest

from tests.support.graphs import error_of, f32, normal, write


@pytest.mark.parametrize("before", ["Conv(x, w)", "Abs(x)"])
def test_batch_norm_with_a_variance_beyond_fp16(tmp_path, before):
    text = f"g (float[2, 2, 4, 4] x) => (float[2, 2, 4, 4] y) {{ c = {before} y = BatchNormalization(c, s, b, m, v) }}"
    weights = {"w": normal(2, 2, 1, 1), "s": f32([400, 0.01]), "b": f32([0, 1]), "m": f32([3, 0]), "v": f32([2e5, 0])}
    error, report = error_of(write(tmp_path / "m.onnx", text, **weights), {"x": normal(2, 2, 4, 4)})
    assert error < 2e-3
    assert set(report.nodes) == {"fp16"}
