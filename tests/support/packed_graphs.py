"""A tiny encoder written twice by hand, padded and packed, with first-token, mean and per-token outputs."""

import numpy as np

from modelgym_cli import ShapeProfile
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.packing import POSITIONS, TOKENS, PackedRunner
from tests.support import graphs
from tests.support.graphs import f32, i64, normal

ROW_LENGTH = 32
_WIDTH = 16

# It takes `positions`, and `visible`, which says which tokens each token may attend to.
_LAYER = """
    words = Gather(table, input_ids)
    places = Gather(position_table, positions)
    h = Add(words, places)
    q = MatMul(h, wq)
    {scores}
    additive = Where(visible, zero, hidden_score)
    masked = Add(scores, additive)
    p = Softmax<axis = -1>(masked)
    {mixed}
    encoded = Add(mixed, h)
"""
_MATMULS = {"scores": "ht = Transpose<perm = [0, 2, 1]>(h) scores = MatMul(q, ht)", "mixed": "mixed = MatMul(p, h)"}
# The same as sums of products, since TensorRT-RTX's fused attention is not exact in fp32 even without TF32.
_SUMS = {
    "scores": """queries = Unsqueeze(q, axis_two) keys = Unsqueeze(h, axis_one) products = Mul(queries, keys)
        scores = ReduceSum<keepdims = 0>(products, axis_three)""",
    "mixed": """shares = Unsqueeze(p, axis_three) weighted = Mul(shares, keys)
        mixed = ReduceSum<keepdims = 0>(weighted, axis_two)""",
}
# It takes `by_text`, [texts, tokens, width], and `is_real`, [texts, tokens].
_HEAD = """
    first = Gather<axis = 1>(by_text, index_zero)
    real = Cast<to = 1>(is_real)
    column = Unsqueeze(real, axis_two)
    kept = Mul(by_text, column)
    total = ReduceSum<keepdims = 0>(kept, axis_one)
    count = ReduceSum<keepdims = 0>(column, axis_one)
    mean = Div(total, count)
"""


def _weights(hidden_score=-1e4):
    return {
        "table": normal(100, _WIDTH),
        "position_table": normal(ROW_LENGTH, _WIDTH, seed=1),
        "wq": normal(_WIDTH, _WIDTH, seed=2, scale=0.02),
        "zero": f32(0),
        "hidden_score": f32(hidden_score),
        "index_zero": i64(0),
        "axis_one": i64([1]),
        "axis_two": i64([2]),
        "axis_three": i64([3]),
    }


def padded(path):
    text = f"""padded (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask)
        => (float[batch, sequence, {_WIDTH}] by_text, float[batch, {_WIDTH}] first, float[batch, {_WIDTH}] mean) {{
        shape = Shape(input_ids)
        length = Gather(shape, one)
        positions = Range(index_zero, length, one)
        is_real = Cast<to = 9>(attention_mask)
        visible = Unsqueeze(is_real, axis_one)
        {_LAYER.format(**_MATMULS)}
        by_text = Identity(encoded)
        {_HEAD}
    }}"""
    return graphs.write(path, text, one=i64(1), **_weights())


def packed(path, leak=0.0):
    """With `leak`, a token gives another text's tokens that share of the attention that it would give its own."""
    rows = f"rows, {ROW_LENGTH}"
    text = f"""packed (int64[{rows}] input_ids, int64[{rows}] "attention_mask.segments", int32[{rows}] "{POSITIONS}",
        int32[texts, {ROW_LENGTH}] "{TOKENS}")
        => (float[{rows}, {_WIDTH}] "by_text.packed", float[texts, {_WIDTH}] first, float[texts, {_WIDTH}] mean) {{
        positions = Identity("{POSITIONS}")
        of_query = Unsqueeze("attention_mask.segments", axis_two)
        of_key = Unsqueeze("attention_mask.segments", axis_one)
        visible = Equal(of_query, of_key)
        {_LAYER.format(**_SUMS)}
        "by_text.packed" = Identity(encoded)
        flat = Reshape(encoded, flat_shape)
        is_real = GreaterOrEqual("{TOKENS}", no_offset)
        indices = Max("{TOKENS}", no_offset)
        by_text = Gather(flat, indices)
        {_HEAD}
    }}"""
    weights = _weights(np.log(leak)) if leak else _weights()
    return graphs.write(path, text, flat_shape=i64([-1, _WIDTH]), no_offset=np.int32(0), **weights)


def profiles(max_rows, ladder=()):
    """Return the packed graph's general profile, and one for each exact number of rows."""

    def profile(least, most):
        names = ("input_ids", "attention_mask.segments", POSITIONS)
        sizes = dict.fromkeys(names, (least, most, most)) | {TOKENS: (1, most, most * ROW_LENGTH // 8)}
        return {name: ShapeProfile(name, *((size, ROW_LENGTH) for size in each)) for name, each in sizes.items()}

    return [profile(1, max_rows), *(profile(rows, rows) for rows in ladder)]


def runner(profiles=None, leak=0.0):
    """Return the packed graph on the CPU, with the padded one's tensors."""
    return PackedRunner(CpuModel.exact(Source.open(packed("packed.onnx", leak)).model), profiles)


def assert_matches_padded(actual, feed, atol=1e-5):
    """Compare with the padded graph, whose per-token output is taken to be 0 under the padding."""
    expected = graphs.run_exact(padded("padded.onnx"), **feed)
    expected["by_text"] = expected["by_text"] * feed["attention_mask"][..., None]
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=atol, err_msg=name)
    assert not actual["by_text"][feed["attention_mask"] == 0].any()
