import numpy as np
import pytest

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.graph.analysis.attention import find_attention
from modelgym_cli.graph.repair.registry import RULES
from tests.support.foreign.fused import encoder, write_fused
from tests.support.graphs import normal, relative_l2, rewritten, run_exact, run_rounded
from tests.support.repairs import assert_declined, assert_repaired, repaired

RULE = "fused-attention"
EVERY_REPAIR = SdkCapabilities(repairs=tuple(rule.name for rule in RULES), fitted_gelu=True)
WEIGHTS = {"w": normal(8, 24, scale=0.4), "b": normal(24, seed=1), "wide": normal(8, 28, seed=2), "b28": normal(28)}
X = normal(3, 4, 8, seed=3)
# Each has a row with nothing hidden, and one with everything hidden.
ROWS = np.int32([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]])
MASKS = {
    "n": np.int32([4, 2, 0]),
    "twice": np.int32([4, 3, 2, 0, 1, 2]),
    "other_name": np.int32([4, 2, 0]),
    "n, s": ROWS,
    "n, s, s": np.stack([np.roll(ROWS, step, axis=0) for step in range(4)], axis=1),
}


def attention(line, inputs="", outputs=""):
    text = f"g (float[n, s, 8] x {inputs}) => (float[n, s, width] y {outputs}) {{ {line} }}"
    return write_fused("m.onnx", text, **WEIGHTS)


def run_repaired(path, **feed):
    return CpuModel.exact(repaired(path)[0]).run(feed)["y"]


@pytest.mark.parametrize("attributes", ["", ", unidirectional = 1", ", mask_filter_value = -2.0, scale = 0.3"])
@pytest.mark.parametrize("axes", MASKS)
def test_attention_equals_the_source_for_each_mask(axes, attributes):
    path = attention(f"y = ms.Attention<num_heads = 2 {attributes}>(x, w, b, mask)", f", int32[{axes}] mask")
    assert_repaired(path, RULE, "com.microsoft::Attention", x=X, mask=MASKS[axes])


def test_attention_with_wider_values_and_a_bias_on_its_scores():
    line = 'y = ms.Attention<num_heads = 2, qkv_hidden_sizes = [8, 8, 12]>(x, wide, b28, "", "", extra)'
    path = attention(line, ", float[1, 2, s, s] extra")
    assert_repaired(path, RULE, "com.microsoft::Attention", x=X, extra=normal(1, 2, 4, 4))


def test_a_mask_of_four_axes_is_read_from_its_corner():
    # ONNX Runtime takes this form only on a GPU.
    line, mask = "y = ms.Attention<num_heads = 2>(x, w, b, mask)", np.tril(np.ones((3, 1, 6, 6), np.int32))
    expected = run_exact(attention(line, ", int32[n, s, s] mask"), x=X, mask=mask[:, 0, :4, :4])["y"]
    actual = run_repaired(attention(line, ", int32[n, 1, 6, 6] mask"), x=X, mask=mask)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("queries", [1, 2, 4])
@pytest.mark.parametrize(
    "call",
    [
        "<num_heads = 2>(x, k, v)",
        "<num_heads = 2, unidirectional = 1>(x, k, k)",
        "<num_heads = 2, scale = 0.2, mask_filter_value = -3e38>(x, k, v, b28, mask, extra)",
        '<num_heads = 2, mask_filter_value = -3e38>(x, k, v, "", lengths)',
        '<num_heads = 2, mask_filter_value = -3e38>(x, k, v, "", offsets)',
        "<num_heads = 2>(x, kept, kept, b)",
    ],
)
def test_multi_head_attention_equals_the_source_across_two_sequences(call, queries):
    inputs = """, float[n, t, 8] k, float[n, t, 12] v, float[n, 2, t, 4] kept, float[n, 1, s, t] extra,
        int32[n, t] mask, int32[n] lengths, int32[more] offsets"""
    feed = {"k": normal(3, 4, 8), "v": normal(3, 4, 12), "kept": normal(3, 2, 4, 4), "extra": normal(3, 1, queries, 4)}
    feed |= {"mask": ROWS, "lengths": MASKS["n"], "offsets": np.int32([4, 2, 1, 0, 4, 8, 12, 0, 4, 8, 12])}
    path = attention(f"y = ms.MultiHeadAttention{call}", inputs)
    assert_repaired(path, RULE, "com.microsoft::MultiHeadAttention", x=X[:, :queries], **feed)


def test_the_scale_follows_a_width_that_is_not_fixed():
    path = attention("y = ms.MultiHeadAttention<num_heads = 2>(z, z, z)", ", float[n, s, width] z")
    assert_repaired(path, RULE, "com.microsoft::MultiHeadAttention", x=X, z=normal(3, 4, 12))


@pytest.mark.parametrize(("count", "operands"), [(3, "packed"), (2, "x, packed")])
def test_packed_inputs_give_what_separate_ones_do(count, operands):
    # ONNX Runtime takes these forms only on a GPU.
    k, v = normal(3, 4, 8, seed=4), normal(3, 4, 8, seed=5)
    plain = attention("y = ms.MultiHeadAttention<num_heads = 2>(x, k, v)", ", float[n, s, 8] k, float[n, s, 8] v")
    expected = run_exact(plain, x=X, k=k, v=v)["y"]
    packed = np.stack([each.reshape(3, 4, 2, 4) for each in (X, k, v)[-count:]], axis=3)
    path = attention(f"y = ms.MultiHeadAttention<num_heads = 2>({operands})", f", float[n, s, 2, {count}, 4] packed")
    np.testing.assert_allclose(run_repaired(path, x=X, packed=packed), expected, atol=1e-5)


def test_it_waits_for_the_ranks_that_a_later_rule_brings():
    path = attention("k = ms.FusedMatMul<alpha = 0.5>(x, w) y = ms.MultiHeadAttention<num_heads = 2>(k, k, x)")
    assert_repaired(path, RULE, "com.microsoft::MultiHeadAttention", atol=1e-4, x=X)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('y = ms.Attention<num_heads = 2>(x, w, b, "", x)', "the input past"),
        ("y = ms.Attention<num_heads = 2, do_rotary = 1>(x, w, b)", "do_rotary"),
        ("y = ms.Attention<num_heads = 3>(x, w, b)", "for 3 heads"),
        ('y = ms.MultiHeadAttention<num_heads = 2>(x, x, x, "", "", "", x, x)', "the input past_key"),
        ("a, k = ms.MultiHeadAttention<num_heads = 2>(x, x, x) y = Add(a, k)", "its output present_key"),
    ],
)
def test_it_declines_by_name(line, reason):
    assert_declined(attention(line), RULE, reason)


def texts():
    return {"input_ids": ROWS * 7, "types": ROWS, "attention_mask": ROWS}


def test_the_speed_rewrites_apply_to_a_repaired_encoder():
    encoder("m.onnx")
    model, report = rewritten("m.onnx", forms=EVERY_REPAIR)
    applied = {each.name: each.applied for each in report.rewrites}
    assert [applied[name] for name in ("merged-qkv", "attention-scale", "gelu", "fitted-gelu")] == [2] * 4
    assert applied["flat-rows"]
    first, second = (block.steps[-1].inputs[1] for block in find_attention(model.graph))
    assert first is second
    assert relative_l2(run_rounded(model, **texts())["y"], run_exact("m.onnx", **texts())["y"]) < 5e-3


@pytest.mark.parametrize("filler", [-10000.0, -3.4028235e38])
def test_an_fp16_file_keeps_its_result_on_a_fully_masked_row(filler):
    encoder("m.onnx", np.float16, filler)
    model, report = rewritten("m.onnx", forms=EVERY_REPAIR)
    assert report.attention == 2
    assert relative_l2(run_rounded(model, **texts())["y"][2], run_exact("m.onnx", **texts())["y"][2]) < 5e-3
