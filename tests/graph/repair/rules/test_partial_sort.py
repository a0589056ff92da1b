import pytest

from tests.support.graphs import i64, normal, write
from tests.support.repairs import assert_declined, assert_repaired, repaired

NUMBERS = {"zero": i64([0]), "one": i64([1]), "two": i64([2]), "ten": i64([10]), "back": i64([-5]), "far": i64([3900])}


def sort(path, readers, size=4000, result="float[a, b]"):
    text = f"""g (float[n, {size}] x) => ({result} y) {{
        count = Shape<start = 1>(x)
        values, order = TopK<largest = 0>(x, count)
        {readers}
    }}"""
    return write(path / "m.onnx", text, first=i64(0), places=i64([7, 2]), **NUMBERS)


@pytest.mark.parametrize(("size", "fed"), [(4000, 4000), ("m", 8)])
@pytest.mark.parametrize(
    ("readers", "result"),
    [
        ("y = Slice(values, two, ten, one, two)", "float[a, b]"),
        ("y = Gather<axis = -1>(order, places)", "int64[a, b]"),
        ("all = GatherElements<axis = 1>(x, order) big = Exp(all) y = Slice(big, zero, ten, one)", "float[a, b]"),
        ("row = Gather(order, first) all = Gather<axis = 1>(x, row) y = Slice(all, zero, ten, one)", "float[a, b]"),
        (
            """row = Gather(order, first) at = Unsqueeze(row, one) t = Transpose(x) all = GatherND(t, at)
            y = Slice(all, zero, ten)""",
            "float[a, b]",
        ),
    ],
)
def test_it_equals_the_source(tmp_path, size, fed, readers, result):
    model = assert_repaired(sort(tmp_path, readers, size, result), "partial-sort", None, x=normal(2, fed))
    [count] = [node.inputs[1] for node in model.graph if node.op_type == "TopK"]
    assert (count if size == 4000 else count.producer().inputs[1]).const_value.numpy() <= 10


@pytest.mark.parametrize(
    ("readers", "reason"),
    [
        ("y = Slice(values, zero, far, one)", "first 3840"),
        ("y = Slice(values, back, far, one)", "from the end"),
        ("y = Slice(values, zero, one, zero)", "first 3840"),
        ("p = Softmax(values) y = Slice(p, zero, ten, one)", "Softmax"),
        ("p = Add(values, x) y = Slice(p, zero, ten, one)", "Add"),
    ],
)
def test_it_declines(tmp_path, readers, reason):
    assert_declined(sort(tmp_path, readers), "partial-sort", reason)


def test_a_sort_within_the_limit_is_left_alone(tmp_path):
    assert not repaired(sort(tmp_path, "y = Slice(values, zero, ten, one)", 3840))[1]
