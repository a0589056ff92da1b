import pytest

from modelgym_cli.graph.speed.one_token import pick_token_early
from modelgym_cli.graph.speed.pipeline import nodes_on_one_token
from tests.graph.speed.checks import after_pass, normalized, optimized_transformer
from tests.support.attention_graphs import PLAIN, transformer
from tests.support.graphs import i64, normal, write


@pytest.mark.parametrize("head", ["first", "last", "first and inner"])
def test_the_end_of_the_last_layer_runs_on_the_token_that_is_read(head):
    assert optimized_transformer(head=head).applied["one-token"] == 1


def test_a_model_that_picks_no_token_is_not_reported():
    result = optimized_transformer(head="all")
    assert "one-token" not in result.applied
    assert "one-token" not in result.declined


def test_a_layer_whose_other_tokens_are_read_is_declined():
    text = """g (float[batch, 5, 8] x) => (float[batch, 8] first, float[batch, 5, 8] hidden) {
        projected = MatMul(x, w)
        hidden = Relu(projected)
        first = Gather<axis = 1>(hidden, zero)
    }"""
    context = after_pass(pick_token_early, write("m.onnx", text, w=normal(8, 8), zero=i64(0)), {"x": normal(2, 5, 8)})
    assert context.applied == 0
    assert context.declined == {"other tokens of the last layer are read too": 1}


def test_the_nodes_that_will_run_on_one_token_are_found_without_a_change():
    model = normalized(transformer("m.onnx", 0, **PLAIN))
    before = str(model)
    names = nodes_on_one_token(model)
    assert names >= {"node_out1", "node_down1"}
    assert not names & {"node_down0", "node_v1"}
    assert str(model) == before
