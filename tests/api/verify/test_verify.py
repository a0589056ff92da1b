import os
import subprocess
import sys
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from modelgym_cli import InputError, verify
from tests.support import faults, graphs
from tests.support.graphs import normal


def test_no_engine_passes_a_sound_graph_and_says_that_none_ran(mgym):
    assert "No engine was run" in mgym("verify", graphs.encoder("m.onnx"), "--no-engine").stdout


def test_no_engine_fails_an_overflow_and_blames_the_precision(mgym):
    graphs.encoder("m.onnx", gains={0: 5e4})
    assert mgym("verify", "m.onnx", "--no-engine", "--json", code=1).json["blame"] == ["precision"]
    mgym("verify", "m.onnx", "--no-engine", "--precision", "bf16")


def test_atol_and_rtol_replace_the_defaults(mgym):
    mgym("verify", graphs.mlp("m.onnx"), "--no-engine", "--atol", 1e-6, code=1)
    mgym("verify", "m.onnx", "--no-engine", "--atol", 1e-2, "--rtol", 1e-2)


def test_a_second_onnx_file_in_the_engines_place(mgym):
    mgym("build", graphs.mlp("m.onnx"), "--save-onnx", "half.onnx")
    assert mgym("verify", "m.onnx", "half.onnx", "--json").json["engine_ran"] is False
    mgym("verify", "m.onnx", graphs.mlp("other.onnx", seed=5), code=1)
    assert "takes input_ids" in mgym("verify", "m.onnx", graphs.encoder("text.onnx"), code=2).stderr


def test_npz_data_is_split_to_fit_and_refused_outside_the_profile():
    graphs.encoder("m.onnx")
    for name, shape in (("many.npz", (70, 16)), ("long.npz", (2, 129))):
        np.savez(name, input_ids=np.full(shape, 3, np.int32), attention_mask=np.ones(shape, np.int64))
    result = verify("m.onnx", no_engine=True, data="many.npz")
    assert result.passed
    assert result.samples == 70
    assert result.cases == 9
    with pytest.raises(InputError, match="allowed range 1x1 to 32x128"):
        verify("m.onnx", no_engine=True, data="long.npz")


def test_runs_are_seeded():
    graphs.mlp("m.onnx")
    first, again, other = (verify("m.onnx", no_engine=True, seed=seed).stages for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("name", faults.FAULTS)
def test_a_planted_fault_is_caught_with_no_flags(name):
    path, engine = faults.plant(name, ".")
    assert verify(path, engine).blame == ("engine",)


@pytest.mark.parametrize("make", dict.fromkeys(make for make, _ in faults.FAULTS.values()))
def test_the_same_models_pass_with_no_fault(make):
    path = make("m.onnx")
    assert verify(path, faults.Planted(path)).passed
    assert verify(path, faults.Planted(path, model=graphs.rewritten(path)[0])).passed


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("1% of the padding leaks in", "padding"),
        ("1% of the next row leaks in", "rows"),
        ("1% jitter between runs", "repeats"),
    ],
)
def test_faults_under_the_limit_show_against_the_engine_itself(name, stage):
    result = verify(*faults.plant(name, "."))
    passed = {each.name: each.passed for each in result.stages}
    assert passed["engine"]
    assert not passed[stage]


def test_rows_that_depend_on_each_other_are_not_held_to_independence():
    path = graphs.write("m.onnx", "g (float[batch, 8] x) => (float[batch, 8] y) { y = Softmax<axis = 0>(x) }")
    result = verify(path, faults.Planted(path))
    assert result.passed
    assert [stage.name for stage in result.stages] == ["engine", "repeats"]


def test_tied_indices_may_come_in_any_order():
    path = faults.top_k("m.onnx")
    last_first = faults.Planted(path, lambda run, feed: 7 - run({"x": feed["x"][:, ::-1]}))
    x = {"x": normal(8, 8)}
    assert (last_first.run(x)["picks"] != graphs.run_exact(path, **x)["picks"]).any()
    assert verify(path, last_first).passed


def test_a_wrong_calibration_scale_is_blamed_on_the_precision(mgym):
    faults.with_a_wrong_scale(graphs.mlp(Path("m.onnx")))
    result = mgym("verify", "m.onnx", "--no-engine", "--int8", "--calib-table", "m.cache", "--json", code=1).json
    assert result["blame"] == ["precision"]


def test_a_saved_failure_repeats_from_anywhere_and_junit_keeps_names_as_text(mgym):
    model = onnx.load(graphs.mlp("m.onnx"))
    model.graph.output[0].name = model.graph.node[-1].output[0] = name = '<a & "b">'
    onnx.save(model, "my model.onnx")
    flags = ("--no-engine", "--precision", "bf16", "--atol", 1e-3, "--max-batch", 64)
    mgym("verify", "my model.onnx", *flags, "--save-failure", "bad", "--junit", "j.xml", code=1)
    inputs, expected, actual = (np.load(f"bad/{each}.npz") for each in ("inputs", "expected", "actual"))
    np.testing.assert_array_equal(graphs.run_exact("my model.onnx", **inputs)[name], expected[name])
    assert np.abs(actual[name] - expected[name]).max() > 1e-3
    Path("mgym").write_text(f'#!/bin/sh\nexec {sys.executable} -m modelgym_cli "$@"')
    Path("mgym").chmod(0o755)
    environment = {**os.environ, "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    repeated = subprocess.run(
        [Path("bad/repeat.sh").absolute()], cwd="/", env=environment, capture_output=True, text=True
    )
    assert repeated.returncode == 1
    assert "FAILED (bf16" in repeated.stdout
    suite = ElementTree.parse("j.xml").getroot()
    assert suite.get("failures") == "1"
    assert suite.get("skipped") == "1"
    assert suite[0].get("name") == name
    mgym("verify", "my model.onnx", "absent.engine", "--junit", "j.xml", code=2)
    assert ElementTree.parse("j.xml").getroot().get("errors") == "1"


def test_memory_does_not_grow_with_samples():
    path = graphs.encoder("m.onnx")

    def peak(samples):
        tracemalloc.start()
        assert verify(path, faults.Planted(path), samples=samples).samples >= samples
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert peak(50) * 1.2 > peak(500)


def test_a_model_that_gives_nan_blames_the_inputs_and_a_stray_engine_is_refused(mgym):
    graphs.write("m.onnx", "g (float[n, 8] x) => (float[n, 8] y) { y = Sqrt(x) }")
    assert "--data" in mgym("verify", "m.onnx", "--no-engine", code=1).stdout
    mgym("verify", "m.onnx", graphs.mlp("other.onnx"), "--no-engine", code=2)
