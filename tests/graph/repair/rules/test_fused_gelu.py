import numpy as np
import pytest

from modelgym_cli.cpu.model import CpuModel
from tests.support.foreign.fused import write_fused
from tests.support.graphs import normal, run_exact
from tests.support.repairs import assert_declined, assert_repaired, repaired

X, BIAS = normal(2, 3, 8, scale=3), normal(8, seed=1)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(
    "call", ["Gelu(x)", "BiasGelu(x, b)", "FastGelu(x)", "FastGelu(x, b)", "QuickGelu(x)", "QuickGelu<alpha = 1.0>(x)"]
)
def test_it_equals_the_source(call, opset):
    path = write_fused("m.onnx", f"g (float[n, s, 8] x) => (float[n, s, 8] y) {{ y = ms.{call} }}", opset, b=BIAS)
    assert_repaired(path, "fused-gelu", f"com.microsoft::{call.split('(')[0].split('<')[0]}", x=X)


def test_it_finds_fp16_past_other_fused_nodes_and_in_a_branch():
    text = """g (float16[n, s, 8] x, bool c) => (float16[n, s, 8] y) {
        a = ms.FusedMatMul(x, w)
        y = If(c) <then_branch = t () => (float16[n, s, 8] p) { p = ms.Gelu(a) },
                   else_branch = e () => (float16[n, s, 8] q) { q = Neg(a) }>
    }"""
    path = write_fused("m.onnx", text, w=np.eye(8, dtype=np.float16))
    assert_repaired(path, "fused-gelu", "com.microsoft::Gelu", atol=1e-2, x=X.astype(np.float16), c=np.array(True))


def test_bias_split_gelu_gates_the_left_half_by_the_right():
    # ONNX Runtime has this operator only for GPUs.
    path = write_fused("m.onnx", "g (float[n, s, 8] x) => (float[n, s, 4] y) { y = ms.BiasSplitGelu(x, b) }", b=BIAS)
    gelu = write_fused("gelu.onnx", "g (float[n, s, 4] x) => (float[n, s, 4] y) { y = ms.Gelu(x) }")
    left, right = np.split(X + BIAS, 2, axis=-1)
    actual = CpuModel.exact(repaired(path)[0]).run({"x": X})["y"]
    np.testing.assert_allclose(actual, left * run_exact(gelu, x=right)["y"], atol=1e-5)


def test_it_declines_a_split_of_unknown_size():
    text = "g (float[n, s, w] x, float[w] b) => (float[n, s, half] y) { y = ms.BiasSplitGelu(x, b) }"
    assert_declined(write_fused("m.onnx", text), "fused-gelu", "the size of its bias")
