import os
import shlex
import subprocess
import sys
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from modelgym_cli import InputError, PrecisionSettings, ShapeSettings, verify
from modelgym_cli.api.verify.cases import Case
from modelgym_cli.api.verify.expectation import Recipe
from modelgym_cli.api.verify.locate import Locator, simulate
from modelgym_cli.formats.rewrite_report import SdkCapabilities
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.tensor_error import ErrorTally
from modelgym_cli.tensors.feeds import conform
from modelgym_cli.tensors.profiles import resolve_profiles
from modelgym_cli.tensors.signature import TensorSpec
from tests.support import faults, graphs
from tests.support.graphs import f32, i64, normal


def judged(expected, actual, limit=1e-2):
    tally = ErrorTally("logits")
    tally.add("case", expected, actual, len(expected))
    return tally.judge(limit)


def test_one_bad_row_cannot_hide_in_the_average():
    expected = normal(1000, 100)
    actual = expected.copy()
    actual[7] *= 1.05
    assert graphs.relative_l2(actual, expected) < 1e-2
    result = judged(expected, actual)
    assert (result.passed, result.worst_case) == (False, "case, row 7")
    assert result.relative_l2 == pytest.approx(0.05, rel=1e-3)


def test_one_bad_value_cannot_hide_in_a_large_row():
    expected = normal(1, 100_000)
    actual = expected.copy()
    actual[0, 5] += 1
    assert "one value is off" in judged(expected, actual).problem


def test_logits_near_zero_are_judged_by_the_outputs_usual_size():
    expected = f32([[3, -3], [1e-4, 2e-4], [-2, 2]])
    assert judged(expected, expected + f32(1e-3)).passed


def test_nan_infinity_fillers_integers_and_shapes():
    nan, masked = f32([[np.nan, 1]]), f32([[-np.inf, -3e38, 1]])
    assert not judged(nan, nan).passed
    assert not judged(f32([[1, 1]]), nan).passed
    assert judged(masked, masked).passed
    assert not judged(masked, f32([[-np.inf, -3e38, 2]])).passed
    assert not judged(masked, f32([[0, -3e38, 1]])).passed
    assert "1 of 2 values differ" in judged(i64([10**17, 5]), i64([10**17 + 1, 5])).problem
    assert "the shape is [0, 2]" in judged(normal(1, 2), normal(0, 2)).problem


def test_casts_only_without_loss():
    assert conform({"x": np.int32([1])}, [TensorSpec("x", "int64", (1,))])["x"].dtype == np.int64
    for array, dtype in [(i64([2**40]), "int32"), (f32([0.5]), "int64"), (i64([-1]), "uint64"), (i64([2]), "bool")]:
        with pytest.raises(InputError, match="would change"):
            conform({"x": array}, [TensorSpec("x", dtype, (1,))])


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
    assert (result.passed, result.samples, result.cases) == (True, 70, 9)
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
    assert (passed["engine"], passed[stage]) == (True, False)


def test_rows_that_depend_on_each_other_are_not_held_to_independence():
    path = graphs.write("m.onnx", "g (float[batch, 8] x) => (float[batch, 8] y) { y = Softmax<axis = 0>(x) }")
    result = verify(path, faults.Planted(path))
    assert (result.passed, [stage.name for stage in result.stages]) == (True, ["engine", "repeats"])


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


def test_locate_finds_an_overflow_in_12_layers_and_its_suggestion_mends_it(mgym):
    graphs.encoder("m.onnx", layers=12, gains={7: 5e4})
    flags = ("--no-engine", "--max-batch", 4, "--seq-len", 32)
    found = mgym("verify", "m.onnx", *flags, "--locate", "--json", code=1).json["location"]
    assert (found["node"], found["mends"], found["hidden"]) == ("node_up7", True, False)
    assert found["trials"] <= 10
    mgym("verify", "m.onnx", *flags, *shlex.split(found["suggestion"]))


@pytest.mark.parametrize("fused", [False, True])
def test_locate_in_an_engine_and_a_fault_that_exposing_hides(fused):
    source = Source.open(graphs.encoder("m.onnx", layers=4))
    profile = resolve_profiles(source.signature, ShapeSettings())[0]

    def engine(model, feed):
        """Gets one ReLU wrong in fp16. If `fused`, only while the tensors around it stay inside the kernel."""
        node = next(each for each in model.graph if each.name == "node_act2")
        is_split = any(value.is_graph_output() for value in [*node.inputs, *node.outputs])
        if node.outputs[0].dtype.name == "FLOAT16" and not (fused and is_split):
            node.op_type = "Abs"
        return simulate(model, feed)

    recipe = Recipe(Path("m.onnx"), PrecisionSettings(), profile, SdkCapabilities())
    found = Locator(recipe, engine, Case("", graphs.samples("m.onnx", 2), 2), "hidden", 2e-2).locate([], is_engine=True)
    assert (found.hidden, found.mends, "node_act2" in found.keep_fp32) == (fused, True, True)
    assert found.node in (("node_up2", "node_act2") if fused else ("node_act2",))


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
    assert (repeated.returncode, "FAILED (bf16" in repeated.stdout) == (1, True)
    suite = ElementTree.parse("j.xml").getroot()
    assert (suite.get("failures"), suite.get("skipped"), suite[0].get("name")) == ("1", "1", name)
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
