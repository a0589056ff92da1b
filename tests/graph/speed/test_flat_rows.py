from modelgym_cli.graph.speed.flat_rows import flatten_rows
from tests.graph.speed.checks import after_pass
from tests.support.graphs import normal, write


def residual(other_batch):
    text = f"""g (float[a, 5, 8] x, float[{other_batch}, 5, 8] other) => (float[c, 5, 8] y) {{
        projected = MatMul(x, w)
        y = Add(projected, other)
    }}"""
    return write("m.onnx", text, w=normal(8, 8))


def rank_of_sum(context):
    (add,) = context.nodes("Add")
    return context.rank(add.outputs[0])


def test_tensors_with_the_same_rows_are_flattened_together():
    context = after_pass(flatten_rows, residual("a"), {"x": normal(3, 5, 8), "other": normal(3, 5, 8, seed=1)})
    assert context.applied == 1
    assert rank_of_sum(context) == 2
    assert not context.declined


def test_rows_that_may_differ_in_number_are_declined():
    context = after_pass(flatten_rows, residual("b"), {"x": normal(3, 5, 8), "other": normal(1, 5, 8)})
    assert context.applied == 1
    assert rank_of_sum(context) == 3
    assert context.declined == {"two tensors are not known to have the same rows": 1}


def test_a_plain_broadcast_is_not_reported():
    context = after_pass(flatten_rows, residual(1), {"x": normal(3, 5, 8), "other": normal(1, 5, 8)})
    assert rank_of_sum(context) == 3
    assert not context.declined
