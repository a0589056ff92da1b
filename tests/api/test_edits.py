"""`--cut-at` and `--freeze`, from the build through the commands that read its manifest."""

import json
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import InputError, TensorRTBuilder
from modelgym_cli.api.bench.backends import onnx_backend
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.edits import ModelEdits
from tests.support.graphs import normal, write

FLAGS = ("--freeze", "rate=16000", "--cut-at", "scores", "--dim", "length=1:2:4", "-q")


@pytest.fixture(autouse=True)
def model():
    text = """g (float[n, 4] x, float[length, 4] past, int64 rate) => (int64[2, m] y) {
        wide = Constant <value = int64 {16000}> ()
        is_wide = Equal(rate, wide)
        scores = If(is_wide) <
            then_branch = a () => (float[n, 4] own) { own = MatMul(x, w) },
            else_branch = b () => (float[k, 4] joined) { joined = Concat <axis = 0> (past, x) }>
        y = NonZero(scores)
    }"""
    return write("m.onnx", text, w=normal(4, 4))


def test_the_commands_that_follow_a_build_take_the_source_as_edited(mgym):
    mgym("build", "m.onnx", *FLAGS)
    described = mgym("inspect", "m.engine", "--json").json
    assert described["edits"] == {"cut_at": ["scores"], "freeze": {"rate": "16000"}}
    assert [spec["name"] for spec in described["inputs"] + described["outputs"]] == ["x", "scores"]
    assert "rate=16000" in mgym("inspect", "m.engine").stdout

    np.savez("same.npz", x=normal(8, 4), past=normal(2, 4), rate=16000)
    np.savez("other.npz", x=normal(8, 4), rate=8000)
    assert mgym("verify", "m.onnx", "m.engine", "--no-engine", "--data", "same.npz", "--json").json["passed"]
    refusal = mgym("verify", "m.onnx", "m.engine", "--no-engine", "--data", "other.npz", code=2).stderr
    assert "'rate' is frozen at 16000" in refusal

    labelled = {"x": normal(8, 4), "label": np.arange(8) % 4}
    evaluate = ("eval", "m.onnx", "m.engine", "--no-engine", "--task", "image-classification", "--data", "rows.npz")
    np.savez("rows.npz", **labelled, rate=[16000] * 8)
    assert mgym(*evaluate, "--json").json["samples"] == 8
    np.savez("rows.npz", **labelled, rate=[16000] * 7 + [8000])
    assert "'rate' is frozen" in mgym(*evaluate, code=2).stderr

    with onnx_backend(Source.open("m.onnx").as_built(Path("m.engine")), 0) as backend:
        assert list(backend.runner.run({"x": normal(2, 4)})) == ["scores"]


@pytest.mark.gpu
def test_run_holds_samples_to_a_frozen_value(mgym):
    mgym("build", "m.onnx", *FLAGS)
    np.savez("same.npz", x=normal(8, 4), rate=16000)
    assert mgym("run", "m.engine", "--data", "same.npz", "-o", "y.npy", "--json").json["samples"] == 8
    np.savez("other.npz", x=normal(8, 4), rate=8000)
    assert "'rate' is frozen at 16000" in mgym("run", "m.engine", "--data", "other.npz", "-o", "y.npy", code=2).stderr


def test_calibrate_measures_the_branch_that_is_taken(mgym):
    np.savez("data.npz", x=normal(8, 4))
    assert "x" in mgym("calibrate", "m.onnx", "--data", "data.npz", "--all-tensors", *FLAGS, "--json").json["scales"]


def test_other_edits_are_another_engine():
    def build(**edits):
        return TensorRTBuilder(**edits).build("m.onnx", skip_unchanged=True)

    assert not build(cut_at="scores", freeze={"rate": 16000}).skipped
    assert build(cut_at=["scores"], freeze={"rate": np.array(16000)}).skipped
    assert not build(cut_at="own", freeze={"rate": 16000}).skipped


def test_a_spec_keeps_its_edits():
    spec = TensorRTBuilder(cut_at="a", freeze={"flag": True, "size": [640, 480]}).spec
    assert BuildSpec.from_json(json.loads(json.dumps(spec.to_json()))) == spec
    assert spec.edits == ModelEdits.from_flags(["a"], ["size = [640, 480]", "flag=TRUE"])
    assert {"--cut-at=a", "--freeze=flag=true", "--freeze=size=640,480"} <= set(spec.to_flags())


def test_the_whole_model_is_not_deleted_for_a_part():
    with pytest.raises(InputError, match="only a part"):
        TensorRTBuilder(cut_at="scores").build("m.onnx", delete_onnx=True)


@pytest.mark.gpu
def test_an_edited_engine_is_verified_and_timed(mgym):
    mgym("build", "m.onnx", *FLAGS, "--verify")
    timed = mgym("bench", "m.onnx", "m.engine", "--runs", "2", "--batch-sizes", "1", "--json").json
    assert {timing["backend"] for timing in timed["timings"]} == {"onnx", "trt"}
