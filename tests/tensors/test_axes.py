import pytest

from modelgym_cli.tensors.axes import axis_roles, with_sums
from modelgym_cli.tensors.signature import TensorSpec


@pytest.mark.parametrize(
    ("dtype", "shape", "roles"),
    [
        ("float32", ("seq_len", "Batch_Size"), {"seq_len": "sequence", "Batch_Size": "batch"}),
        ("int64", ("n", "t"), {"n": "batch", "t": "sequence"}),
        ("float32", ("n", "t"), {"n": "batch", "t": None}),
        ("int64", (None, None), {"x[0]": "batch", "x[1]": "sequence"}),
        ("float32", (1, "past_sequence"), {"past_sequence": "past"}),
        ("int64", (1, "a + b"), {"a + b": None}),
    ],
)
def test_a_role_comes_from_the_name_or_else_the_position(dtype, shape, roles):
    assert axis_roles([TensorSpec("x", dtype, shape)]) == roles


def test_beside_a_named_batch_only_an_unnamed_leading_axis_is_a_batch():
    inputs = [
        TensorSpec("pixels", "float32", ("patches", 4)),
        TensorSpec("ids", "int64", ("batch", 4)),
        TensorSpec("mask", "int64", (None, 4)),
    ]
    assert axis_roles(inputs) == {"patches": None, "batch": "batch", "mask[0]": "batch"}


def test_only_a_sum_of_known_axes_and_numbers_follows_its_terms():
    assert with_sums({"a": 3, "a + 1": 0, "a + b": 9}) == {"a": 3, "a + 1": 4, "a + b": 9}
