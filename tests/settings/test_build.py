import json
import shlex
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from modelgym_cli import (
    BuilderSettings,
    DataOptions,
    InputError,
    PrecisionSettings,
    ShapeProfile,
    ShapeSettings,
    TensorRTBuilder,
)
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.edits import ModelEdits
from modelgym_cli.settings.io import IoSettings
from modelgym_cli.settings.precision import CalibrationMethod, Precision

# Some settings exclude others, so it takes three specs to give every field a value that is not its default.
FULL_SPECS = [
    BuildSpec(
        precision=PrecisionSettings(
            "int8",
            calib_data=Path("my data/texts.csv"),
            keep_fp32=("/layer.[01]/*", "Softmax"),
            tf32=False,
            calib_method="entropy",
            data_options=DataOptions("a,b", "org/name", (0.485, -1e-9), (0.229, 1 / 3)),
            optimize=False,
            fitted_gelu=False,
        ),
        shapes=ShapeSettings(
            2,
            4,
            16,
            seq_len=77,
            dims={"height": (224, 384, 512), "past_length": 0},
            profiles=(ShapeProfile("input:0", (1, 3), (2, 3), (4, 3)), ShapeProfile("scale", (), (), ())),
            pins=({"batch": 4, "sequence": 32}, {"batch": 2}),
            pack=True,
        ),
        builder=BuilderSettings(
            workspace_gb=0.1,
            builder_optimization_level=0,
            max_aux_streams=0,
            sparse_weights=True,
            direct_io=True,
            tactic_sources=("-JIT_CONVOLUTIONS", "+CUBLAS"),
            preview_features="A,-B",
            tiling_optimization_level="full",
            profiling_verbosity="layer_names_only",
            hardware_compatibility_level="ampere+",
            compute_capability=(86, 89),
            version_compatible=True,
            exclude_lean_runtime=True,
            timing_cache=Path("timing.cache"),
            strongly_typed=True,
            obey_precision_constraints=True,
            plugin=(Path("a.so"), "lib/b,c.so"),
        ),
        meta={"owner": "it's me", "formula": "a=b", "empty": ""},
        io=IoSettings(uint8_images=True, io_dtype="fp16"),
        edits=ModelEdits(["boxes:0", "/head/a,b"], {"use_cache": True, "size": [640, 480]}),
        sdk="rtx",
        device=1,
    ),
    BuildSpec(
        precision=PrecisionSettings("fp8", calib_table="table.cache", fitted_gelu=True),
        builder=BuilderSettings(
            max_workspace_size=2**20,
            dla_core=0,
            gpu_fallback=True,
            prefer_precision_constraints=True,
            strict_types=True,
            weakly_typed=True,
        ),
    ),
    BuildSpec(precision=PrecisionSettings("int8", weights_only=True)),
]


def optional(strategy):
    return st.none() | strategy


texts = st.text(min_size=1, max_size=8)
sizes = st.integers(1, 2**31 - 1)
ranges = st.lists(sizes, min_size=3, max_size=3).map(sorted)
paths = texts | texts.map(Path)
scales = st.lists(st.floats(1e-9, 1e9), min_size=1, max_size=3).map(tuple)
data_options = st.builds(DataOptions, optional(texts), optional(texts)) | st.builds(
    DataOptions, mean=scales, std=scales
)
quantized = st.sampled_from(["int8", "fp8"])
any_precision = {
    "keep_fp32": st.lists(texts, max_size=2),
    "tf32": st.booleans(),
    "optimize": st.booleans(),
    "fitted_gelu": optional(st.booleans()),
    "data_options": data_options,
}
precisions = st.one_of(
    st.builds(PrecisionSettings, st.sampled_from(Precision), optional(paths), **any_precision),
    st.builds(PrecisionSettings, quantized, paths, calib_method=st.sampled_from(CalibrationMethod), **any_precision),
    st.builds(PrecisionSettings, quantized, calib_table=paths, **any_precision),
    st.builds(PrecisionSettings, quantized, weights_only=st.booleans(), **any_precision),
)
builders = st.builds(
    BuilderSettings,
    workspace_gb=optional(st.floats(1e-3, 1e3)),
    builder_optimization_level=optional(st.integers(0, 5)),
    sparse_weights=st.booleans(),
    tactic_sources=st.lists(texts, max_size=2),
    compute_capability=st.lists(st.integers(75, 121), max_size=2),
    timing_cache=optional(paths),
    dla_core=optional(st.integers(0, 1)),
    plugin=st.lists(paths, max_size=2),
)


@st.composite
def profiles(draw):
    axes = draw(st.lists(ranges, max_size=3))
    smallest, usual, largest = ([axis[bound] for axis in axes] for bound in range(3))
    return ShapeProfile(draw(texts), smallest, usual, largest)


@st.composite
def shapes(draw):
    batches = [draw(optional(st.just(size))) for size in draw(ranges)]
    return ShapeSettings(
        *batches,
        seq_len=draw(optional(sizes)),
        dims=draw(st.dictionaries(texts, ranges | sizes, max_size=2)),
        profiles=draw(st.lists(profiles(), max_size=2)),
        pins=draw(st.lists(st.dictionaries(texts, sizes, max_size=2), max_size=2)),
        pack=draw(st.booleans()),
    )


specs = st.builds(
    BuildSpec,
    precision=precisions,
    shapes=shapes(),
    builder=builders,
    meta=st.dictionaries(texts, texts, max_size=2),
    sdk=optional(texts),
    device=st.integers(0, 7),
)


def through_json(spec):
    return BuildSpec.from_json(json.loads(json.dumps(spec.to_json(), allow_nan=False)))


def leaves(value, prefix=""):
    """Yield the dotted name and the value of each setting."""
    for field in fields(value):
        inner = getattr(value, field.name)
        if is_dataclass(inner):
            yield from leaves(inner, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, inner


def test_the_full_specs_cover_every_field():
    untouched = dict(leaves(BuildSpec()))
    for spec in FULL_SPECS:
        untouched = {name: value for name, value in leaves(spec) if untouched.get(name, object()) == value}
    assert list(untouched) == []


@pytest.mark.parametrize("spec", FULL_SPECS)
def test_every_field_survives_json(spec):
    assert through_json(spec) == spec


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(specs)
def test_any_spec_survives_json(spec):
    assert through_json(spec) == spec


@pytest.mark.parametrize("spec", [BuildSpec(), *FULL_SPECS])
def test_the_printed_line_parses_back_to_the_same_spec(mgym, monkeypatch, spec):
    parsed = []

    def stop_before_building(builder, *arguments, **keywords):
        parsed.append(builder.spec)
        raise InputError("Parsed.")

    monkeypatch.setattr(TensorRTBuilder, "build", stop_before_building)
    line = shlex.join(["build", "m.onnx", *spec.to_flags()])
    assert "Parsed." in mgym(*shlex.split(line), code=2).stderr
    assert parsed == [spec]


def test_sizes_may_be_numpy_integers():
    assert through_json(BuildSpec(shapes=ShapeSettings(max_batch=np.int64(8)))).shapes.max_batch == 8


def test_what_a_record_leaves_out_has_its_default():
    assert BuildSpec.from_json({"precision": {"precision": "bf16"}}) == BuildSpec(precision=PrecisionSettings("bf16"))


def test_data_that_is_a_python_iterable_is_refused():
    with pytest.raises(InputError, match="is a Python iterable"):
        BuildSpec(precision=PrecisionSettings(calib_data=iter([]))).to_json()


def test_an_unknown_setting_is_refused():
    with pytest.raises(InputError, match="unexpected keyword argument 'max_bach'"):
        BuildSpec.from_json({"shapes": {"max_bach": 8}})
