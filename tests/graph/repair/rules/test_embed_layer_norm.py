import numpy as np
import pytest

from modelgym_cli.graph.source import Source
from tests.support.foreign.fused import encoder, write_fused
from tests.support.graphs import normal
from tests.support.repairs import assert_declined, assert_repaired

FEED = {
    "ids": np.int32([[3, 9, 0], [1, 1, 7]]),
    "types": np.int32([[0, 1, 1], [1, 0, 0]]),
    "mask": np.int32([[1, 1, 0], [0, 0, 1]]),
    "order": np.int32([[4, 2, 0]]),
}


def embedding(inputs):
    text = f"""g (int32[n, s] ids, int32[n, s] types, int32[n, s] mask, int32[1, s] order)
        => (float[n, s, 8] y, int32[n] lengths, float[n, s, 8] total) {{
        y, lengths, total = ms.EmbedLayerNormalization<epsilon = 0.1>({inputs})
    }}"""
    tables = {"words": normal(10, 8), "places": normal(5, 8, seed=1), "segments": normal(2, 8, seed=2)}
    return write_fused("m.onnx", text, gain=normal(8, seed=3), offset=normal(8, seed=4), **tables)


@pytest.mark.parametrize(
    "inputs",
    [
        "ids, types, words, places, segments, gain, offset, mask",
        'ids, "", words, places, "", gain, offset',
        'ids, types, words, places, segments, gain, offset, "", order',
    ],
)
def test_it_equals_the_source(inputs):
    assert_repaired(embedding(inputs), "embed-layer-norm", "com.microsoft::EmbedLayerNormalization", **FEED)


def test_it_declines_segments_with_no_table():
    assert_declined(embedding('ids, types, words, places, "", gain, offset'), "embed-layer-norm", "segment_embedding")


def test_the_tables_limit_the_inputs():
    encoder("m.onnx")
    signature = Source.open("m.onnx").signature
    assert [signature.value_ranges[name].high for name in ("input_ids", "types")] == [49, 1]
    assert signature.axis_limits["sequence"].max == 40
