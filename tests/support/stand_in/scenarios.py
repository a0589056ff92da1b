"""Every builder flag against one release's bindings. test_sdk_releases.py runs this in a process of its own."""

import subprocess
from pathlib import Path

import pytest
import tensorrt

from modelgym_cli import TensorRTBuilder, read_table
from modelgym_cli.trt.builder import configure
from tests.support import graphs
from tests.support.stand_in.driver import Driver
from tests.support.stand_in.tensorrt import machine

RELEASE = ".".join(tensorrt.__version__.split(".")[:2])
IS_10 = RELEASE.startswith("10")
only_10 = pytest.mark.skipif(not IS_10, reason="TensorRT 11 has no weak typing")

# The flags, the effective setting that they give, and the releases that refuse them.
ROWS = [
    ("--workspace-gb 2", {"workspace_bytes": 2**31}, ()),
    ("--max-workspace-size 4096", {"workspace_bytes": 4096}, ()),
    ("--no-tf32", {"tf32": False}, ()),
    ("--builder-optimization-level 0", {"builder_optimization_level": 0}, ()),
    ("--max-aux-streams 2", {"max_aux_streams": 2}, ()),
    ("--sparse-weights --direct-io", {"sparse_weights": True, "direct_io": True}, ()),
    ("--tactic-sources edge_mask_convolutions", {"tactic_sources": ["EDGE_MASK_CONVOLUTIONS"]}, ()),
    ("--tactic-sources=+CUBLAS,-JIT_CONVOLUTIONS", {"tactic_sources": ["CUBLAS"]}, ("11.4",)),
    ("--preview-features aliasedPluginIO1003", {"preview_features": ["ALIASED_PLUGIN_IO_10_03"]}, ()),
    ("--tiling-optimization-level 3", {"tiling_optimization_level": "FULL"}, ("10.3",)),
    ("--profiling-verbosity none", {"profiling_verbosity": "NONE"}, ()),
    ("--hardware-compatibility-level ampere+", {"hardware_compatibility_level": "AMPERE_PLUS"}, ()),
    (
        "--hardware-compatibility-level sameComputeCapability",
        {"hardware_compatibility_level": "SAME_COMPUTE_CAPABILITY"},
        ("10.3",),
    ),
    ("--compute-capability 86", {}, ("10.3", "10.16", "11.4")),
    ("--version-compatible", {"version_compatible": True}, ()),
    ("--version-compatible --exclude-lean-runtime", {"exclude_lean_runtime": True}, ()),
    ("--timing-cache t.cache", {"timing_cache": "t.cache"}, ()),
    ("--dla-core 0", {}, ("10.3", "10.16", "11.4")),
    ("--strongly-typed", {"precision": "none", "weakly_typed": False}, ()),
    ("--weakly-typed", {"weakly_typed": True, "fp16": True}, ("11.4",)),
    ("--weakly-typed --precision bf16", {"bf16": True}, ("11.4",)),
    ("--weakly-typed --obey-precision-constraints", {"obey_precision_constraints": True}, ("11.4",)),
    ("--weakly-typed --prefer-precision-constraints", {"prefer_precision_constraints": True}, ("11.4",)),
    ("--weakly-typed --strict-types", {"prefer_precision_constraints": True}, ("11.4",)),
]


@pytest.fixture(autouse=True)
def model():
    return graphs.mlp("m.onnx")


@pytest.mark.parametrize(("flags", "effective", "refused_by"), ROWS)
def test_flag(mgym, flags, effective, refused_by):
    if RELEASE in refused_by:
        assert f"TensorRT {RELEASE}" in mgym("build", "m.onnx", *flags.split(), code=3).stderr
    else:
        settings = mgym("build", "m.onnx", *flags.split(), "--json").json["settings"]
        assert {name: settings[name] for name in effective} == effective
        assert machine.network.is_strong == ("--weakly-typed" not in flags)


def test_a_name_or_signature_that_the_release_lacks_fails(monkeypatch):
    config = tensorrt.Builder(tensorrt.Logger()).create_builder_config()
    with pytest.raises(AttributeError, match="max_workspace_size"):
        config.max_workspace_size = 1
    with pytest.raises(TypeError, match="no overload"):
        config.set_flag(1)
    with pytest.raises(TypeError, match="no overload"):
        config.set_memory_pool_limit(tensorrt.MemoryPoolType.WORKSPACE)
    # What a script from before TensorRT 11 does, planted in mgym's own build.
    monkeypatch.setattr(configure.Configuration, "_set_dla", lambda *_: config.set_flag(tensorrt.BuilderFlag.FP16))
    if IS_10:
        TensorRTBuilder().build("m.onnx")
    else:
        with pytest.raises(AttributeError, match="FP16"):
            TensorRTBuilder().build("m.onnx")


def test_a_setter_that_ignores_its_value_is_caught(mgym, monkeypatch):
    monkeypatch.setattr("tests.support.stand_in.tensorrt.IBuilderConfig.set_tactic_sources", lambda *_: None)
    assert "did not take" in mgym("build", "m.onnx", "--tactic-sources", "EDGE_MASK_CONVOLUTIONS", code=3).stderr


def test_a_timing_cache_keeps_both_of_two_overlapping_builds_and_refuses_another_gpus(mgym, monkeypatch):
    def other_build():
        monkeypatch.setattr(machine, "during_build", lambda: None)
        TensorRTBuilder(timing_cache="t.cache").build(graphs.convnet("c.onnx"))

    monkeypatch.setattr(machine, "during_build", other_build)
    mgym("build", "m.onnx", "--timing-cache", "t.cache")
    assert Path("t.cache").read_text() == "A convnet mlp"
    monkeypatch.setattr(machine, "gpu", "B")
    assert "another GPU" in mgym("build", "m.onnx", "--timing-cache", "t.cache", code=2).stderr
    assert Path("t.cache").read_text() == "A convnet mlp"


def test_dla(mgym, monkeypatch):
    monkeypatch.setattr(machine, "dla_cores", 2)
    settings = mgym("build", "m.onnx", "--dla-core", 1, "--gpu-fallback", "--verify", "--json").json["settings"]
    assert settings["dla_core"] == 1
    assert settings["gpu_fallback"] is True
    assert settings["weakly_typed"] is IS_10
    assert machine.config.default_device_type == tensorrt.DeviceType.DLA
    assert "no DLA core 2" in mgym("build", "m.onnx", "--dla-core", 2, code=3).stderr
    assert "needs --dla-core" in mgym("build", "m.onnx", "--gpu-fallback", code=2).stderr


@only_10
@pytest.mark.parametrize(
    ("header", "calibrator"),
    [
        ("TRT-8601-MinMaxCalibration", "IInt8MinMaxCalibrator"),
        ("TRT-5101-EntropyCalibration2", "IInt8EntropyCalibrator2"),
    ],
)
def test_a_weakly_typed_build_hands_over_the_cache(mgym, header, calibrator):
    Path("c.cache").write_text(f"{header}\nx: 3c010204\nactive: 3d000000\n")
    mgym("build", "m.onnx", "--weakly-typed", "--int8", "--calib-table", "c.cache", "--keep-fp32", "Relu")
    config = machine.config
    assert {flag.name for flag in config.on} == {"INT8", "FP16", "TF32", "OBEY_PRECISION_CONSTRAINTS"}
    assert isinstance(config.int8_calibrator, getattr(tensorrt, calibrator))
    assert config.int8_calibrator.get_batch(["x"]) is None
    Path("given.cache").write_bytes(config.int8_calibrator.read_calibration_cache())
    given = read_table("given.cache")
    assert given.scales == read_table("c.cache").scales
    assert given.header.split("-")[2] == header.split("-")[2]
    assert config.calibration_profile.bounds == {"x": ((8, 64),) * 3}
    assert [layer.name for layer in machine.network.layers if layer.precision] == ["node_active"]
    assert "QuantizeLinear" not in {node.op_type for node in machine.network.model.graph.node}


def test_embedded_host_code_runs_only_when_asked(mgym):
    mgym("build", "m.onnx", "--version-compatible", "--verify")
    assert "--allow-host-code" in mgym("verify", "m.onnx", code=2).stderr
    mgym("verify", "m.onnx", "--allow-host-code")


def test_a_skipped_build_does_not_run_the_host_code_of_a_plan_that_it_did_not_make(mgym):
    flags = ("--version-compatible", "--verify", "--skip-unchanged")
    mgym("build", "m.onnx", *flags)
    refusal = mgym("build", "m.onnx", *flags, code=2).stderr
    assert "embeds native code" in refusal
    assert "without --skip-unchanged" in refusal


def test_fp8_is_refused_on_an_older_gpu(mgym, monkeypatch):
    monkeypatch.setattr(Driver, "compute_capability", (8, 0))
    assert "8.9" in mgym("build", "m.onnx", "--precision", "fp8", "--weights-only", code=3).stderr


def test_plugins_and_unknown_operators(mgym):
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", "p.so"], input=b"void getCreators(void) {}", check=True)
    mgym("build", "m.onnx", "--plugin", "p.so")
    assert machine.plugin == str(Path("p.so").resolve())
    graphs.write("c.onnx", "g (float[2] x) => (float[2] y) { y = custom.Mystery(x) }")
    assert "'node_y' (Mystery)" in mgym("build", "c.onnx", code=4).stderr
    assert mgym("inspect", "c.onnx", "--json").json["unsupported"] == ["custom::Mystery"]
