from itertools import product

import pytest

from tests.support.foreign.fused import write_fused
from tests.support.graphs import normal
from tests.support.repairs import assert_declined, assert_repaired

GONE = "com.microsoft::FusedMatMul"


@pytest.mark.parametrize("flags", list(product((0, 1), repeat=4)), ids=str)
def test_it_equals_the_source_where_the_file_gives_no_ranks(flags):
    attributes = "transA = {}, transB = {}, transBatchA = {}, transBatchB = {}".format(*flags)
    text = f"""g (float[n, n, n, n] x, float[n, n, n, n] z) => (float[n, n, n, n] y) {{
        a = ms.Gelu(x)
        b = ms.FusedMatMul<{attributes}>(a, z)
        y = ms.FusedMatMul<{attributes}, alpha = 0.25>(z, b)
    }}"""
    feed = {"x": normal(3, 3, 3, 3), "z": normal(3, 3, 3, 3, seed=1)}
    assert_repaired(write_fused("m.onnx", text), "fused-matmul", GONE, **feed)


def test_a_vector_is_not_transposed():
    text = "g (float[4] x) => (float[3] y) { y = ms.FusedMatMul<transA = 1, transB = 1>(x, w) }"
    assert_repaired(write_fused("m.onnx", text, w=normal(3, 4)), "fused-matmul", GONE, x=normal(4))


def test_it_declines_to_transpose_a_tensor_of_unknown_rank():
    text = "g (float[4, 4] x) => (float[4, 4] y) { a = custom.Plugin(x) y = ms.FusedMatMul<transA = 1>(a, x) }"
    assert_declined(write_fused("m.onnx", text), "fused-matmul", "the rank of 'a' is not known")
