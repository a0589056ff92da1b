import numpy as np
import pytest

from modelgym_cli import AxisRange, ShapeSettings
from modelgym_cli.tensors import batching
from modelgym_cli.tensors.resolving import resolve_profiles
from modelgym_cli.tensors.signature import Signature, TensorSpec


def model_taking(*shapes):
    return Signature(tuple(TensorSpec(f"x{index}", "int64", shape) for index, shape in enumerate(shapes)), ())


@pytest.mark.parametrize(
    ("shapes", "rows"),
    [
        pytest.param([("batch", 4), ("batch",)], batching.CPU_BATCH, id="dynamic"),
        pytest.param([(2, 4), (2,)], AxisRange(2, 2, 2), id="fixed"),
        pytest.param([(2, 4), (3, 4)], None, id="two fixed sizes"),
        pytest.param([("batch", 4), ()], None, id="a scalar"),
        pytest.param([("batch", 4), ("patches", 4)], None, id="another leading axis"),
    ],
)
def test_a_batch_axis_must_lead_every_input(shapes, rows):
    assert batching.batch_range(model_taking(*shapes).inputs, batching.CPU_BATCH) == rows


def test_the_number_of_samples_in_a_run():
    assert batching.batch_size(model_taking(("batch", 4)), {"x0": (5, 4)}) == 5
    assert batching.batch_size(model_taking((2, 4)), {"x0": (2, 4)}) == 2
    assert batching.batch_size(model_taking((4,)), {"x0": (4,)}) is None


def test_a_profile_gives_the_batch_range_and_the_shapes_at_any_size():
    signature = model_taking(("batch", "sequence", 4), ("batch", "sequence + 1"))
    (profile,) = resolve_profiles(signature, ShapeSettings(max_batch=4))
    assert batching.engine_batch(signature, profile) == AxisRange(1, 2, 4)
    sizes = {"batch": 3, "sequence": 7, "sequence + 1": 0}
    assert batching.shapes_at(signature, profile, sizes) == {"x0": (3, 7, 4), "x1": (3, 8)}


def test_a_short_batch_is_filled_by_repeating_its_rows():
    filled = batching.fill_batch({"x": np.array([1, 2])}, AxisRange(5, 5, 5))
    assert filled["x"].tolist() == [1, 2, 1, 2, 1]
    assert batching.first_rows(filled, 2)["x"].tolist() == [1, 2]


def test_the_last_chunk_may_be_shorter():
    assert list(batching.chunks(range(5), 2)) == [[0, 1], [2, 3], [4]]
