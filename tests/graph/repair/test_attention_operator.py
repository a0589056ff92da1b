import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from modelgym_cli.errors import InputError
from tests.support.graphs import i64, normal, rewritten, run_rounded, write
from tests.support.precision import nodes

# Each is an input's type, and its values. The keys are 6 long.
MASKS = {
    "none": None,
    "bool": ("bool[3, 6]", normal(3, 6) > -1),
    "float": ("float[4, 1, 3, 6]", normal(4, 1, 3, 6)),
    "short bool": ("bool[3, 5]", normal(3, 5) > -1),
    "short float": ("float[2, 3, 5]", normal(2, 3, 5)),
}


def padded_attention(rank, mask, attributes="is_causal = 0", opset=24):
    """Save the graph, and return a feed for it. One row has fewer keys than queries, and one has none."""
    shapes = [(4, 2, 3, 8), (4, 1, 6, 8)] if rank == 4 else [(4, 3, 16), (4, 6, 8)]
    feed = {"q": normal(*shapes[0]), "kv": normal(*shapes[1], seed=1), "lengths": i64([5, 4, 2, 0])}
    inputs = f"float{list(shapes[0])} q, float{list(shapes[1])} kv, int64[4] lengths"
    if MASKS[mask]:
        declared, feed["mask"] = MASKS[mask]
        inputs += f", {declared} mask"
    if rank == 3:
        attributes += ", q_num_heads = 2, kv_num_heads = 1"
    text = f"""g ({inputs}) => (float{list(shapes[0])} y) {{
        k = MatMul(kv, w)
        y = Attention<{attributes}>(q, k, kv, {"mask" if MASKS[mask] else '""'}, "", "", lengths) }}"""
    write("m.onnx", text, opset, w=normal(8, 8, scale=0.3))
    return feed


def assert_same_without_lengths(feed, precision, tolerance):
    model, _ = rewritten("m.onnx", precision)
    assert not nodes(model, "Attention")
    expected = ReferenceEvaluator("m.onnx").run(None, feed)[0]
    np.testing.assert_allclose(run_rounded(model, **feed)["y"], expected, atol=tolerance)


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("rank", [3, 4])
def test_the_lengths_become_a_mask(rank, mask, is_causal):
    assert_same_without_lengths(padded_attention(rank, mask, f"is_causal = {is_causal}"), "none", 1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3), ("bf16", 4e-2)])
@pytest.mark.parametrize("mask", ["none", "float"])
def test_they_do_so_in_every_precision(mask, precision, tolerance):
    assert_same_without_lengths(padded_attention(4, mask, "is_causal = 1"), precision, tolerance)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 25, reason="windows came with opset 25")
def test_a_window_is_placed_by_the_lengths():
    feed = padded_attention(4, "none", "left_window_size = 1, right_window_size = 1", opset=25)
    assert_same_without_lengths(feed, "none", 1e-5)


@pytest.mark.parametrize("mode", range(1, 4))
def test_a_past_a_softcap_and_the_other_outputs(mode):
    text = f"""g (float[2, 3, 16] q, float[2, 3, 8] kv, float[3, 5] mask, float[2, 1, 2, 8] past)
        => (float[2, 3, 16] y, float[2, 1, 5, 8] k, float[2, 1, 5, 8] v, float[2, 2, 3, 5] shown) {{
        y, k, v, shown = Attention<q_num_heads = 2, kv_num_heads = 1, is_causal = 1, softcap = 2.0, scale = 0.5,
            qk_matmul_output_mode = {mode}>(q, kv, kv, mask, past, past) }}"""
    feed = {"q": normal(2, 3, 16), "kv": normal(2, 3, 8, seed=1), "mask": normal(3, 5), "past": normal(2, 1, 2, 8)}
    actual = run_rounded(rewritten(write("m.onnx", text, 23), "none")[0], **feed)
    for name, expected in zip(actual, ReferenceEvaluator("m.onnx").run(None, feed), strict=True):
        np.testing.assert_allclose(actual[name], expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("rank", "mask", "precision"), [(4, "none", "none"), (3, "short bool", "fp16"), (4, "short float", "bf16")]
)
def test_tensorrt_builds_it_and_uses_the_lengths(mgym, rank, mask, precision):
    padded_attention(rank, mask, "is_causal = 1")
    result = mgym("build", "m.onnx", "--precision", precision, "-v")
    assert "Unused Input" not in result.stdout + result.stderr


def test_lengths_beside_a_past_are_refused():
    text = """g (float[1, 1, 2, 8] x, int64[1] lengths) => (float[1, 1, 2, 8] y) {
        y, k, v = Attention(x, x, x, "", x, x, lengths) }"""
    with pytest.raises(InputError, match="past_key"):
        rewritten(write("m.onnx", text, 24))
