import numpy as np
import pytest

from tests.support.graphs import f32, i64, kept, normal, rewritten, run_exact, run_rounded, write
from tests.support.precision import (
    naive_fp16,
)

MASKINGS = {
    "multiplied": "k = Cast<to = 1>(mask) d = Sub(one, k) m = Mul(d, lowest) s = Add(scores, m)",
    "where": "k = Cast<to = 9>(mask) s = Where(k, scores, lowest)",
    "additive where": "k = Cast<to = 9>(mask) m = Where(k, zero, lowest) s = Add(scores, m)",
    "two masks": "k = Cast<to = 9>(mask) m = Where(k, zero, half) once = Add(scores, m) s = Add(once, m)",
}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("lowest", [np.finfo(np.float32).min, -65504, -1e9])
@pytest.mark.parametrize("masking", MASKINGS)
def test_masks_give_no_nan_even_on_a_fully_masked_row(tmp_path, masking, lowest, precision):
    path = write(
        tmp_path / "m.onnx",
        f"g (float[3, 8] scores, int64[3, 8] mask) => (float[3, 8] y) {{ {MASKINGS[masking]} y = Softmax(s) }}",
        one=f32(1),
        zero=f32(0),
        lowest=f32(lowest),
        half=f32(lowest / 2),
    )
    feed = {"scores": normal(3, 8) - 20, "mask": i64([[1] * 8, [1] * 3 + [0] * 5, [0] * 8])}
    # -65504 overflows only once a score is added to it.
    overflows = (masking, lowest) != ("where", -65504)
    assert np.isnan(naive_fp16(path, **feed)).any() == overflows
    model, report = rewritten(path, precision)
    assert "node_y" not in kept(report)
    result = run_rounded(model, **feed)["y"]
    np.testing.assert_allclose(result.sum(axis=1), 1, atol=1e-2)
    np.testing.assert_array_equal(result[1, 3:], 0)
    np.testing.assert_allclose(result[:2], run_exact(path, **feed)["y"][:2], atol=3e-2)


def test_a_float_mask_input_is_softened_too(tmp_path):
    text = "g (float[2, 4] x, float[2, 4] attn_mask) => (float[2, 4] y) { s = Add(x, attn_mask) y = Softmax(s) }"
    model, _ = rewritten(write(tmp_path / "m.onnx", text))
    result = run_rounded(model, x=normal(2, 4), attn_mask=np.full((2, 4), np.finfo(np.float32).min))
    np.testing.assert_allclose(result["y"], 0.25, atol=1e-3)
