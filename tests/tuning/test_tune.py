"""Whole searches, and the steps that run an engine."""

import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import Engine, ShapeSettings, TensorRTBuilder, tune, verify
from modelgym_cli.tuning.workload import save_feeds
from tests.support import graphs
from tests.support.graphs import normal, relative_l2, run_exact
from tests.tuning.helpers import RELEASED_JOBS, run_job, texts

pytestmark = pytest.mark.gpu


def overflowing(path, width=64):
    """Write a model whose hidden values pass 65504, which no pattern shows."""
    text = f"""g (float[batch, {width}] x) => (float[batch, {width}] y) {{
        a = MatMul(x, w)\n b = Relu(a)\n up = MatMul(b, large)\n active = Relu(up)\n y = MatMul(active, small) }}"""
    scales = {"w": 1, "large": 1e5, "small": 1e-3}
    weights = {name: normal(width, width, seed=len(name), scale=scale / width**0.5) for name, scale in scales.items()}
    return graphs.write(path, text, **weights)


def finished_builds():
    """Return the engines whose build jobs have printed their results."""
    results = [file.read_text() for file in Path().glob("work/jobs/build-*.result")]
    return [Path(json.loads(text)["engine"]) for text in results if '"engine"' in text]


def test_a_killed_search_resumes_and_an_overflowing_model_gets_a_mixed_engine(mgym):
    words = ["tune", overflowing("m.onnx"), "--batch-size", "4", "--work-dir", "work", "--report", "r.html"]
    search = subprocess.Popen([sys.executable, "-m", "modelgym_cli", *words], stderr=subprocess.DEVNULL)
    while not finished_builds():
        assert search.poll() is None
        time.sleep(0.05)
    search.send_signal(signal.SIGKILL)
    search.wait()
    time.sleep(0.5)
    before = {engine: engine.stat().st_mtime_ns for engine in finished_builds()}
    result = mgym(*words, "--json").json
    assert before == {engine: engine.stat().st_mtime_ns for engine in before}
    found = {each["name"]: each for each in result["candidates"]}
    assert sum(each["resumed"] for each in found.values()) == len(before) > 0
    assert found["fp16"]["status"] == "inaccurate"
    assert found.keys() & {"int8", "fp8"} == set()
    assert list(Path().glob("work/jobs/command-*")) == []
    assert found["fp16 measured"]["error"] < 0.01
    assert "only float precisions" in result["notes"][0]
    assert verify("m.onnx", "m.engine")
    assert f"{result['winner']} is the fastest" in Path("r.html").read_text()
    tuned = json.loads(Path("m.engine.json").read_text())
    mgym(*shlex.split(result["command"])[1:])
    rebuilt = json.loads(Path("m.engine.json").read_text())
    assert rebuilt["precision"] == tuned["precision"]
    assert rebuilt["fingerprint"] == tuned["fingerprint"]


def test_released_job_files_build_check_and_time_an_engine():
    graphs.encoder("m.onnx")
    save_feeds(Path("checked"), [texts([3, 9, 14], 16), texts([20, 5], 32)])
    built = run_job(RELEASED_JOBS / "command_build.json")
    assert built["bytes"] == Path("m.engine").stat().st_size
    run_job(RELEASED_JOBS / "reference.json")
    checked = run_job(RELEASED_JOBS / "check.json")
    assert checked.keys() >= {"problem", "relative_l2", "agreement", "sample_errors", "ragged"}
    assert checked["problem"] is None
    assert checked["ragged"] is True
    assert checked["relative_l2"] < 1e-2
    assert checked["agreement"] > 0.9
    assert len(checked["sample_errors"]) == 5
    for name in ("time.json", "time_without_cuda_graphs.json"):
        timed = run_job(RELEASED_JOBS / name)
        assert timed.keys() == {"latency_ms", "throughput"}
        assert timed["latency_ms"] > 0
        assert list(timed["throughput"]) == ["1", "8"]


@pytest.mark.real_gpu
def test_a_budget_that_nothing_meets_exits_1_and_names_the_nearest(mgym):
    graphs.write_samples("d.npz", graphs.mlp("m.onnx"))
    result = mgym("tune", "m.onnx", "--data", "d.npz", "--max-error", "1e-9", "--json", code=1).json
    assert result["winner"] is None
    assert result["nearest"] in ("fp32", "fp32 exact")
    assert result["calibration_samples"] == 16
    assert result["checked_samples"] == 16
    assert not Path("m.engine").exists()


@pytest.mark.real_gpu
def test_a_model_that_overflows_gets_an_engine_faster_than_fp32(record_property):
    # Most of its MACs are in layers that fit fp16.
    layers = "".join(f"p{n} = MatMul(h{n}, w)\n h{n + 1} = Relu(p{n})\n" for n in range(8))
    text = f"""g (float[2048, 2048] h0) => (float[2048, 64] y) {{ {layers}
        up = MatMul(h8, large)\n active = Relu(up)\n y = MatMul(active, small) }}"""
    weights = {
        "w": normal(2048, 2048, scale=1 / 32),
        "large": normal(2048, 64, scale=2e3),
        "small": normal(64, 64) / 1e3,
    }
    graphs.write("m.onnx", text.replace("[2048,", "[batch,"), **weights)
    result = tune("m.onnx", shapes=ShapeSettings(1024, 1024, 1024), data=[{"h0": normal(1100, 2048)}], samples=1100)
    found = {each.name: each for each in result.candidates}
    record_property(
        "candidates", {name: (str(each.status), each.latency_ms, each.error) for name, each in found.items()}
    )
    assert found["fp16"].status == "inaccurate"
    assert result.winner.name.startswith("fp16 m")
    assert result.winner.error <= 0.01
    assert found["fp32"].status == "slower"


def test_ragged_rows_come_back_in_order():
    lengths = np.random.default_rng(0).integers(1, 30, 19)
    mask = (np.arange(100) < lengths[:, None]).astype(np.int64)
    feed = {"input_ids": np.random.default_rng(1).integers(0, 100, mask.shape), "attention_mask": mask}
    with Engine(TensorRTBuilder(max_batch=8, seq_len=32).build(graphs.encoder("m.onnx"))) as engine:
        actual = engine.run_ragged(feed)["hidden"]
    expected = run_exact("m.onnx", **feed)["hidden"] * mask[..., None]
    assert max(map(relative_l2, actual, expected)) < 1e-2
