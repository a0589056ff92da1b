import pytest

from modelgym_cli.graph.speed.layout import simplify_layout
from tests.graph.speed.checks import after_pass, operators
from tests.support.graphs import i64, normal, write


def simplified(nodes, **constants):
    """Return the operators that are left of `nodes`, which make `out` from `x`."""
    text = f"""g (float[2, 3, 4, 5] x) => (float[n] y) {{
        {nodes}
        end = Relu(out)
        y = Reshape(end, flat)
    }}"""
    write("m.onnx", text, flat=i64([-1]), **{name: i64(value) for name, value in constants.items()})
    return operators(after_pass(simplify_layout, "m.onnx", {"x": normal(2, 3, 4, 5)}))[:-2]


def test_transposes_that_cancel_are_dropped():
    assert simplified("t = Transpose<perm = [1, 2, 0, 3]>(x) out = Transpose<perm = [2, 0, 1, 3]>(t)") == []


def test_transposes_are_joined():
    assert simplified("t = Transpose<perm = [1, 2, 0, 3]>(x) out = Transpose(t)") == ["Transpose"]


def test_reshapes_are_joined():
    assert simplified("r = Flatten(x) out = Reshape(r, shape)", shape=[6, 20]) == ["Reshape"]


def test_a_reshape_that_copies_a_size_keeps_its_input():
    assert simplified("r = Flatten<axis = 2>(x) out = Reshape(r, shape)", shape=[0, 4, 5]) == ["Flatten", "Reshape"]


def test_a_slice_of_everything_is_dropped_unless_it_reverses():
    nodes = "out = Slice(x, start, stop, axis, step)"
    assert simplified(nodes, start=[0], stop=[99], axis=[3], step=[1]) == []
    assert simplified(nodes, start=[-1], stop=[-99], axis=[3], step=[-1]) == ["Slice"]


def test_a_softmax_is_taken_out_of_its_flatten():
    nodes = "r = Flatten<axis = 3>(x) p = Softmax(r) out = Reshape(p, shape)"
    assert simplified(nodes, shape=[2, 3, 4, 5]) == ["Softmax"]


def test_a_transpose_is_taken_out_of_its_detour_through_three_axes():
    nodes = "r = Reshape(x, three) t = Transpose<perm = [0, 2, 1]>(r) out = Reshape(t, four)"
    assert simplified(nodes, three=[6, 4, 5], four=[2, 3, 5, 4]) == ["Transpose"]


@pytest.mark.parametrize("opset", [13, 14])
def test_joined_reshapes_hold_on_empty_axes(opset):
    text = """g (float[batch, sequence, 8] x) => (float[batch, sequence, 2, 4] y) {
        sizes = Shape(x) both = Gather(sizes, first_two) by_head = Concat<axis = 0>(both, heads)
        rows = Reshape(x, flat) outer = Concat<axis = 0>(both, width) back = Reshape<allowzero = 1>(rows, outer)
        split = Reshape(back, by_head) y = Relu(split) }"""
    if opset < 14:
        text = text.replace("Reshape<allowzero = 1>(rows, outer)", "Unsqueeze(x, last_axis)")
    integers = {"first_two": [0, 1], "heads": [2, 4], "flat": [-1, 8], "width": [8], "last_axis": [-1]}
    path = write("m.onnx", text, opset, **{name: i64(value) for name, value in integers.items()})
    feeds = [{"x": normal(*sizes, 8)} for sizes in [(2, 3), (2, 0), (0, 3)]]
    assert after_pass(simplify_layout, path, *feeds).applied == (0 if opset < 14 else 1)
