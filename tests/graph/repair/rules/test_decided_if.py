import pytest

from tests.support.graphs import i64, normal, write
from tests.support.repairs import assert_repaired, repaired


def squeeze(path, last, then="(float[n, 8] p) { axes = Constant<value = int64[1] {2}>() p = Squeeze(x, axes) }"):
    text = f"""g (float[n, 8, {last}] x) => (float[m] y) {{
        size = Shape<start = 2>(x)
        is_one = Equal(size, one)
        chosen = If(is_one) <then_branch = t () => {then}, else_branch = e () => (float[n, 8, k] q) {{ q = Neg(x) }}>
        y = Reshape(chosen, flat)
    }}"""
    return write(path / "m.onnx", text, one=i64([1]), flat=i64([-1]))


def test_it_takes_the_branch_that_the_shape_picks(tmp_path):
    assert_repaired(squeeze(tmp_path, 1), "decided-if", "If", x=normal(2, 8, 1))
    other = "(float[j] p) { p = Reshape(x, flat) }"
    assert_repaired(squeeze(tmp_path, 3, other), "decided-if", "If", x=normal(2, 8, 3))


@pytest.mark.parametrize("form", [{"last": "k"}, {"last": 1, "then": "(float[n, 8, k] p) { p = Relu(x) }"}])
def test_a_dynamic_axis_and_branches_of_one_rank_are_left_alone(tmp_path, form):
    assert not repaired(squeeze(tmp_path, **form))[1]
