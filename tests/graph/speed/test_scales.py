import pytest

from modelgym_cli.graph.analysis.folding import LEAVES_FP16_RANGE
from tests.graph.speed.checks import optimized, optimized_transformer
from tests.support.graphs import f32, normal, write


def attention(scale=0.5, between="Identity", weight_size=1):
    """The scores are an output too."""
    text = f"""g (float[batch, 5, 8] x) => (float[batch, 5, 5] scores, float[batch, 5, 8] y) {{
        raw = MatMul(x, w)
        placed = {between}(raw)
        q = Mul(placed, scale)
        t = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(q, t)
        p = Softmax(scores)
        y = MatMul(p, x)
    }}"""
    path = write("m.onnx", text, w=normal(8, 8, scale=weight_size), scale=f32(scale))
    return optimized(path, {"x": normal(2, 5, 8)})


@pytest.mark.parametrize("scale", ["Mul", "Div", "both"])
def test_each_way_of_scaling_is_folded(scale):
    result = optimized_transformer(scale=scale)
    assert result.applied["attention-scale"] == 2
    assert not result.operators.keys() & {"Mul", "Div"}


def test_scores_that_are_an_output_keep_their_name():
    result = attention()
    assert result.applied["attention-scale"] == 1
    assert result.model.graph.outputs[0].name == "scores"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"between": "Sin"}, "the queries do not come straight from a layer with constant weights"),
        ({"scale": 1e-3}, "the scale is too far from 1 to store in the weights"),
        ({"scale": 0.01, "weight_size": 1e-3}, LEAVES_FP16_RANGE),
    ],
)
def test_a_scale_that_cannot_be_folded_is_declined(change, reason):
    result = attention(**change)
    assert "attention-scale" not in result.applied
    assert result.declined["attention-scale"] == {reason: 1}
