"""What verify says about its inputs and about a failure is true of this very build."""

import json
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import PrecisionSettings, verify
from tests.support import checkpoints, graphs


def advice(**options):
    (text,) = verify("m.onnx", no_engine=True, max_error=1e-9, **options).advice
    return text


def test_calibration_data_is_offered_only_if_it_was_not_given():
    samples = [graphs.samples(graphs.mlp("m.onnx"))]
    assert "--calib-data" in advice()
    assert "--calib-data" not in advice(precision=PrecisionSettings("int8", calib_data=samples))
    assert "real samples" not in advice(precision=PrecisionSettings("int8", calib_data=samples), data=samples)


def test_a_failure_on_generated_inputs_asks_first_for_real_ones():
    samples = [graphs.samples(graphs.mlp("m.onnx"))]
    assert "Try real samples with --data" in advice()
    assert "real samples" not in advice(data=samples)


def test_the_manifest_says_that_calibration_data_was_given(mgym):
    mgym("build", graphs.mlp("m.onnx"), "--calib-data", graphs.write_samples("d.npz", "m.onnx"))
    assert "--calib-data" not in advice(engine="m.engine")


def test_no_wider_type_is_offered_in_fp32():
    text = "g (float[n, 8, 4, 4] x) => (float[n, 8, 4, 4] y) { c = Conv(x, w) y = Mul(c, gain) }"
    graphs.write("m.onnx", text, w=graphs.normal(8, 8, 1, 1), gain=graphs.normal(8, 1, 1))
    text = advice(precision="fp32")
    assert "--no-optimize" in text
    assert "--precision" not in text
    assert "--calib-data" not in text


def test_an_engine_from_a_file_that_has_changed_is_called_stale(mgym):
    mgym("build", graphs.mlp("m.onnx"))
    graphs.mlp("m.onnx", seed=3)
    assert "The engine is stale" in mgym("verify", "m.onnx", "m.engine", "--no-engine", code=2).stderr


@pytest.mark.gpu
def test_a_stale_engine_that_fails_is_to_be_built_again(mgym):
    mgym("build", graphs.mlp("m.onnx"))
    result = mgym("verify", graphs.mlp("m.onnx", seed=3), "--json", code=1).json
    assert result["stale"]
    assert result["advice"][0].endswith("mgym build m.onnx -o m.engine")


def test_an_engine_from_another_graph_than_this_release_makes_is_called_stale(mgym):
    mgym("build", graphs.mlp("m.onnx"))
    assert not verify("m.onnx", "m.engine", no_engine=True).stale
    manifest = json.loads(Path("m.engine.json").read_text())
    manifest["precision"]["nodes"] = {"fp16": 1, "fp32": 3}
    Path("m.engine.json").write_text(json.dumps(manifest))
    assert verify("m.onnx", "m.engine", no_engine=True).stale


def test_a_pass_says_whether_its_inputs_were_generated_or_real(mgym):
    assert "generated samples" in mgym("verify", graphs.mlp("m.onnx"), "--no-engine").stdout
    assert (
        "32 real samples"
        in mgym("verify", "m.onnx", "--no-engine", "--data", graphs.write_samples("d.npz", "m.onnx")).stdout
    )


def test_truncated_texts_are_counted(mgym):
    checkpoints.add_tokenizer(Path())
    Path("d.txt").write_text("the cat\n" + "the cat " * 10 + "\n" + "cat " * 30 + "\n")
    flags = ("--no-engine", "--data", "d.txt", "--seq-len", 8, "--json")
    result = mgym("verify", graphs.encoder("m.onnx"), *flags).json
    assert result["truncated"] == 2
    assert "2 of the texts did not fit" in result["notes"][0]


@pytest.mark.parametrize(("low", "high"), [(0, 255), (-0.01, 0.01), (0, 1)])
@pytest.mark.parametrize("first_step", ["Identity(x)", "Mul(x, half)"])
def test_generated_inputs_keep_to_the_calibrated_range(mgym, first_step, low, high):
    text = f"""g (float[n, 3, 16, 16] x) => (float[n, 8, 12, 12] y) {{
        prepared = {first_step} first = Conv(prepared, w1) active = Relu(first) y = Conv(active, w2) }}"""
    weights = {"w1": graphs.normal(8, 3, 3, 3, scale=0.2 / high), "w2": graphs.normal(8, 8, 3, 3, seed=1, scale=0.1)}
    graphs.write("m.onnx", text, half=graphs.f32(0.5), **weights)
    shape = (16, 3, 16, 16)
    np.save("d.npy", np.random.default_rng(0).uniform(low, high, (*shape[:2], 1, 1)) * np.ones(shape))
    mgym("calibrate", "m.onnx", "--data", "d.npy", "--method", "minmax", "--all-tensors")
    result = verify("m.onnx", no_engine=True, precision=PrecisionSettings("int8", calib_table="m.cache"))
    assert result.passed
    assert "The generated 'x' runs from" in result.notes[0]
