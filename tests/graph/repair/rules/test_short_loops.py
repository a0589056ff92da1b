import numpy as np
import pytest

from tests.support.foreign.forms import GRAPHS
from tests.support.graphs import f32, i64, normal, write
from tests.support.repairs import assert_declined, assert_repaired, repaired

NUMBERS = {"three": i64(3), "many": i64(999), "one": i64(1), "axis": i64([0]), "yes": np.array(True), "zero": f32(0)}
GROWS = "next = Concat<axis = 0>(h, x)"


def loop(path, step=GROWS, again="Identity(c)", controls="three, yes", before=""):
    text = f"""g (float[n] x, int64 count) => (float[m] y, float[trips] sums) {{
        {before}
        y, sums = Loop({controls}, x) <body = b (int64 i, bool c, float[k] h)
            => (bool again, float[j] next, float sum) {{
            {step}
            sum = ReduceSum<keepdims = 0>(next)
            again = {again}
        }}>
    }}"""
    return write(path / "m.onnx", text, 13, **NUMBERS)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"controls": 'three, ""', "step": "two = Constant<value = float {2}>() next = Mul(h, two)"},
        {"controls": "many, yes", "again": "Less(i, three)"},
        {"controls": 'many, ""', "again": "Less(i, one)"},
        {"controls": '"", yes', "again": "Less(i, one)"},
        {"step": "k1 = Add(i, one) end = Unsqueeze(k1, axis) next = Slice(x, axis, end)"},
        {
            "before": "r = Relu(x) s = SequenceConstruct(x, r) length = SequenceLength(s)",
            "controls": "length, yes",
            "step": "item = SequenceAt(s, i) next = Add(h, item)",
        },
        {
            "step": """first = Less(i, one) picked = If(first) <
                then_branch = t () => (float[p] u) { u = Neg(h) }, else_branch = e () => (float[p] v) { v = Abs(h) }>
                next = Concat<axis = 0>(h, picked)"""
        },
        {
            "step": """inner = Loop(three, yes, h) <body = d (int64 i2, bool c2, float[p] h2)
                => (bool a2, float[q] n2) {
                a2 = Identity(c2) n2 = Concat<axis = 0>(h2, x) }> next = Concat<axis = 0>(inner, h)"""
        },
    ],
)
def test_it_equals_the_source(tmp_path, form):
    assert_repaired(loop(tmp_path, **form), "short-loops", "Loop", x=normal(4), count=i64(2))


def test_a_carried_sequence_goes_too(tmp_path):
    GRAPHS["short-loops"](tmp_path / "m.onnx")
    model = assert_repaired(tmp_path / "m.onnx", "short-loops", "SequenceInsert", x=normal(2, 8))
    assert len({node.inputs[1] for node in model.graph if node.op_type == "MatMul"}) == 1


def test_a_loop_that_tensorrt_takes_is_left_alone(tmp_path):
    assert not repaired(loop(tmp_path, "next = Tanh(h)"))[1]


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"controls": "count, yes"}, "not constant"),
        ({"controls": "many, yes"}, "more than 256"),
        ({"again": "Less(sum, zero)"}, "depends on the data"),
        ({"controls": 'three, ""', "again": "Less(sum, zero)"}, "depends on the data"),
    ],
)
def test_it_declines(tmp_path, form, reason):
    assert_declined(loop(tmp_path, **form), "short-loops", reason)
