"""A one-layer text encoder whose parts can be swapped, for the tests of packing."""

import numpy as np

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.packing import pack
from modelgym_cli.tensors.packing import PackedRunner
from tests.support.graphs import f32, i64, normal, write

WIDTH = 32
LEARNED = "places = Gather(position_table, count) \n x = Add(words, places)"
ADDED_MASK = "masked = Add(scores, additive)"
# Each head's nodes, and the shape of its output.
HEADS = {
    "tokens": ("y = MatMul(h, w)", f"batch, sequence, {WIDTH}"),
    "first": ("first = Gather<axis = 1>(h, zero) \n y = MatMul(first, w)", f"batch, {WIDTH}"),
    "sliced": ("first = Slice(h, axis0, axis1, axis1) \n y = Squeeze(first, axis1)", f"batch, {WIDTH}"),
    "mean": (
        """kept = Mul(h, column)
        total = ReduceSum<keepdims = 0>(kept, axis1)
        tokens = ReduceSum<keepdims = 0>(column, axis1)
        y = Div(total, tokens)""",
        f"batch, {WIDTH}",
    ),
    "sum under a widened mask": (
        """full = Shape(h)
        wide = Expand(column, full)
        kept = Mul(wide, h)
        y = ReduceSum(kept, axis1)""",
        f"batch, 1, {WIDTH}",
    ),
    "sum weighted by position": (
        """place = Cast<to = 1>(query_places)
        weights = Mul(column, place)
        kept = Mul(h, weights)
        total = ReduceSum<keepdims = 0>(kept, axis1)
        y = Div(total, filler)""",
        f"batch, {WIDTH}",
    ),
    "max": (
        """is_real = Cast<to = 9>(column)
        kept = Where(is_real, h, filler)
        y = ReduceMax<axes = [1], keepdims = 0>(kept)""",
        f"batch, {WIDTH}",
    ),
    "last": (
        """tokens = ReduceSum<keepdims = 1>(attention_mask, axis1)
        last = Sub(tokens, one_index)
        y = GatherND<batch_dims = 1>(h, last)""",
        f"batch, {WIDTH}",
    ),
    "masked tokens": ("y = Mul(h, column)", f"batch, sequence, {WIDTH}"),
}


def text_encoder(
    path="m.onnx", *, embed=LEARNED, masking=ADDED_MASK, head=HEADS["tokens"], inputs="", outputs="", mask_type="int64"
):
    """Save it. `embed` makes `x` from `words`, `masking` makes `masked` from `scores`, and `head` makes `y`."""
    nodes, shape = head
    return write(
        path,
        f"""encoder (int64[batch, sequence] input_ids, {mask_type}[batch, sequence] attention_mask {inputs})
            => (float[{shape}] y {outputs}) {{
            shape = Shape(input_ids)
            length = Gather(shape, one_index)
            count = Range(zero, length, one_index)
            query_places = Unsqueeze(count, axis1)
            offset = Sub(query_places, count)
            distance = Abs(offset)
            keep = Cast<to = 1>(attention_mask)
            column = Unsqueeze(keep, axis2)
            keys = Unsqueeze(keep, axis1)
            drop = Sub(one, keys)
            additive = Mul(drop, filler)
            words = Gather(word_table, input_ids)
            {embed}
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            v = MatMul(x, wv)
            kt = Transpose<perm = [0, 2, 1]>(k)
            scores = MatMul(q, kt)
            {masking}
            p = Softmax<axis = -1>(masked)
            mixed = MatMul(p, v)
            projected = MatMul(mixed, wo)
            summed = Add(projected, x)
            h = LayerNormalization<axis = -1>(summed, gamma)
            {nodes}
        }}""",
        word_table=normal(20, WIDTH),
        position_table=normal(64, WIDTH, seed=1),
        bias_table=normal(64, seed=2),
        kernel=normal(WIDTH, WIDTH, 3, seed=3, scale=0.1),
        **{name: normal(WIDTH, WIDTH, seed=4 + n, scale=0.1) for n, name in enumerate(["wq", "wk", "wv", "wo", "w"])},
        gamma=np.ones(WIDTH, np.float32),
        one=f32(1),
        filler=f32(-10000),
        zero=i64(0),
        one_index=i64(1),
        reach=i64(2),
        axis0=i64([0]),
        axis1=i64([1]),
        axis2=i64([2]),
    )


def texts(lengths, specs, vocabulary=20):
    """Return random texts of these lengths, with two token types where the model has them."""
    rng = np.random.default_rng(7)
    shape = (len(lengths), max(lengths))
    feed = {
        "input_ids": rng.integers(0, vocabulary, shape),
        "attention_mask": i64(np.arange(shape[1]) < np.array(lengths)[:, None]),
        "token_type_ids": rng.integers(0, 2, shape),
    }
    return {spec.name: feed[spec.name] for spec in specs}


def assert_same_as_each_text_alone(path, length=24):
    """Pack the model, and compare its results with the source's on unpadded texts. Return the packed source."""
    source = Source.open(path)
    packed = pack(source, length)
    lengths = [5, length, 1, 11, 3, 7, 2, 13]
    feed = texts(lengths, source.signature.inputs)
    actual = PackedRunner(CpuModel(packed.model)).run(feed)
    reference = CpuModel(source.model)
    for row, tokens in enumerate(lengths):
        alone = reference.run({name: array[row : row + 1, :tokens] for name, array in feed.items()})
        for name, expected in alone.items():
            got = actual[name][row, : expected.shape[1]]
            np.testing.assert_allclose(got, expected[0], atol=2e-5, rtol=1e-4, err_msg=f"{name}, text {row}")
    return packed
