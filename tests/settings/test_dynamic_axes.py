import pytest

from modelgym_cli import ExportSettings, InputError
from modelgym_cli.settings.dynamic_axes import DynamicAxis, parse_dynamic_axes


def test_flags_and_torchs_dict_say_the_same():
    height = DynamicAxis(tensor="in:0", position=2, name="height", min=64, max=1280, multiple=32)
    assert parse_dynamic_axes([" in:0:2 = height:64:1280:32"]) == [height]
    assert parse_dynamic_axes({"in:0": {2: "height:64:1280:32"}}) == [height]
    assert parse_dynamic_axes(["x:-1=n:::8"]) == [DynamicAxis(tensor="x", position=-1, name="n", multiple=8)]
    assert [axis.name for axis in parse_dynamic_axes({"x": [0, 2]})] == ["batch", "x_2"]
    assert ExportSettings(dynamic_axes={"x": {1: "n"}}).to_flags() == ["--dynamic-axis=x:1=n"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["images=height"], "Cannot read"),
        (["images:2=64:1280"], "Cannot read"),
        (["images:2=height:64"], "Cannot read"),
        (["images:2=height:0:64"], "out of range"),
        (["images:2=height:640:64"], "MIN must be below"),
        (["images:2=height:50:640:32"], "32 or 64"),
        ({"images": "height"}, "Give a dict"),
    ],
)
def test_a_bad_axis_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        parse_dynamic_axes(given)
