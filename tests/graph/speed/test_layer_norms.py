import pytest

from modelgym_cli.graph.speed.layer_norms import fuse_layer_norms
from tests.graph.speed.checks import after_pass, operators
from tests.support.graphs import f32, normal, write

FEED = {"x": normal(2, 8, 8)}


def written_norm(axis=-1, exponent=2, opset=17):
    text = f"""g (float[batch, 8, 8] x) => (float[batch, 8, 8] y) {{
        mean = ReduceMean<axes = [{axis}]>(x)
        centred = Sub(x, mean)
        squares = Pow(centred, exponent)
        variance = ReduceMean<axes = [{axis}]>(squares)
        padded = Add(variance, epsilon)
        deviation = Sqrt(padded)
        normalized = Div(centred, deviation)
        scaled = Mul(normalized, gain)
        y = Add(offset, scaled)
    }}"""
    weights = {"gain": normal(8), "offset": normal(8, seed=1)}
    return write("m.onnx", text, opset, exponent=f32(exponent), epsilon=f32(0.1), **weights)


@pytest.mark.parametrize("axis", [-1, 2])
def test_the_operator_takes_the_last_nodes_name(axis):
    context = after_pass(fuse_layer_norms, written_norm(axis), FEED)
    assert operators(context) == ["LayerNormalization"]
    assert context.graph[0].name == "node_y"


@pytest.mark.parametrize("change", [{"axis": 1}, {"exponent": 4}])
def test_another_function_is_left(change):
    context = after_pass(fuse_layer_norms, written_norm(**change), FEED)
    assert context.applied == 0
    assert not context.declined


def test_an_opset_without_the_operator_is_declined():
    context = after_pass(fuse_layer_norms, written_norm(opset=14), FEED)
    assert context.declined == {"the graph's opset is below 17": 1}
