"""The builder's flags and failures, on real TensorRT-RTX."""

import logging
import subprocess
from dataclasses import fields
from pathlib import Path

import onnx
import pytest
import typer

from modelgym_cli import BuilderSettings, InputError, TensorRTBuilder
from modelgym_cli.cli.app import app
from modelgym_cli.settings.flags import flag_name
from modelgym_cli.trt.sdk import load_sdk
from tests.support import graphs
from tests.support.graphs import f32, i64, normal, write


@pytest.fixture(autouse=True)
def model(monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("MGYM_SDK", "rtx")
    return graphs.mlp("m.onnx")


@pytest.mark.parametrize(
    ("flags", "effective"),
    [
        ("--max_workspace_size 1000000000", {"workspace_bytes": 10**9}),
        ("--builder_optimization_level 5 --max_aux_streams 0", {"builder_optimization_level": 5, "max_aux_streams": 0}),
        ("--sparse_weights --direct_io", {"sparse_weights": True, "direct_io": True}),
        ("--tactic_sources jit_convolutions", {"tactic_sources": ["JIT_CONVOLUTIONS"]}),
        ("--preview_features ALIASED_PLUGIN_IO_10_03", {"preview_features": ["ALIASED_PLUGIN_IO_10_03"]}),
        ("--tiling_optimization_level Fast", {"tiling_optimization_level": "FAST"}),
        ("--profiling_verbosity none", {"profiling_verbosity": "NONE"}),
        ("--compute_capability 86,8.9", {"compute_capability": ["86", "89"]}),
        ("--version_compatible --exclude_lean_runtime", {"version_compatible": True, "exclude_lean_runtime": True}),
        ("--strongly_typed --no-tf32", {"precision": "none"}),
        ("--strongly_typed --fp16", {"precision": "fp16"}),
    ],
)
def test_applied_and_read_back(mgym, flags, effective):
    assert effective.items() <= mgym("build", "m.onnx", *flags.split(), "--json").json["settings"].items()


@pytest.mark.parametrize(
    "flags", ["--timing-cache t", "--obey-precision-constraints", "--prefer-precision-constraints", "--strict-types"]
)
def test_reported_as_having_no_effect(mgym, flags):
    outcome = mgym("build", "m.onnx", *flags.split(), "--json")
    assert f"{flags.split()[0]} has no effect" in outcome.stderr
    assert len(outcome.json["settings"]["no_effect"]) == 1


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--dla-core 0", 3, "no DLA"),
        ("--gpu-fallback", 3, "no DLA"),
        ("--weakly-typed", 3, "Only TensorRT 10"),
        ("--hardware-compatibility-level ampere_plus", 3, "--compute-capability"),
        ("--version-compatible", 3, "--exclude-lean-runtime"),
        ("--tactic-sources CUBLAS", 3, "JIT_CONVOLUTIONS"),
        ("--compute-capability 86,89 --precision fp8 --weights-only", 3, "needs compute capability 8.9"),
        ("--compute-capability 75 --precision bf16", 3, "needs compute capability 8.0"),
        ("--tactic-sources CUBLUS", 2, "JIT_CONVOLUTIONS"),
        ("--profiling-verbosity loud", 2, "DETAILED"),
        ("--compute-capability 12", 2, "120"),
        ("--exclude-lean-runtime", 2, "needs --version-compatible"),
        ("--builder-optimization-level 6", 2, "0 to 5"),
        ("--workspace-gb 1 --max-workspace-size 9", 2, "cannot both"),
        ("--max-workspace-size 1000", 4, "Raise --workspace-gb"),
        ("--plugin absent.so", 2, "does not exist"),
        ("--meta frames", 2, "KEY=VALUE"),
    ],
)
def test_refused(mgym, flags, code, message):
    assert message in mgym("build", "m.onnx", *flags.split(), code=code).stderr
    assert not Path("m.engine").exists()


def test_every_setting_has_its_flag():
    flags = {name for option in typer.main.get_command(app).commands["build"].params for name in option.opts}
    assert {flag_name(field.name) for field in fields(BuilderSettings)} <= flags


def test_a_builder_flag_is_read_back_before_the_build(mgym):
    log = mgym("build", "m.onnx", "--sparse-weights").stderr
    assert "sparse_weights" in log[: log.index("Building engine")]
    assert "Int64 binding" not in mgym("build", graphs.encoder("e.onnx")).stderr


def test_keywords_and_the_callers_logger(caplog):
    caplog.set_level(logging.DEBUG, "mine")
    builder = TensorRTBuilder(max_batch=2, max_aux_streams=1, meta={"frames": 8}, logger=logging.getLogger("mine"))
    manifest = builder.build("m.onnx").manifest
    assert manifest.profiles[0]["x"].max == (2, 64)
    assert manifest.settings["max_aux_streams"] == 1
    assert manifest.meta == {"frames": "8"}
    assert "mine" in {record.name for record in caplog.records}
    with pytest.raises(InputError, match="Did you mean 'sparse_weights'"):
        TensorRTBuilder(sparse_weight=True)

    class Native(load_sdk().api.ILogger):
        def log(self, severity, message):
            lines.append(message)

    lines = []
    assert TensorRTBuilder(logger=Native()).build_plan("m.onnx")[:4] == b"vtrt"
    assert lines


@pytest.mark.parametrize("kind", graphs.ENCODERS)
def test_encoders_build_and_their_graphs_pass(mgym, kind):
    make, flags = graphs.ENCODERS[kind]
    built = mgym("build", make("e.onnx"), *flags.split(), "--json").json
    assert len(built["profiles"]) == 1 + flags.count("--pin")
    assert len(built["meta"]) == flags.count("--meta")
    mgym("verify", "e.onnx", "e.engine", "--no-engine")


def test_pin_auto_builds_a_ladder_and_is_suggested_only_where_it_would_add_one(mgym):
    assert mgym("build", graphs.mlp("m.onnx")).stdout.count("--pin auto") == 1
    assert "--pin auto" not in mgym("build", "m.onnx", "--batch-size", 4).stdout
    assert "--pin auto" not in mgym("build", "m.onnx", "--max-batch", 4, "--pin", "AUTO", "--pin", "batch=3").stdout
    built = mgym("inspect", "m.engine", "--json").json
    assert [profile["x"]["min"][0] for profile in built["profiles"]] == [1, 3, 1, 2, 4]


def test_a_shape_input_is_asked_for_and_never_guessed(mgym):
    for command in (["build"], ["verify", "--no-engine"]):
        assert "--min-shapes tail:NxN" in mgym(*command, graphs.shape_tensor_model("s.onnx"), code=2).stderr


def test_weights_listed_as_inputs_are_weights(mgym):
    write("w.onnx", "g (float[n, 4] x, float[4, 4] w) => (float[n, 4] y) { y = MatMul(x, w) }", w=normal(4, 4))
    assert [each["name"] for each in mgym("build", "w.onnx", "--json").json["inputs"]] == ["x"]
    mgym("verify", "w.onnx", "--no-engine")


def test_delete_onnx_takes_the_weights_too_but_only_after_success(mgym):
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="w.bin")
    mgym("build", "m.onnx", "--delete-onnx", "--dla-core", 0, code=3)
    assert mgym("build", "m.onnx", "--delete-onnx", "--json").json["deleted"] == ["m.onnx", "w.bin"]
    assert sorted(path.name for path in Path().iterdir()) == ["m.engine", "m.engine.json"]


def test_an_engine_that_could_not_be_verified_keeps_its_source(mgym, no_gpu):
    assert "not verified" in mgym("build", "m.onnx", "--verify", "--delete-onnx", code=3).stderr
    assert Path("m.onnx").exists()


def test_rtx_loads_no_plugin_and_says_so(mgym):
    source = b'#include <stdio.h>\n__attribute__((constructor)) void mark(void) { fclose(fopen("loaded", "w")); }'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "p.so"], input=source, check=True)
    outcome = mgym("build", "m.onnx", "--plugin", "p.so", "--sdk", "rtx", "--json")
    assert "--plugin has no effect" in outcome.stderr
    assert outcome.json["settings"]["plugin"] == []
    assert not Path("loaded").exists()


@pytest.mark.parametrize(
    ("text", "code", "expected"),
    [
        ("g (float[2] x) => (float[2] y) { y = custom.Mystery(x) }", 4, ["'node_y' (Mystery)", "--plugin"]),
        ("g (float[2] x) => (float[2] y) { y = Mystery(x) }", 4, ["'node_y' (Mystery)", "--plugin"]),
        ("g (float[4] x) => (int64[1, n] y) { y = NonZero(x) }", 4, ["'node_y' (NonZero)", "depends on the data"]),
        ("g (int16[4] x) => (int16[4] y) { y = Abs(x) }", 2, ["'x' is of type int16"]),
        ("g (float[n] x) => (float[n] x, float[n] y) { y = Abs(x) }", 2, ["'x' is both"]),
        ("g (float[n, 4] x) => (float[8, 4] y) { y = Add(x, eight) }", 2, ["cannot take every shape", "--max-batch"]),
        ("g (float[n, 4] x) => (float[8, 4] y) { y = Reshape(x, fixed) }", 2, ["cannot take every shape"]),
        ("g (float[2] x, int64[2] i) => (float[2] y) { y = Add(x, i) }", 2, ["not valid", "node_y"]),
    ],
)
def test_failures_name_the_node_the_cause_and_the_next_step(mgym, text, code, expected):
    message = mgym("build", write("f.onnx", text, eight=f32([[1]] * 8), fixed=i64([8, 4])), "-q", code=code).stderr
    assert all(part in message for part in expected), message
    assert len(message.splitlines()) == 2


def test_shapes_that_fit_one_branch_are_built_by_freezing_what_chooses_it(mgym):
    text = """g (float[n] x, int64 rate) => (float[2, 2] y) {
        is_high = Equal(rate, high)
        y = If(is_high) <
            then_branch = a () => (float[2, 2] p) { half = Slice(x, zero, four) p = Reshape(half, square) },
            else_branch = b () => (float[2, 2] q) { q = Reshape(x, square) }
        >
    }"""
    write("f.onnx", text, high=i64(16000), zero=i64([0]), four=i64([4]), square=i64([2, 2]))
    message = mgym("build", "f.onnx", "--shapes", "x:8", code=2).stderr
    assert "--freeze rate=VALUE" in message
    assert ".cpp" not in message
    mgym("build", "f.onnx", "--shapes", "x:8", "--freeze", "rate=16000")


def test_freezing_is_not_offered_for_a_failure_before_the_branches(mgym):
    text = """g (float[n] x, bool c) => (float[2, 2] y) { s = Reshape(x, square) y = If(c) <
        then_branch = a () => (float[2, 2] p) { p = Relu(s) },
        else_branch = b () => (float[2, 2] q) { q = Neg(s) } > }"""
    write("f.onnx", text, square=i64([2, 2]))
    message = mgym("build", "f.onnx", "--shapes", "x:8", code=2).stderr
    assert "--shapes" in message
    assert "--freeze" not in message


def test_weights_that_another_model_uses_are_not_deleted(mgym):
    onnx.save(onnx.load("m.onnx"), "a.onnx", save_as_external_data=True, location="w.data")
    Path("b.onnx").write_bytes(Path("a.onnx").read_bytes())
    assert mgym("build", "a.onnx", "--delete-onnx", "--json").json["deleted"] == ["a.onnx"]
    assert mgym("build", "b.onnx", "--delete-onnx", "--json").json["deleted"] == ["b.onnx", "w.data"]
