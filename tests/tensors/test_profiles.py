import pytest

from modelgym_cli import AxisRange, InputError, ShapeProfile, ShapeSettings
from modelgym_cli.tensors.profiles import best_profile
from modelgym_cli.tensors.resolving import resolve_profiles, resolve_within
from modelgym_cli.tensors.signature import AxisLimit, Signature, TensorSpec

TEXT = Signature(
    (TensorSpec("ids", "int64", ("batch", "sequence")), TensorSpec("mask", "int64", ("batch", "sequence"))),
    (),
    {"sequence": AxisLimit(max=512)},
)
IMAGE = Signature((TensorSpec("image", "float32", ("N", 3, "height", "width")),), ())
FIXED = Signature((TensorSpec("x", "float32", (1, 8)),), ())


def bounds(signature, name, profile=0, **given):
    found = resolve_profiles(signature, ShapeSettings(**given))[profile][name]
    return found.min, found.opt, found.max


@pytest.mark.parametrize(
    ("given", "batches"),
    [
        ({}, [1, 8, 32]),
        ({"max_batch": 4}, [1, 2, 4]),
        ({"max_batch": 1}, [1, 1, 1]),
        ({"min_batch": 12, "max_batch": 64}, [12, 32, 64]),
        ({"opt_batch": 64}, [1, 64, 64]),
    ],
)
def test_batch_defaults(given, batches):
    assert [shape[0] for shape in bounds(TEXT, "mask", **given)] == batches


def test_sequence_defaults():
    assert bounds(TEXT, "ids") == ((1, 1), (8, 128), (32, 128))
    assert bounds(Signature(TEXT.inputs, (), {"sequence": AxisLimit(3, 77)}), "ids") == ((1, 3), (8, 77), (32, 77))


def test_unnamed_axes_are_detected_by_position():
    signature = Signature((TensorSpec("a", "int32", (None, None)), TensorSpec("b", "int32", ("u1", "u2"))), ())
    assert bounds(signature, "a") == bounds(signature, "b") == ((1, 1), (8, 128), (32, 128))


def test_inputs_inherit_a_shared_axis():
    profile = ShapeProfile("ids", (1, 32), (8, 64), (16, 256))
    assert bounds(TEXT, "mask", profiles=[profile]) == (profile.min, profile.opt, profile.max)


def test_dim_overrides_the_leading_axis():
    patches = Signature((TensorSpec("pixels", "float32", ("patches", 1176)),), ())
    assert bounds(patches, "pixels", dims={"patches": AxisRange(4, 256, 1024)})[2] == (1024, 1176)


def test_pins_add_exact_profiles_and_the_narrowest_is_chosen():
    profiles = resolve_profiles(TEXT, ShapeSettings(pins=[{"batch": 1}, {"batch": 4, "sequence": 64}]))
    assert [profile["mask"].max for profile in profiles] == [(32, 128), (1, 128), (4, 64)]
    assert [best_profile(profiles, {"ids": shape}) for shape in [(2, 9), (1, 128), (4, 64)]] == [0, 1, 2]
    with pytest.raises(InputError, match="33x1, outside the allowed range 1x1 to 32x128"):
        best_profile(profiles, {"ids": (33, 1)})


def exact(name, *shape):
    return ShapeProfile(name, shape, shape, shape)


@pytest.mark.parametrize(
    ("signature", "given", "message"),
    [
        (IMAGE, {}, "--dim height=MIN:OPT:MAX --dim width=MIN:OPT:MAX"),
        (IMAGE, {"dims": {"hieght": AxisRange(1, 1, 1)}}, "Did you mean 'height'"),
        (TEXT, {"profiles": [exact("idz", 1, 1)]}, "Inputs: ids, mask"),
        (TEXT, {"profiles": [exact("ids", 1)]}, "has 2 axes"),
        (TEXT, {"profiles": [exact("ids", 1, 8), exact("mask", 1, 9)]}, "'sequence' is 8:8:8 by 'ids' and 9:9:9"),
        (TEXT, {"seq_len": 1024}, "at most 512"),
        (TEXT, {"pins": [{"sequence": 513}]}, "at most 512"),
        (FIXED, {"profiles": [exact("x", 2, 8)]}, "fixed at 1"),
        (FIXED, {"max_batch": 8}, "no dynamic batch axis"),
        (FIXED, {"seq_len": 64}, "no dynamic sequence axis"),
    ],
)
def test_refusals(signature, given, message):
    with pytest.raises(InputError, match=message):
        resolve_profiles(signature, ShapeSettings(**given))


def test_unnamed_batch_axes_share_a_range():
    signature = Signature((TensorSpec("a", "float32", (None, 4)), TensorSpec("b", "float32", (None, 4))), ())
    assert bounds(signature, "b", profiles=[exact("a", 50, 4)])[2] == (50, 4)


def test_settings_pick_out_the_pinned_profile_that_has_room_for_them():
    built_for = resolve_profiles(TEXT, ShapeSettings(pins=[{"batch": 64}], dims={"sequence": (1, 8, 16)}))
    assert resolve_within(TEXT, ShapeSettings(64, 64, 64), built_for)[0]["ids"].max == (64, 8)


def test_a_decoder_starts_with_an_empty_cache_and_gets_a_profile_for_single_tokens():
    inputs = (
        TensorSpec("ids", "int64", ("batch", "sequence")),
        TensorSpec("mask", "int64", ("batch", "past_sequence + sequence")),
        TensorSpec("keys", "float32", ("batch", "past_sequence", 16)),
    )
    decoder = Signature(inputs, ())
    assert bounds(decoder, "keys") == ((1, 0, 16), (8, 128, 16), (32, 128, 16))
    assert bounds(decoder, "mask") == ((1, 1), (8, 256), (32, 256))
    assert bounds(decoder, "ids", profile=1) == ((1, 1), (8, 1), (32, 1))
    assert bounds(decoder, "mask", profile=1) == ((1, 1), (8, 129), (32, 129))
