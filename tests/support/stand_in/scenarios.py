"""Every builder flag against one release's bindings. test_sdk_releases.py runs this in a process of its own."""

import json
import subprocess
from pathlib import Path

import pytest
import tensorrt

from modelgym_cli import Engine, TensorRTBuilder, UnavailableError, read_table
from modelgym_cli.trt.builder import configure
from tests.support import graphs
from tests.support.stand_in.driver import Driver
from tests.support.stand_in.tensorrt import VC_PLUGINS, IOptimizationProfile, machine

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
    flags = ("--dla-core", 1, "--gpu-fallback")
    refusal = mgym("build", "m.onnx", *flags, code=2).stderr
    assert "one exact shape" in refusal
    assert "Drop --pin" in mgym("build", "m.onnx", *flags, "--batch-size=1", "--pin=batch=4", code=2).stderr
    assert not Path("m.engine").exists()
    settings = mgym("build", "m.onnx", *flags, *refusal.split()[-2:], "--verify", "--json").json["settings"]
    assert settings["dla_core"] == 1
    assert settings["gpu_fallback"] is True
    assert settings["weakly_typed"] is IS_10
    assert machine.config.default_device_type == tensorrt.DeviceType.DLA
    assert "no DLA core 2" in mgym("build", "m.onnx", "--dla-core", 2, code=3).stderr
    assert "needs --dla-core" in mgym("build", "m.onnx", "--gpu-fallback", code=2).stderr


def test_a_dla_build_says_which_layers_fell_back(mgym, monkeypatch):
    monkeypatch.setattr(machine, "dla_cores", 1)
    flags = ("--dla-core", 0, "--gpu-fallback", "--precision", "none")
    graphs.write("d.onnx", "g (float[2] x) => (float[2] y) { a = Relu(x) b = Erf(a) y = Relu(b) }")
    assert mgym("build", "d.onnx", *flags, "--json").json["settings"]["gpu_fallback_layers"] == ["node_b"]
    moved = "DLA supports only 16 subgraphs per DLA core. Switching to GPU for layer node_y"
    monkeypatch.setattr(machine, "during_build", lambda: machine.logger.log(tensorrt.ILogger.WARNING, moved))
    outcome = mgym("build", "d.onnx", *flags)
    assert "so the GPU does: node_b, node_y." in outcome.stderr
    assert "On the GPU: node_b, node_y" in " ".join(outcome.stdout.split())
    assert json.loads(Path("d.engine.json").read_text())["settings"]["gpu_fallback_layers"] == ["node_b", "node_y"]
    assert "gpu_fallback_layers" not in mgym("build", "d.onnx", "--json").json["settings"]


def test_setters_that_raise_give_mgyms_own_errors(mgym, monkeypatch):
    with Engine(TensorRTBuilder().build("m.onnx")) as engine, pytest.raises(UnavailableError, match="out of range"):
        engine._pool.create(1)
    monkeypatch.setattr(IOptimizationProfile, "largest_size", 16)
    assert "for 'x': Parameter check failed" in mgym("build", "m.onnx", code=2).stderr


def test_runs_are_timed_on_a_driver_before_570():
    with Engine(TensorRTBuilder().build("m.onnx")) as engine:
        assert engine.gpu_times({"x": graphs.normal(2, 64)}, runs=2) == [1, 1]


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_scaled_gemm_builds_in_fp16(kind):
    text = f"g ({kind}[2, 8] x) => ({kind}[2, 8] y) {{ y = Gemm<alpha = 0.3, beta = 1.7>(x, w, c) }}"
    dtype = "float32" if kind == "float" else kind
    graphs.write("g.onnx", text, w=graphs.normal(8, 8).astype(dtype), c=graphs.normal(8).astype(dtype))
    built = TensorRTBuilder().build("g.onnx", verify=True)
    assert built.verification.passed
    assert [repair.name for repair in built.manifest.precision.repairs] == ["scaled-gemm"]


def test_weights_only_is_not_promised(mgym):
    assert "INT4 alone" in mgym("build", "m.onnx", "--int8", "--weights-only").stderr


def test_a_version_compatible_engine_holds_the_parsers_plugins(mgym):
    text = "g (float[1, 2, 8] x) => (float[1, 2, 8] y) { y = InstanceNormalization(x, s, s) }"
    graphs.write("n.onnx", text, s=graphs.normal(2))
    mgym("build", "n.onnx", "--version-compatible")
    assert machine.config.plugins_to_serialize == [machine.plugin] == [VC_PLUGINS]
    assert VC_PLUGINS in mgym("build", "n.onnx", "--version-compatible", "--exclude-lean-runtime").stderr
    assert not machine.config.plugins_to_serialize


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
    outcome = mgym("build", "m.onnx", "--weakly-typed", "--int8", "--calib-table", "c.cache", "--keep-fp32", "Relu")
    unscaled = json.loads(Path("m.engine.json").read_text())["settings"]["tensors_without_scales"]
    assert "logits" in unscaled
    assert "active" not in unscaled
    assert f"stay in float: {unscaled[0]}" in outcome.stderr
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
    Path("text.so").write_text("not a library")
    assert "Cannot load the plugin" in mgym("build", "m.onnx", "--plugin", "text.so", code=2).stderr
    graphs.write("c.onnx", "g (float[2] x) => (float[2] y) { y = custom.Mystery(x) }")
    assert "'node_y' (Mystery)" in mgym("build", "c.onnx", code=4).stderr
    assert mgym("inspect", "c.onnx", "--json").json["unsupported"] == ["custom::Mystery"]
