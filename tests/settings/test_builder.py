import json

import pytest

from modelgym_cli import BuilderSettings, TensorRTBuilder
from tests.support import FIXTURES, graphs


@pytest.fixture
def recorded():
    """The settings in the manifest of a real build, which left every builder setting alone."""
    return json.loads((FIXTURES / "manifest_v1.json").read_text())["settings"]


def test_a_real_manifest_gives_the_settings_that_the_sdk_used(recorded):
    assert recorded["max_aux_streams"] == -1
    assert BuilderSettings.from_effective(recorded, ()) == BuilderSettings(
        max_workspace_size=4 * 2**30,
        builder_optimization_level=3,
        max_aux_streams=None,
        tactic_sources=("EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS"),
        tiling_optimization_level="NONE",
        profiling_verbosity="DETAILED",
    )


@pytest.mark.parametrize(
    "changed",
    [
        {"builder_optimization_level": 0},
        {"max_aux_streams": 0},
        {"sparse_weights": True},
        {"direct_io": True},
        {"preview_features": ("ALIASED_PLUGIN_IO_10_03",)},
        {"tiling_optimization_level": "FULL"},
        {"profiling_verbosity": "NONE"},
        {"hardware_compatibility_level": "AMPERE_PLUS"},
        {"compute_capability": ("86", "89")},
        {"version_compatible": True, "exclude_lean_runtime": True},
        {"dla_core": 0, "gpu_fallback": True},
        {"weakly_typed": True, "obey_precision_constraints": True},
        {"weakly_typed": True, "prefer_precision_constraints": True},
    ],
    ids="+".join,
)
def test_every_setting_that_changes_the_engine_is_carried(recorded, changed):
    settings = BuilderSettings.from_effective(recorded | changed, ())
    assert {name: getattr(settings, name) for name in changed} == changed


def test_no_file_that_a_manifest_names_is_used(recorded):
    settings = BuilderSettings.from_effective(recorded | {"timing_cache": "t.cache", "plugin": ["old.so"]}, ["mine.so"])
    assert settings.timing_cache is None
    assert settings.plugin == ("mine.so",)


def test_an_engine_with_no_manifest_gets_the_defaults():
    assert BuilderSettings.from_effective({}, ()) == BuilderSettings()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{}, {"max_aux_streams": 2, "tactic_sources": "-EDGE_MASK_CONVOLUTIONS,-JIT_CONVOLUTIONS"}]
)
def test_a_rebuild_has_the_same_effective_settings(settings):
    first = TensorRTBuilder(**settings).build(graphs.mlp("m.onnx")).manifest.settings
    again = TensorRTBuilder(settings=BuilderSettings.from_effective(first, ())).build("m.onnx").manifest.settings
    assert again == first
