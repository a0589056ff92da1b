"""The builds worth trying. Each function returns specs by name, as changes to the spec that the user gave."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.precision import Precision, PrecisionSettings
from modelgym_cli.settings.shapes import ShapeSettings

# The exact size of each dynamic axis, for a profile of its own.
Pin = Mapping[str, int]

FP16 = "fp16"
FP16_MEASURED = "fp16 measured"
FP32 = "fp32"


def first_round(
    base: BuildSpec, calibration: Path, pins: Sequence[Pin], *, quantize: bool, pack: bool = False
) -> dict[str, BuildSpec]:
    """Return a build of each precision. The default comes first, so that a short time limit still measures it."""
    specs = {FP16: _with_precision(base, Precision.FP16)}
    if pack and not base.shapes.pack:
        specs["fp16 packed"] = replace(specs[FP16], shapes=replace(base.shapes, pack=True))
    if pins:
        specs |= pinned(FP16, specs[FP16], pins)
    specs[FP16_MEASURED] = _with_precision(base, Precision.FP16, calib_data=calibration)
    specs[FP32] = _with_precision(base, Precision.FP32)
    specs["bf16"] = _with_precision(base, Precision.BF16)
    if quantize:
        specs["int8"] = _with_precision(base, Precision.INT8, calib_data=calibration)
        specs["fp8"] = _with_precision(base, Precision.FP8, calib_data=calibration)
    specs["fp16 not rewritten"] = _with_precision(base, Precision.FP16, optimize=False)
    return specs


def fitted_gelu(base: BuildSpec) -> dict[str, BuildSpec]:
    """Return the fp16 build with the fitted GELU, for an SDK on which that is not the default."""
    return {"fp16 fitted GELU": _with_precision(base, Precision.FP16, fitted_gelu=True)}


def mixed(base: BuildSpec, calibration: Path, glob_sets: Sequence[Sequence[str]]) -> dict[str, BuildSpec]:
    """Return an fp16 build for each set of nodes to keep in fp32."""
    return {
        f"fp16 mixed {number}": _with_precision(base, Precision.FP16, calib_data=calibration, keep_fp32=globs)
        for number, globs in enumerate(glob_sets, start=1)
    }


def exact(base: BuildSpec) -> dict[str, BuildSpec]:
    """Return the most accurate build there is: fp32 without TF32."""
    return {"fp32 exact": _with_precision(base, Precision.FP32, tf32=False)}


def pinned(name: str, spec: BuildSpec, pins: Sequence[Pin]) -> dict[str, BuildSpec]:
    """Return the same build with a profile for each pin, ahead of any pins that the user gave."""
    shapes = replace(spec.shapes, pins=(*pins, *spec.shapes.pins))
    return {f"{name} pinned": replace(spec, shapes=shapes)}


def added_pins(spec: BuildSpec, base: BuildSpec) -> Sequence[Pin | str]:
    """Return the pins that `pinned` added."""
    count = len(spec.shapes.pins) - len(base.shapes.pins)
    return spec.shapes.pins[:count]


def own_flags(spec: BuildSpec, base: BuildSpec) -> tuple[str, ...]:
    """Return the flags that set this candidate apart, for showing to the user."""
    shapes = ShapeSettings(pins=added_pins(spec, base), pack=spec.shapes.pack and not base.shapes.pack)
    return (*spec.precision.to_flags(), *shapes.to_flags())


def _with_precision(base: BuildSpec, precision: Precision, **settings: Any) -> BuildSpec:
    return replace(base, precision=PrecisionSettings(precision, data_options=base.precision.data_options, **settings))
