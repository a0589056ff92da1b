import numpy as np
import pytest

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.errors import InputError
from modelgym_cli.graph.edits.cutting import cut_before
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.edits import ModelEdits
from tests.support.graphs import normal, run_exact, write

# The branches share the name `t` with each other and with a later tensor.
NESTED = """g (float[n, 4] x, float[n, 4] past, bool[1] cached, int64 rate) => (float[n, 4] y, float[n, 4] other) {
    other = Abs(x)
    fresh = Not(cached)
    chosen = If(fresh) <
        then_branch = a () => (float[n, 4] t) { t = Relu(other) },
        else_branch = b () => (float[n, 4] inner) {
            wide = Constant <value = int64 {16000}> ()
            is_wide = Equal(rate, wide)
            inner = If(is_wide) <
                then_branch = c () => (float[n, 4] t) { t = Add(x, past) },
                else_branch = d () => (float[n, 4] t) { t = Sub(x, past) }>
        }>
    t = Neg(chosen)
    y = Exp(t)
}"""


def edited(**edits):
    return Source.open(write("m.onnx", NESTED)).edited(ModelEdits(**edits))


@pytest.mark.parametrize(
    ("freeze", "inputs", "ifs"),
    [
        ({"cached": False}, ["x"], 0),
        ({"cached": True}, ["x", "past", "rate"], 1),
        ({"rate": 8000}, ["x", "past", "cached"], 1),
        ({"cached": True, "rate": 16000}, ["x", "past"], 0),
    ],
)
def test_a_frozen_model_gives_what_the_file_does_at_those_values(freeze, inputs, ifs):
    source = edited(freeze=freeze)
    assert [spec.name for spec in source.signature.inputs] == inputs
    assert sum(node.op_type == "If" for node in source.model.graph.all_nodes()) == ifs
    feed = {
        "x": normal(2, 4),
        "past": normal(2, 4) + 1,
        "cached": np.array([freeze.get("cached", True)]),
        "rate": np.array(freeze.get("rate", 16000)),
    }
    actual = CpuModel.exact(source.model).run(source.removed.taken_from(feed))
    np.testing.assert_equal(actual, run_exact("m.onnx", **feed))


def test_a_cut_replaces_only_the_outputs_that_follow_it():
    assert [spec.name for spec in edited(cut_at="chosen").signature.outputs] == ["other", "chosen"]


def test_a_cut_before_an_if_drops_what_only_its_branches_read():
    signature = edited(cut_at="other").signature
    assert [spec.name for spec in signature.inputs + signature.outputs] == ["x", "other"]


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({"cut_at": "Chosen"}, "Did you mean 'chosen'"),
        ({"cut_at": "node_chosen"}, "Its outputs: chosen"),
        ({"cut_at": "inner"}, "inside an If"),
        ({"cut_at": "x"}, "an input or a constant"),
        ({"cut_at": "fresh", "freeze": {"cached": True}}, "no such tensor"),
        ({"freeze": {"cache": 1}}, "Did you mean 'cached'"),
        ({"freeze": {"cached": 2}}, "true or false"),
        ({"freeze": {"rate": 1.5}}, "numbers of that type"),
        ({"freeze": {"rate": 2**70}}, "numbers of that type"),
        ({"freeze": {"rate": [1, 2]}}, "Give one value"),
        ({"freeze": {"past": 0}}, "fixed shape"),
    ],
)
def test_wrong_edits_are_refused(edits, expected):
    with pytest.raises(InputError, match=expected):
        edited(**edits)


def test_a_wide_cut_is_moved_up_and_keeps_the_outputs_beside_it():
    text = """g (float[4, 4] x) => (int64[2, m] y, float[4, 4] kept) {
        scores = MatMul(x, x)
        kept = Relu(scores)
        a, b, c, d = Split(scores)
        y = custom.Choose(a, b, c, d)
    }"""
    model = Source.open(write("m.onnx", text)).model
    normalize(model)
    assert cut_before(model, [model.graph.node("node_y")]) == ["scores", "kept"]
    assert cut_before(model, [model.graph.node("node_scores")]) == []


@pytest.mark.parametrize(("step", "expected"), [("Sign(a)", ["a"]), ("MatMul(a, a)", ["a", "b"])])
def test_a_cut_leaves_out_a_tensor_that_is_cheap_to_make_from_another(step, expected):
    text = f"g (float[4, 4] x) => (float[4, 4] y) {{ a = Relu(x) b = {step} y = custom.Choose(a, b) }}"
    model = Source.open(write("m.onnx", text)).model
    normalize(model)
    assert cut_before(model, [model.graph.node("node_y")]) == expected
