import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from modelgym_cli import PrecisionSettings
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.pipeline import rewrite
from tests.support.attention_graphs import PLAIN, transformer
from tests.support.graphs import f32, i64, kept, normal, relative_l2, rewritten, run_exact, run_rounded, write
from tests.support.masked_attention import FILLERS, FORMS, LOWEST, draw, masked_attention, padded_feed
from tests.support.precision import FP16, naive_fp16, nodes, table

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
    model, _ = rewritten(path, precision)
    result = run_rounded(model, **feed)["y"]
    np.testing.assert_allclose(result.sum(axis=1), 1, atol=1e-2)
    np.testing.assert_array_equal(result[1, 3:], 0)
    np.testing.assert_allclose(result, run_exact(path, **feed)["y"], atol=3e-2)


def test_a_float_mask_input_absorbs_the_scores_of_a_fully_masked_row(tmp_path):
    text = "g (float[2, 4] x, float[2, 4] attn_mask) => (float[2, 4] y) { s = Add(x, attn_mask) y = Softmax(s) }"
    model, _ = rewritten(write(tmp_path / "m.onnx", text))
    result = run_rounded(model, x=normal(2, 4), attn_mask=np.full((2, 4), np.finfo(np.float32).min))
    np.testing.assert_allclose(result["y"], 0.25, atol=1e-3)


# The worst relative L2 error of a batch row. A fully masked row that is wrong is off by 0.3 or more.
LIMITS = {"fp16": 0.01, "bf16": 0.06, "int8": 0.15}


def converted(precision, **settings):
    source = Source.open("m.onnx")
    rewrite(source, PrecisionSettings(precision, **settings))
    return source.model


def assert_same_rows(model, feeds, limit):
    runner = CpuModel.rounded(model)
    for feed in feeds:
        expected, actual = run_exact("m.onnx", **feed)["y"], runner.run(feed)["y"]
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected), strict=True)
        for row, (got, wanted) in enumerate(zip(np.nan_to_num(actual), np.nan_to_num(expected), strict=True)):
            assert np.linalg.norm(got - wanted) <= limit * np.linalg.norm(wanted), f"row {row}"


def check_drawn_graph(seed, precision):
    drawn = draw(seed)
    masked_attention("m.onnx", **drawn)
    sizes = [{}, {"cached": 0}, {"sequence": 0}, {"batch": 0}]
    feeds = [padded_feed(drawn["filler"], seed=seed, **each) for each in sizes]
    ranges = {"calib_table": table(x=4, past=4)} if precision == "int8" else {}
    model = converted(precision, optimize=seed % 3 > 0, **ranges)
    assert_same_rows(model, feeds, LIMITS[precision])


@pytest.mark.parametrize("seed", range(len(FORMS) * len(FILLERS)))
def test_any_masked_attention_gives_the_sources_rows(seed):
    check_drawn_graph(seed, "fp16")


@pytest.mark.slow
@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("seed", range(64, 192))
def test_any_masked_attention_gives_the_sources_rows_in_any_precision(seed, precision):
    check_drawn_graph(seed, precision)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("seed", [0, 22, 38, 62])
def test_other_precisions_give_the_sources_rows(seed, precision):
    check_drawn_graph(seed, precision)


@pytest.mark.parametrize("filler", [LOWEST, -1e4, -np.inf])
@pytest.mark.parametrize("form", ["added", "multiplied", "inverted and filled", "overwritten", "summed"])
def test_a_mask_of_known_values_leaves_attention_in_16_bits(form, filler):
    masked_attention("m.onnx", form, filler)
    model = converted("fp16")
    assert [node.inputs[0].dtype for node in nodes(model, "Softmax")] == [FP16]


def test_layers_share_the_mask_and_apply_it_with_one_node():
    model, _ = rewritten(transformer("m.onnx", 0, **PLAIN))
    first, second = (softmax.inputs[0].producer() for softmax in nodes(model, "Softmax"))
    assert first.inputs[1] is second.inputs[1]
    assert [node.inputs[0].producer().op_type for node in (first, second)] == ["MatMul", "MatMul"]


def test_scores_that_outlast_a_filler_of_minus_1e9_are_rounded_as_in_the_source():
    text = """g (float[1, 4] x, bool[1, 4] keys) => (float[1, 4] y) {
        m = Where(keys, zero, filler) s = Add(x, m) y = Softmax(s) }"""
    model, report = rewritten(write("m.onnx", text, zero=f32(0), filler=f32(-1e9)))
    result = run_rounded(model, x=f32([[50, 70, 10, -10]]), keys=np.zeros((1, 4), bool))
    np.testing.assert_allclose(result["y"], [[0.5, 0.5, 0, 0]], atol=1e-3)
    assert "fully masked row" in kept(report)["node_s"].reason


@pytest.mark.parametrize("filler", [LOWEST, -1e4])
@pytest.mark.parametrize(
    "nodes_text",
    [
        "s = Add(x, m) y = Softmax<axis = 0>(s)",
        "s = Add(x, m) f = Reshape(s, flat) p = Softmax(f) y = Reshape(p, square)",
        "s = Add(x, m) p = LogSoftmax(s) y = Exp(p)",
        """y = If(yes) <then_branch = a () => (float[4, 4] p) { s = Add(x, m) p = Softmax(s) },
            else_branch = b () => (float[4, 4] same) { same = Identity(x) }>""",
    ],
)
def test_other_axes_operators_and_scopes(nodes_text, filler):
    text = f"""g (float[4, 4] x, bool[4, 4] keys, bool yes) => (float[4, 4] y) {{
        m = Where(keys, zero, filler) {nodes_text} }}"""
    write("m.onnx", text, zero=f32(0), filler=f32(filler), flat=i64([2, 8]), square=i64([4, 4]))
    feed = {"x": normal(4, 4, scale=5), "keys": np.tri(4, k=-2, dtype=bool), "yes": np.array(True)}
    actual = run_rounded(rewritten("m.onnx")[0], **feed)["y"]
    np.testing.assert_allclose(actual, run_exact("m.onnx", **feed)["y"], atol=5e-3)


@pytest.mark.parametrize("filler", FILLERS)
@pytest.mark.parametrize("is_causal", [0, 1])
def test_the_attention_operator_gives_the_sources_rows(filler, is_causal):
    text = f"""g (float[4, 6, 16] x, float[4, 1, 6, 6] mask) => (float[4, 6, 16] y) {{
        q = MatMul(x, w) y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = {is_causal}>(q, x, x, mask) }}"""
    write("m.onnx", text, 23, w=normal(16, 16))
    feed = padded_feed(filler, cached=0)
    feed = {"x": feed["x"], "mask": feed["attn_mask"][:, None].repeat(6, axis=2)}
    actual = run_rounded(rewritten("m.onnx")[0], **feed)["y"]
    assert relative_l2(actual, ReferenceEvaluator("m.onnx").run(None, feed)[0]) < 0.01
