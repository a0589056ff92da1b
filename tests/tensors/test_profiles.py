import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelgym_cli import AxisRange, InputError, ShapeProfile, ShapeSettings
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.io.loading import load_model
from modelgym_cli.settings.shapes import parse_dims, parse_pin, parse_shapes, profiles_from_shapes, shape_text
from modelgym_cli.tensors.profiles import best_profile, resolve_profiles, resolve_within
from modelgym_cli.tensors.signature import AxisLimit, Signature, TensorSpec, ValueRange
from tests.support import graphs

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


def test_unnamed_axes_are_told_by_position():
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
        (TEXT, {"min_batch": 8, "max_batch": 4}, "out of order"),
        (TEXT, {"max_batch": 0}, "--max-batch is 0"),
        (FIXED, {"profiles": [exact("x", 2, 8)]}, "fixed at 1"),
        (FIXED, {"max_batch": 8}, "no dynamic batch axis"),
        (FIXED, {"seq_len": 64}, "no dynamic sequence axis"),
    ],
)
def test_refusals(signature, given, message):
    with pytest.raises(InputError, match=message):
        resolve_profiles(signature, ShapeSettings(**given))


def test_trtexec_syntax():
    assert parse_shapes("in:0:1x3x8, 'b:1':4,flag:scalar", "--shapes") == {"in:0": (1, 3, 8), "b:1": (4,), "flag": ()}
    assert profiles_from_shapes({"a": (1,)}, {}, {"a": (9,)}) == (ShapeProfile("a", (1,), (9,), (9,)),)
    with pytest.raises(InputError, match="not in --min-shapes"):
        profiles_from_shapes({}, {}, {"a": (9,)})


@settings(derandomize=True, database=None)
@given(
    st.dictionaries(st.from_regex(r"[a-zé/_.]+(:[0-9])?", fullmatch=True), st.lists(st.integers(0, 9999)), min_size=1)
)
def test_shapes_read_back_as_written(shapes):
    text = ",".join(f"{name}:{shape_text(shape)}" for name, shape in shapes.items())
    assert parse_shapes(text, "--shapes") == {name: tuple(shape) for name, shape in shapes.items()}


@settings(derandomize=True, database=None, max_examples=300)
@given(st.text("ab:=,x0129-' ²"))
def test_any_text_parses_or_is_refused_with_a_hint(text):
    for parse in (lambda: parse_shapes(text, "--shapes"), lambda: parse_dims([text]), lambda: parse_pin(text)):
        try:
            assert parse()
        except InputError as error:
            assert error.hint


def test_valid_values_are_read_from_the_graph(tmp_path):
    signature = read_signature(load_model(graphs.encoder(tmp_path / "m.onnx")).model)
    assert signature.value_ranges == {"input_ids": ValueRange(0, 99), "attention_mask": ValueRange(0, 1, True)}


@pytest.mark.parametrize(
    "positions",
    [
        "end = Unsqueeze(length, zeros) at = Slice(positions, zeros, end, zeros) y = Gather(table, at)",
        "at = Range(zero, length, one) y = Gather(table, at)",
    ],
)
def test_a_position_table_limits_the_sequence_in_a_file_from_elsewhere(tmp_path, positions):
    path = graphs.write(
        tmp_path / "m.onnx",
        f"g (int64[b, s] ids) => (float[s, 4] y) {{ size = Shape(ids) length = Gather(size, one) {positions} }}",
        table=graphs.normal(40, 4),
        **{name: graphs.i64(v) for name, v in {"zero": 0, "one": 1, "zeros": [0], "positions": range(40)}.items()},
    )
    signature = read_signature(load_model(path).model)
    assert bounds(signature, "ids")[2] == (32, 40)
    with pytest.raises(InputError, match="at most 40"):
        bounds(signature, "ids", seq_len=41)


def test_unnamed_batch_axes_share_a_range_and_a_pin_can_be_picked_out():
    signature = Signature((TensorSpec("a", "float32", (None, 4)), TensorSpec("b", "float32", (None, 4))), ())
    assert bounds(signature, "b", profiles=[exact("a", 50, 4)])[2] == (50, 4)
    built_for = resolve_profiles(TEXT, ShapeSettings(pins=[{"batch": 64}], dims={"sequence": (1, 8, 16)}))
    assert resolve_within(TEXT, ShapeSettings(64, 64, 64), built_for)[0]["ids"].max == (64, 8)
