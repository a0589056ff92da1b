import pytest

from modelgym_cli.graph.speed.patterns import constant, match, op, tensor
from tests.graph.speed.checks import normalized
from tests.support.graphs import normal, write

X = tensor()
SILU = op("Mul", X, op("Sigmoid", X), commutes=True)


def output_of(nodes):
    text = f"g (float[4] a, float[4] b) => (float[4] y) {{ {nodes} }}"
    return normalized(write("m.onnx", text, w=normal(4))).graph.outputs[0]


@pytest.mark.parametrize("operands", ["a, s", "s, a"])
def test_a_formula_matches_in_either_order_where_it_commutes(operands):
    found = match(SILU, output_of(f"s = Sigmoid(a) y = Mul({operands})"))
    assert found[X].name == "a"
    assert {node.name for node in found.nodes()} == {"node_s", "node_y"}


def test_a_name_that_is_used_twice_must_be_one_tensor():
    assert match(SILU, output_of("s = Sigmoid(a) y = Mul(b, s)")) is None


def test_a_constant_must_be_where_the_formula_has_it():
    shifted = op("Sub", X, constant())
    assert match(shifted, output_of("y = Sub(a, w)")) is not None
    assert match(shifted, output_of("y = Sub(w, a)")) is None
