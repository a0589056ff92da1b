import pytest

from modelgym_cli.graph.speed.gelu import fuse_gelus
from tests.graph.speed.checks import after_pass, optimized_transformer
from tests.support.attention_graphs import PLAIN, transformer


@pytest.mark.parametrize(("style", "approximation"), [("erf", "none"), ("tanh", "tanh")])
def test_each_form_keeps_its_approximation(style, approximation):
    gelus = optimized_transformer(gelu=style).nodes("Gelu")
    assert [node.attributes.get_string("approximate") for node in gelus] == [approximation, approximation]


def test_a_curve_that_is_only_nearly_gelu_is_left():
    result = optimized_transformer(gelu="near miss")
    assert "gelu" not in result.applied
    assert "gelu" not in result.declined


def test_a_graph_whose_opset_was_not_raised_is_declined():
    context = after_pass(fuse_gelus, transformer("m.onnx", 0, **PLAIN))
    assert context.applied == 0
    assert context.declined == {"the graph cannot be raised to opset 20": 2}
