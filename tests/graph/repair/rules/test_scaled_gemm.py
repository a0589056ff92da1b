import pytest

from tests.support.graphs import normal, write
from tests.support.repairs import assert_repaired, repaired


def gemm(factors, inputs):
    text = f"g (float[6, n] x) => (float[n, 5] y) {{ y = Gemm<transA = 1, transB = 1, {factors}>({inputs}) }}"
    return write("m.onnx", text, w=normal(5, 6), b=normal(5))


@pytest.mark.parametrize(
    ("factors", "inputs"),
    [("alpha = 0.3", "x, w"), ("alpha = 0.3", "x, w, b"), ("beta = 1.7", "x, w, b"), ("beta = 0.0", "x, w, b")],
)
def test_it_equals_the_source(factors, inputs):
    model = assert_repaired(gemm(factors, inputs), "scaled-gemm", None, x=normal(6, 3, seed=1))
    assert not any({"alpha", "beta"} & node.attributes.keys() for node in model.graph)


@pytest.mark.parametrize(("factors", "inputs"), [("alpha = 1.0", "x, w, b"), ("beta = 0.0", "x, w")])
def test_a_gemm_that_scales_nothing_is_left(factors, inputs):
    assert not repaired(gemm(factors, inputs))[1]
