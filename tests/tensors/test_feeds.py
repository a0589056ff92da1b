import re

import numpy as np
import pytest

from modelgym_cli import InputError
from modelgym_cli.tensors.feeds import cast_feed, conform, profile_shapes
from modelgym_cli.tensors.signature import TensorSpec

INPUTS = (TensorSpec("x", "float32", ("batch", 2)), TensorSpec("ids", "uint8", ("batch",)))
VALID = {"x": [[0.5, 2.0]], "ids": [7]}


def test_values_are_cast_where_none_changes():
    feed = conform(VALID, INPUTS)
    assert {name: array.dtype.name for name, array in feed.items()} == {"x": "float32", "ids": "uint8"}
    assert {name: array.tolist() for name, array in feed.items()} == VALID


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({**VALID, "idz": [7]}, "no input 'idz'"),
        ({"x": VALID["x"]}, "No value was given for ids"),
        ({**VALID, "x": [[0.1, 2.0]]}, "these float64 values would change"),
        ({**VALID, "ids": [256]}, "these int64 values would change"),
        ({**VALID, "ids": np.array([-1], np.int8)}, "these int8 values would change"),
        ({**VALID, "ids": ["7"]}, "these <U1 values would change"),
        ({**VALID, "x": [[1, 2, 3]]}, "'x' has shape [1, 3]"),
        ({**VALID, "ids": [7, 8]}, "'batch' is 1 in 'x' and 2 in 'ids'"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        conform(given, INPUTS)


def test_floats_may_be_rounded_but_never_to_infinity():
    assert conform({**VALID, "x": [[0.1, 2.0]]}, INPUTS, round_floats=True)["x"][0, 0] == np.float32(0.1)
    with pytest.raises(InputError, match="would change"):
        conform({**VALID, "x": [[1e300, 2.0]]}, INPUTS, round_floats=True)


def test_a_runner_gets_only_its_own_inputs_in_its_own_types():
    feed = cast_feed({"x": np.array([[0.1, 2.0]]), "unused": np.ones(1)}, INPUTS[:1])
    assert list(feed) == ["x"]
    assert feed["x"].dtype == np.float32


def test_a_profile_constrains_the_values_of_a_shape_input():
    inputs = (INPUTS[0], TensorSpec("size", "int64", (2,), holds_shape=True))
    assert profile_shapes({"x": np.ones((3, 2)), "size": np.array([5, 6])}, inputs) == {"x": (3, 2), "size": (5, 6)}
