import numpy as np
import pytest

from tests.support.graphs import i64, normal, write
from tests.support.repairs import assert_declined, assert_repaired

NUMBERS = {"one": i64(1), "three": i64(3), "back": i64(-2), "lengths": i64([2, 1, 4])}


def graph(path, body, result="float[a, b]", opset=13):
    text = f"g (float[n, 7] x, int64 i, bool flag) => ({result} y) {{ {body} }}"
    return write(path / "m.onnx", text, opset, **NUMBERS)


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ("s = SplitToSequence<axis = 1>(x, three) y = SequenceAt(s, back)", "float[a, b]"),
        (
            "s = SplitToSequence<axis = -1>(x, lengths) t = SequenceErase(s) y = ConcatFromSequence<axis = 1>(t)",
            "float[a, b]",
        ),
        (
            "s = SplitToSequence<axis = 1, keepdims = 0>(x) y = ConcatFromSequence<axis = 0, new_axis = 1>(s)",
            "float[a, b]",
        ),
        ("s = SplitToSequence<axis = 1>(x) y = SequenceAt(s, i)", "float[a, b]"),
        ("s = SplitToSequence<axis = 1>(x, three) y = SequenceLength(s)", "int64"),
        (
            "s = SplitToSequence<axis = 1>(x, three) k = SequenceLength(s) p = Sub(k, one) y = SequenceAt(s, p)",
            "float[a, b]",
        ),
        (
            """e = SequenceEmpty() r = Relu(x) m = Neg(x) s = SequenceInsert(e, x) t = SequenceInsert(s, r, one)
            u = SequenceInsert(t, m, back) v = SequenceErase(u, one)
            y = ConcatFromSequence<axis = -1, new_axis = 1>(v)""",
            "float[a, b, c]",
        ),
        (
            """s = SplitToSequence<axis = 1>(x, three) y = If(flag) <
                then_branch = t () => (float[a, b] p) { p = SequenceAt(s, one) },
                else_branch = e () => (float[a, b] q) { both = SequenceConstruct(x, x) q = SequenceAt(both, one) }>""",
            "float[a, b]",
        ),
    ],
)
def test_it_equals_the_source(tmp_path, body, result):
    feed = {"x": normal(2, 7), "i": i64(-3), "flag": np.array(True)}
    model = assert_repaired(graph(tmp_path, body, result), "sequences", "SplitToSequence", **feed)
    assert not any("Sequence" in node.op_type for node in model.graph.all_nodes())


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("s = SplitToSequence(x) y = ConcatFromSequence<axis = 1>(s)", "not fixed"),
        ("s = SplitToSequence<axis = 1>(x, three) y = SequenceAt(s, i)", "differ in shape"),
        ("s = SequenceConstruct(x, x) t = SequenceErase(s, i) y = SequenceAt(t, one)", "not constant"),
        ("s = SequenceConstruct(x, x) y = SequenceAt(s, three)", "position 3 of a sequence of 2"),
    ],
)
def test_it_declines(tmp_path, body, reason):
    assert_declined(graph(tmp_path, body), "sequences", reason)
