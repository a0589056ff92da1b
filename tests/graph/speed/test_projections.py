from modelgym_cli.graph.speed.context import PROTECTED
from modelgym_cli.graph.speed.projections import merge_projections
from tests.graph.speed.checks import after_pass, operators
from tests.support.graphs import normal, write


def projections():
    """Three layers that differ in width, in layout and in having a bias."""
    text = """g (float[batch, 8] x) => (float[batch, 8] q, float[batch, 4] k, float[batch, 4] v) {
        q = MatMul(x, wq)
        k = Gemm<transB = 1>(x, wk, bk)
        v = Gemm(x, wv)
    }"""
    return write("m.onnx", text, wq=normal(8, 8), wk=normal(4, 8, seed=1), bk=normal(4), wv=normal(8, 4, seed=2))


def test_three_layers_on_one_input_are_merged():
    assert operators(after_pass(merge_projections, projections(), {"x": normal(3, 8)})) == ["Gemm", "Split"]


def test_a_protected_layer_is_declined():
    context = after_pass(merge_projections, projections(), protected=["node_k"])
    assert operators(context) == ["MatMul", "Gemm", "Gemm"]
    assert context.declined == {PROTECTED: 1}
