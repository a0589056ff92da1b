import numpy as np
import pytest

from tests.support.graphs import normal, write
from tests.support.repairs import assert_declined, assert_repaired, repaired

RULE = "recurrent-in-branch"
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def branch(path, op, outputs, direction="forward", more="", after=""):
    ways = 1 + (direction == "bidirectional")
    text = f"""g (float[steps, n, 4] x, bool flag, int32[n] lengths) => (float[k, n, 4] y) {{
        y = If(flag) <else_branch = e () => (float[k, n, 4] q) {{ q = Neg(x) }},
            then_branch = t () => (float[k, n, 4] p) {{
                {outputs} = {op}<hidden_size = 4, direction = "{direction}">(x, w, w{more})
                {after}
            }}>
    }}"""
    return write(path / "m.onnx", text, w=normal(ways, 4 * GATES[op], 4, scale=0.5))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "outputs", "after"),
    [("LSTM", "all, h, c", "p = Sub(h, c)"), ("LSTM", "all, h, p", ""), ("GRU", "all, p", ""), ("RNN", "all, p", "")],
)
def test_it_equals_the_source_and_reads_the_steps(tmp_path, direction, op, outputs, after):
    feed = {"x": normal(3, 2, 4), "flag": np.array(True), "lengths": np.int32([3, 3])}
    model = assert_repaired(branch(tmp_path, op, outputs, direction, after=after), RULE, None, **feed)
    [layer] = [node for node in model.graph.all_nodes() if node.op_type == op]
    assert layer.outputs[0].uses()


def test_a_layer_whose_steps_are_read_is_left_alone(tmp_path):
    assert not repaired(branch(tmp_path, "GRU", "all", after="p = ReduceMax<axes = [1], keepdims = 0>(all)"))[1]


def test_it_declines_sequence_lens(tmp_path):
    assert_declined(branch(tmp_path, "GRU", "all, p", more=', "", lengths'), RULE, "sequence_lens")
