"""The exact shapes that `--pin auto` adds."""

import itertools

import pytest

from modelgym_cli import InputError, ShapeProfile, ShapeSettings
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.shapes import parse_pin
from modelgym_cli.tensors.ladder import MOST_RUNGS
from modelgym_cli.tensors.profiles import is_exact
from modelgym_cli.tensors.resolving import resolve_profiles
from modelgym_cli.tensors.signature import Signature, TensorSpec, ValueRange

MASKED = {"mask": ValueRange(0, 1, is_mask=True)}


def text(*axes, value_ranges=MASKED):
    return Signature((TensorSpec("ids", "int64", axes), TensorSpec("mask", "int64", axes)), (), {}, value_ranges)


TEXT = text("batch", "sequence")
IMAGE = Signature((TensorSpec("image", "float32", ("N", 3, "side", "side")),), ())


def rungs(signature, pins="auto", **given):
    """Return the first input's shape in each profile that the pins add."""
    usual = resolve_profiles(signature, ShapeSettings(**given))
    profiles = resolve_profiles(signature, ShapeSettings(pins=pins, **given))
    assert profiles[: len(usual)] == usual
    assert all(map(is_exact, profiles[len(usual) :]))
    shapes = [{bounds.opt for bounds in profile.values()} for profile in profiles[len(usual) :]]
    return [shape for (shape,) in shapes]


@pytest.mark.parametrize("signature", [TEXT, text(None, None)])
def test_texts_get_a_ladder_over_the_batch_and_the_sequence(signature):
    assert rungs(signature) == [(1, 128), (4, 128), (8, 64), (8, 128), (16, 128), (32, 32), (32, 64), (32, 128)]


def test_other_axes_stay_at_opt():
    assert rungs(IMAGE, dims={"side": (32, 64, 96)}) == [(rows, 3, 64, 64) for rows in (1, 2, 4, 8, 16, 32)]
    assert rungs(text("batch", "sequence", value_ranges={}), max_batch=2) == [(1, 128), (2, 128)]


def test_a_fixed_batch_leaves_the_sequence():
    assert rungs(text(2, "sequence")) == [(2, 32), (2, 64), (2, 128)]


def test_a_packed_build_keeps_its_own_ladder():
    assert rungs(TEXT, pack=True) == []


def test_every_ladder_is_short_lies_in_the_range_and_has_its_ends():
    batches = [(1, 1, 2), (1, 8, 32), (3, 5, 7), (12, 32, 1000), (4, 4, 4)]
    for batch, length in itertools.product(batches, [(1, 7, 7), (1, 128, 512), (50, 77, 77)]):
        shapes = rungs(TEXT, dims={"batch": batch, "sequence": length})
        general = ShapeProfile("ids", *zip(batch, length, strict=True))
        assert len(shapes) <= MOST_RUNGS
        assert all(map(general.admits, shapes)), shapes
        assert {(batch[0], length[1]), general.opt, general.max} <= set(shapes)


def test_stated_pins_come_first_and_are_not_repeated():
    assert rungs(TEXT, ["auto", {"batch": 3}, {"batch": 2}], max_batch=2, seq_len=16) == [(3, 16), (2, 16), (1, 16)]


@pytest.mark.parametrize(
    ("inputs", "given"),
    [
        ([TensorSpec("x", "float32", (1, 8))], {}),
        ([TensorSpec("x", "float32", ("batch", 8))], {"min_batch": 4, "max_batch": 4}),
        ([*TEXT.inputs, TensorSpec("cache", "float32", ("batch", "past_sequence", 8))], {}),
        (
            [TensorSpec("x", "float32", ("batch", 8)), TensorSpec("size", "int64", (1,), holds_shape=True)],
            {"profiles": [ShapeProfile("size", (1,), (2,), (3,))]},
        ),
    ],
    ids=["fixed", "one batch size", "cache", "shape input"],
)
def test_a_model_that_gets_no_ladder_is_told_so(inputs, given, caplog):
    assert rungs(Signature(tuple(inputs), (), {}, MASKED), **given) == []
    assert "--pin auto adds no profile" in caplog.text


@pytest.mark.parametrize("pins", ["auto", "AUTO", ["Auto"], [parse_pin(" aUto ")]])
def test_auto_has_one_form_however_it_is_written(pins):
    spec = BuildSpec(shapes=ShapeSettings(pins=pins))
    assert spec.shapes.pins == ("auto",)
    assert spec.shapes.to_flags() == ["--pin=auto"]
    assert BuildSpec.from_json(spec.to_json()) == spec


@pytest.mark.parametrize("pins", ["batch=8", [8], {"batch": 8}])
def test_anything_else_is_no_pin(pins):
    with pytest.raises(InputError, match="is not a pin"):
        ShapeSettings(pins=pins)
