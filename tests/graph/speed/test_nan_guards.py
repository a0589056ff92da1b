import pytest

from tests.graph.speed.checks import optimized_transformer


@pytest.mark.parametrize("mask", ["none", "square", "causal"])
def test_guards_after_a_finite_mask_are_dropped(mask):
    result = optimized_transformer(mask=mask)
    assert result.applied["nan-guards"] == 2
    assert "IsNaN" not in result.operators


def test_guards_after_an_infinite_mask_are_declined():
    result = optimized_transformer(mask="infinite")
    assert "nan-guards" not in result.applied
    assert result.declined["nan-guards"] == {
        "the mask can make a whole row -inf, and the guard gives that row zeros": 2
    }
