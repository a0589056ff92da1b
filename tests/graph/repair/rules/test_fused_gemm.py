import pytest

from modelgym_cli.graph.repair.activations import PARAMETERS
from tests.support.foreign.fused import write_fused
from tests.support.graphs import normal
from tests.support.repairs import assert_declined, assert_repaired


def gemm(activation):
    numbers = "".join(f", activation_{name} = {0.7 + n}" for n, name in enumerate(PARAMETERS.get(activation, ())))
    text = f"""g (float[6, n] x) => (float[n, 5] y) {{
        y = ms.FusedGemm<transA = 1, transB = 1, alpha = 0.5, beta = 2.0,
            activation = "{activation}" {numbers}>(x, w, b)
    }}"""
    return write_fused("m.onnx", text, w=normal(5, 6), b=normal(5))


@pytest.mark.parametrize("activation", sorted(PARAMETERS.keys() - {"", "Clip", "HardSwish", "Silu"}))
def test_it_equals_the_source(activation):
    assert_repaired(gemm(activation), "fused-gemm", "com.microsoft::FusedGemm", x=normal(6, 3, seed=1))


def test_it_declines_an_unknown_activation():
    assert_declined(gemm("Cos"), "fused-gemm", "its activation is Cos")
