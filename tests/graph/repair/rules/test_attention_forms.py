import pytest

from tests.support.foreign.definitions import attention
from tests.support.graphs import i64, normal, write
from tests.support.repairs import assert_declined, assert_repaired, repaired


@pytest.mark.parametrize(("attributes", "size"), [("<softcap = 2.0>", 16), ("", 8), ("<is_causal = 1>", 264)])
def test_a_refused_form_is_written_out(attributes, size):
    attention("m.onnx", attributes, size)
    assert_repaired("m.onnx", "attention-forms", "Attention", atol=1e-4, x=normal(3, 2, 8, size))


def test_the_cache_outputs_are_kept():
    text = """g (float[n, 4, 32] x, float[n, 2, 3, 16] past) => (float[n, 4, 32] y, float[n, 2, 7, 16] k) {
        y, k, v = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x, "", past, past) }"""
    path = write("m.onnx", text, opset=23)
    assert_repaired(path, "attention-forms", "Attention", x=normal(2, 4, 32), past=normal(2, 2, 3, 16))


def test_a_form_that_has_a_kernel_is_left():
    attention("m.onnx", "<is_causal = 1>", 64)
    assert not repaired("m.onnx")[1]


def test_two_kinds_of_cache_are_declined():
    text = """g (float[1, 2, 4, 8] x) => (float[1, 2, 4, 8] y) { y = Attention(x, x, x, "", x, x, lengths) }"""
    assert_declined(write("m.onnx", text, opset=24, lengths=i64([3])), "attention-forms", "both past_key and")
