import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelgym_cli import InputError, ShapeProfile, ShapeSettings
from modelgym_cli.settings.shapes import parse_dims, parse_pin, parse_shapes, profiles_from_shapes, shape_text


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"min_batch": 8, "max_batch": 4}, "out of order"), ({"max_batch": 0}, "--max-batch is 0")],
)
def test_impossible_batch_sizes_are_refused(sizes, message):
    with pytest.raises(InputError, match=message):
        ShapeSettings(**sizes)


def test_trtexec_syntax():
    assert parse_shapes("in:0:1x3x8, 'b:1':4,flag:scalar", "--shapes") == {"in:0": (1, 3, 8), "b:1": (4,), "flag": ()}


def test_min_and_max_shapes_go_together_and_tune_for_max():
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
