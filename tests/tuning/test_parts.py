"""The parts of a search that need no GPU."""

import math
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import DataOptions, InputError, ShapeProfile, ShapeSettings
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.jobs import runner as jobs
from modelgym_cli.tensors.profiles import resolve_profiles
from modelgym_cli.trt.runtime.ragged import RaggedRunner
from modelgym_cli.tuning.candidates import pin_flags
from modelgym_cli.tuning.run import _export
from modelgym_cli.tuning.sensitivity import nodes_to_keep
from modelgym_cli.tuning.workload import split_samples
from tests.support import FIXTURES, graphs
from tests.support.graphs import normal

WORKER = """import json, os, signal, sys, time
step = json.load(open(sys.argv[1]))["step"]
open("started", "a").write(step + " ")
if step == "crash": os.kill(os.getpid(), signal.SIGFPE)
if step == "hang": time.sleep(600)
print(json.dumps({"step": step}))"""


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.setattr(jobs, "WORKER", (sys.executable, "-c", WORKER))
    return lambda timeout: jobs.JobRunner(Path("jobs"), timeout)


def test_a_crash_and_a_hang_cost_one_job_each_and_finished_jobs_are_not_repeated(runner):
    work = [jobs.Job(step, {}) for step in ("crash", "hang", "fine")]
    crash, hang, fine = runner(3).run("", work, 2, math.inf)
    assert ("SIGFPE" in crash.failure, "hang" in hang.failure, fine.result) == (True, True, {"step": "fine"})
    Path("started").write_text("")
    assert [each.is_resumed for each in runner(3).run("", work[::2], 2, math.inf)] == [True, True]
    assert Path("started").read_text() == ""


def test_the_deadline_stops_what_runs_and_starts_nothing_more(runner):
    outcomes = runner(600).run("", [jobs.Job("hang", {}), jobs.Job("fine", {})], 1, time.monotonic() + 1)
    assert [each.failure for each in outcomes] == [jobs.OUT_OF_TIME] * 2


def texts(lengths, width=64):
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    return {"input_ids": np.random.default_rng(0).integers(1, 100, mask.shape), "attention_mask": mask}


def test_no_sample_both_calibrates_and_judges():
    source = Source.open(graphs.encoder("m.onnx"))
    profile = resolve_profiles(source.signature, ShapeSettings())[0]
    split = split_samples(source, profile, [texts(range(10, 50))] * 3, DataOptions(), 256)
    sides = [
        {int(n) for feed in side for n in feed["attention_mask"].sum(1)} for side in (split.calibration, split.checked)
    ]
    assert (split.counts, sides[0] & sides[1], sides[0] | sides[1]) == ((20, 20), set(), set(range(10, 50)))
    assert set(pin_flags(source.signature, profile, split.checked)) <= {
        f"--pin=batch=8,sequence={n}" for n in (32, 48, 64)
    }


def test_sensitivity_finds_the_few_nodes_that_lose_accuracy():
    text = """g (float[batch, 64] x) => (float[batch, 64] y) { a = MatMul(x, w)\n b = Tanh(a)
        lifted = Add(b, big)\n lowered = Sub(lifted, big)\n c = MatMul(lowered, w)\n y = Tanh(c) }"""
    graphs.write("m.onnx", text, w=normal(64, 64, scale=0.1), big=normal(64, scale=200))
    feed = {"x": normal(8, 64)}
    kept = nodes_to_keep(Path("m.onnx"), [feed], 0.01)[0]
    assert graphs.error_of("m.onnx", feed)[0] > 0.03
    error, report = graphs.error_of("m.onnx", feed, keep_fp32=kept)
    assert (error < 0.01, report.nodes.get("fp16", 0) >= 3) == (True, True)


def ragged(path, *pins):
    model, seen = CpuModel.exact(Source.open(path).model), []
    bounds = [((1, 1), (8, 64), (8, 64)), *([pin] * 3 for pin in pins)]

    def run(feed):
        seen.append(feed["attention_mask"].shape)
        return model.run(feed)

    return RaggedRunner(
        run, [dict.fromkeys(texts([1]), ShapeProfile("", *each)) for each in bounds], "attention_mask"
    ), seen


def test_a_ragged_run_sorts_pads_to_the_nearest_profile_and_restores_the_order():
    runner, seen = ragged(graphs.encoder("m.onnx"), (8, 24))
    feed = texts([3, 60, 20, 5, 50, 18, 2, 9, 21, 19, 17, 22, 4, 7, 1, 23, 6])
    actual = runner.run(feed)["hidden"]
    assert seen[3:] == [(8, 64), (8, 24), (8, 24)]
    np.testing.assert_allclose(
        actual, graphs.run_exact("m.onnx", **feed)["hidden"] * feed["attention_mask"][..., None], atol=1e-4
    )
    with pytest.raises(InputError, match="takes 64"):
        runner.run(texts([70], 80))


@pytest.mark.parametrize("pooled", ["h", "masked"])
def test_a_model_that_sees_its_padding_is_refused(pooled):
    text = f"""g (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask) => (float[batch, 8] y) {{
        h = Gather(table, input_ids)\n keep = Cast<to = 1>(attention_mask)\n column = Unsqueeze(keep, last)
        masked = Mul(h, column)\n y = ReduceMean<axes = [1], keepdims = 0>({pooled}) }}"""
    runner, _ = ragged(graphs.write("m.onnx", text, table=normal(100, 8), last=graphs.i64([-1])))
    with pytest.raises(InputError, match="Padding changes"):
        runner.run(texts([5, 30]))


def test_with_no_gpu_or_bad_flags_nothing_starts(mgym, no_gpu):
    graphs.mlp("m.onnx")
    for flags in (
        "--max-error 0",
        "--min-agreement 98",
        "--time-limit 0",
        "--data gone.txt",
        "--task ner",
        "-o m.onnx",
    ):
        mgym("tune", "m.onnx", *flags.split(), code=2)
    assert "no usable GPU" in mgym("tune", "m.onnx", code=3).stderr
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_an_export_is_taken_over_only_while_its_file_is_the_same(monkeypatch):
    exports = []

    def export(title, work, *_):
        exports.append(work)
        shutil.copy(FIXTURES / "export_v1.model", "m.onnx")
        return [jobs.Outcome({"parts": []})]

    monkeypatch.setattr(runner := jobs.JobRunner(Path(), 1), "run", export)
    for flags, count in ([], 1), ([], 1), (["--task=ner"], 2), ([], 3):
        _export(runner, "torch.nn.modules.container.Sequential", Path("m.onnx"), flags, math.inf)
        assert len(exports) == count
    with pytest.raises(InputError, match="another model"):
        _export(runner, "other.py:make", Path("m.onnx"), [], math.inf)
