import pytest

from modelgym_cli.graph.analysis.attention import find_attention
from modelgym_cli.graph.source import Source
from tests.support.attention_graphs import PLAIN, transformer
from tests.support.graphs import normal, write


def test_each_block_is_found_with_its_scale_and_its_mask():
    first, second = find_attention(Source.open(transformer("m.onnx", 0, **PLAIN)).model.graph)
    assert first.scores.name == "node_raw0"
    assert [step.op_type for step in first.steps] == ["Mul", "Add"]
    assert [step.inputs[index].name for step, index in first.operands()] == ["by_Mul", "mask"]
    assert second.softmax.name == "node_p1"


@pytest.mark.parametrize(("keys", "values", "count"), [("x", "x", 1), ("w", "x", 0), ("x", "w", 0)])
def test_both_matmuls_must_be_of_activations(keys, values, count):
    text = f"""g (float[8, 8] x) => (float[8, 8] y) {{
        scores = MatMul(x, {keys})
        p = Softmax(scores)
        y = MatMul(p, {values})
    }}"""
    assert len(find_attention(Source.open(write("m.onnx", text, w=normal(8, 8))).model.graph)) == count
