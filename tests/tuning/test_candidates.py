from pathlib import Path

from modelgym_cli import ShapeSettings
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.tuning import candidates

BASE = BuildSpec(shapes=ShapeSettings(max_batch=16, pins=({"batch": 1},)), sdk="rtx")


def test_each_candidate_shows_only_the_flags_that_set_it_apart():
    specs = candidates.first_round(BASE, Path("/samples"), [{"batch": 8}], quantize=True, pack=True)
    specs |= candidates.mixed(BASE, Path("/samples"), [["a*", "Add"]]) | candidates.exact(BASE)
    specs |= candidates.fitted_gelu(BASE)
    assert {name: " ".join(candidates.own_flags(spec, BASE)) for name, spec in specs.items()} == {
        "fp16": "--precision=fp16",
        "fp16 packed": "--precision=fp16 --pack",
        "fp16 pinned": "--precision=fp16 --pin=batch=8",
        "fp16 measured": "--precision=fp16 --calib-data=/samples",
        "fp32": "--precision=fp32",
        "bf16": "--precision=bf16",
        "int8": "--precision=int8 --calib-data=/samples",
        "fp8": "--precision=fp8 --calib-data=/samples",
        "fp16 not rewritten": "--precision=fp16 --no-optimize",
        "fp16 mixed 1": "--precision=fp16 --calib-data=/samples --keep-fp32=a* --keep-fp32=Add",
        "fp32 exact": "--precision=fp32 --no-tf32",
        "fp16 fitted GELU": "--precision=fp16 --fitted-gelu",
    }


def test_a_pinned_candidate_keeps_the_shapes_that_the_user_gave():
    (spec,) = candidates.pinned("fp16", BASE, [{"batch": 8}]).values()
    assert spec.shapes == ShapeSettings(max_batch=16, pins=({"batch": 8}, {"batch": 1}))
