import pytest

from modelgym_cli import ShapeSettings
from modelgym_cli.graph.source import Source
from modelgym_cli.tensors.resolving import resolve_profiles
from modelgym_cli.tuning.pins import choose_pins
from tests.support import graphs
from tests.tuning.helpers import texts


def pins_for(shapes, widths):
    signature = Source.open(graphs.encoder("m.onnx")).signature
    feeds = [texts([width] * 3, width) for width in widths]
    return choose_pins(signature, resolve_profiles(signature, shapes)[0], feeds)


@pytest.mark.parametrize(
    ("widths", "lengths"), [([20], [32]), ([10, 20, 35, 45, 50], [48, 32, 64]), ([20, 99], [100, 32, 64])]
)
def test_lengths_are_rounded_up_within_the_profile_and_the_batch_is_the_opt_one(widths, lengths):
    assert pins_for(ShapeSettings(seq_len=100), widths) == [{"batch": 8, "sequence": length} for length in lengths]


def test_a_profile_of_one_shape_needs_no_pins():
    assert pins_for(ShapeSettings(3, 3, 3, dims={"sequence": 20}), [20]) == []
