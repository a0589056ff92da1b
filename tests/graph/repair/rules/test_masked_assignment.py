import pytest

from tests.support.foreign.forms import GRAPHS
from tests.support.graphs import f32, i64, normal, write
from tests.support.repairs import assert_declined, assert_repaired

RULE = "masked-assignment"
NUMBERS = {"zero": f32(0), "first": i64(0), "start": i64([0]), "last": i64([-1]), "four": i64([4])}
ELEMENTS = "mask = Greater(x, zero) spread = Greater(x, zero) width = Slice(four, start, start)"
ROWS = """column = Gather<axis = 2>(x, first) mask = Greater(column, zero) width = Identity(four)
    tall = Unsqueeze(mask, last) shape = Shape(x) spread = Expand(tall, shape)"""
BROADCAST = "column = Gather<axis = 2>(x, start) mask = Greater(column, zero) s = Shape(x) spread = Expand(mask, s)"
# How each way of exporting gets from the values to the scatter.
ENDINGS = {
    "plain": "y = ScatterND(x, places, values)",
    "torchscript": """found2 = NonZero(spread) all = Transpose(found2) flat = Reshape(values, last) size = Shape(all)
        count = Gather(size, first) end = Unsqueeze(count, start) cut = Slice(flat, start, end, start)
        y = ScatterND(x, all, cut)""",
    "dynamo": """found2 = NonZero(spread) all = Transpose(found2) line = Reshape(mask, last) ones = Cast<to = 7>(line)
        count = ReduceSum(ones) size = Concat<axis = 0>(count, width) full = Expand(values, size)
        flat = Reshape(full, last) y = ScatterND(x, all, flat)""",
}


def assignment(path, mask, values, ending):
    text = f"""g (float[n, 3, 4] x, float[n, 3, 4] other) => (float[n, 3, 4] y) {{
        {mask}
        found = NonZero(mask)
        places = Transpose(found)
        chosen = GatherND(x, places)
        {values}
        {ENDINGS[ending]}
    }}"""
    return write(path / "m.onnx", text, w=normal(4, 4), row=normal(4), **NUMBERS)


def check(path):
    for x in (normal(2, 3, 4), abs(normal(1, 3, 4))):
        assert_repaired(path, RULE, "NonZero", x=x, other=normal(*x.shape, seed=1))


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("mask", "values"),
    [
        (ELEMENTS, "values = Log(chosen)"),
        (ELEMENTS, "theirs = GatherND(other, places) values = Div(theirs, chosen)"),
        (ROWS, "values = Mul(chosen, row)"),
        (ROWS, "mixed = Gemm(chosen, w, row) values = Softmax(mixed)"),
        (ROWS, "norm = ReduceL2<axes = [1]>(chosen) values = Div(chosen, norm)"),
    ],
)
def test_a_function_of_the_selected_values(tmp_path, mask, values, ending):
    check(assignment(tmp_path, mask, values, ending))


@pytest.mark.parametrize(
    ("mask", "values", "ending"),
    [
        (ELEMENTS, "values = Identity(zero)", "dynamo"),
        (ROWS, "values = Identity(row)", "dynamo"),
        (ROWS, "values = Identity(other)", "torchscript"),
        (BROADCAST, "values = Identity(other)", "torchscript"),
        (ROWS, "like = Shape(chosen) values = ConstantOfShape<value = float[1] {3}>(like)", "plain"),
    ],
)
def test_values_from_elsewhere(tmp_path, mask, values, ending):
    check(assignment(tmp_path, mask, values, ending))


def test_a_mask_that_selects_nothing(tmp_path):
    GRAPHS[RULE](tmp_path / "m.onnx")
    assert_repaired(tmp_path / "m.onnx", RULE, "NonZero", x=-abs(normal(2, 8)))


@pytest.mark.parametrize(
    ("mask", "values", "reason"),
    [
        (ELEMENTS, "values = Softmax(chosen)", "Softmax"),
        (ROWS, "mean = ReduceMean<axes = [0]>(chosen) values = Sub(chosen, mean)", "ReduceMean"),
        (ROWS, "values = Add(chosen, w)", "Add"),
        (ELEMENTS, "k = Cast<to = 7>(chosen) q = Div(four, k) values = Cast<to = 1>(q)", "divide by a zero"),
    ],
)
def test_it_declines(tmp_path, mask, values, reason):
    assert_declined(assignment(tmp_path, mask, values, "plain"), RULE, reason)
