import json
import os
import random
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

from modelgym_cli import OnnxExporter, make
from modelgym_cli.api.identity import model_identity
from modelgym_cli.cli.app import app
from modelgym_cli.files.digests import Digests
from modelgym_cli.files.outputs import folder_lock
from modelgym_cli.formats.manifest import read_manifest
from modelgym_cli.jobs.job import Outcome
from modelgym_cli.jobs.runner import JobRunner
from modelgym_cli.project import executor, steps
from modelgym_cli.project.baseline import read_baseline, regressions
from modelgym_cli.project.target import Allowance
from modelgym_cli.trt.cuda import Gpu
from tests.support import ROOT, answering, checkpoints, graphs, labelled_files

MAKE = [sys.executable, "-m", "modelgym_cli", "make", "--no-engine", "--json", "--quiet"]
PROJECT = """
[models.a]
source = "a.onnx"
precision = ["fp16", "int8"]
calibrate = { data = "calibration.npz" }
verify = { data = "held-out.npz", max_error = 0.1 }
[models.b]
source = "b.onnx"
"""


@pytest.fixture
def project():
    graphs.mlp("b.onnx", seed=5)
    graphs.write_samples("calibration.npz", graphs.mlp("a.onnx"))
    graphs.write_samples("held-out.npz", "a.onnx", seed=1)
    Path("mgym.toml").write_text(PROJECT)


@pytest.fixture
def in_process(monkeypatch):
    """Run each step's real command in this process, which saves starting Python. Return the commands."""
    ran = []

    def run(runner, title, jobs, at_once):
        for job in jobs:
            ran.append(job.arguments["words"][0])
            result = CliRunner().invoke(app, [*job.arguments["words"], "--json"])
            runner.path_of(job, "result").write_text(result.stdout)
            runner.path_of(job, "log").write_text(result.stderr)
            yield Outcome(result=json.loads(result.stdout), exit_code=result.exit_code)

    monkeypatch.setattr(JobRunner, "run", lambda *given, **named: list(run(*given, **named)))
    return ran


def changes(**options):
    """Make the project, and return the status and the steps of each target that is not unchanged."""
    targets = make(no_engine=True, **options).targets
    return {each.label: " ".join([each.status, *each.steps]) for each in targets if each.status != "unchanged"}


def edit(old, new):
    Path("mgym.toml").write_text(Path("mgym.toml").read_text().replace(old, new))


def test_only_what_depends_on_a_change_is_made_again(project, in_process, monkeypatch):
    assert changes(dry_run=True)["a/int8"] == "outdated calibrate build verify"
    assert not Path("out").exists()
    assert len(changes()) == 3
    os.utime("a.onnx")
    assert changes() == {}
    graphs.mlp("b.onnx", seed=6)
    assert changes() == {"b/fp16": "built build"}
    assert len(list(Path("out/.mgym-steps").glob("build-*.result"))) == 3
    graphs.write_samples("calibration.npz", "a.onnx", seed=2)
    assert changes() == {"a/int8": "built calibrate build verify"}
    edit("0.1", "0.2")
    assert changes() == {"a/fp16": "built verify", "a/int8": "built verify"}
    Path("out/b/fp16/model.engine").write_bytes(b"damaged")
    assert changes() == {"b/fp16": "built"}
    assert read_manifest(Path("out/b/fp16/model.engine"))
    Path("tokenizer.json").write_text("{}")
    assert changes(dry_run=True, names=["b"]) == {"b/fp16": "outdated build"}
    Path("tokenizer.json").unlink()
    for owner, name, value in [
        (steps, "__version__", "99"),
        (steps, "sdk_stamp", lambda choice: ["99"]),
        (executor, "all_gpus", lambda: [Gpu("Other", 90, 1, "13.0")]),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert len(changes(dry_run=True)) == 3


def test_a_damaged_step_runs_again(project, in_process):
    edit('"fp16", ', "")
    assert make(names="a", no_engine=True)
    (table,) = Path("out/.mgym-steps").glob("*/model.cache")
    table.write_bytes(table.read_bytes()[:30])
    assert changes(names="a") == {"a/int8": "built calibrate"}
    (manifest,) = Path("out/.mgym-steps").glob("*/model.engine.json")
    manifest.unlink()
    assert changes(names="a")["a/int8"].startswith("built build")
    assert changes(names="a") == {}


def test_a_bad_calibration_fails_each_time_and_leaves_the_old_engine(project, in_process, mgym):
    edit('"fp16", ', "")
    Path("baseline.json").write_text(mgym("make", "a", "--no-engine", "--json").stdout)
    engine = Path("out/a/int8/model.engine")
    good = engine.read_bytes()
    np.savez("calibration.npz", x=graphs.normal(32, 64, scale=0.01))
    edit('"calibration.npz"', '"calibration.npz", all_tensors = true')
    Path("b.onnx").write_text("<html>")
    assert changes() == {"a/int8": "failed calibrate build verify", "b/fp16": "failed"}
    assert changes(report="r.html", junit="j.xml")["a/int8"] == "failed verify"
    assert 'failures="2"' in Path("j.xml").read_text()
    assert "2 failed" in Path("r.html").read_text()
    edit("0.1", "100, min_cosine = 1e-9, min_agreement = 1e-9")
    assert "baseline: its error rose" in mgym("make", "a", "--no-engine", "--baseline", "baseline.json", code=1).stdout
    assert engine.read_bytes() == good


@pytest.mark.parametrize("name", ["mgym.toml", "a.onnx", "held-out.npz", "metric.py"])
def test_a_report_never_replaces_an_input(project, mgym, name):
    Path("metric.py").write_text("def score(): ...")
    edit('"b.onnx"', '"b.onnx"\neval = { data = "calibration.npz", metric = "metric.py:score" }')
    before = Path(name).read_bytes()
    assert "is also an input" in mgym("make", "b", "--junit", name, code=2).stderr
    assert Path(name).read_bytes() == before


def test_what_is_made_from_a_model_is_no_part_of_it():
    def identity_after(*names):
        for name in names:
            Path("model", name).parent.mkdir(exist_ok=True)
            Path("model", name).write_text(name)
        return model_identity("model", None, Digests())

    first = identity_after("config.json")
    exported = ("m.onnx", "m.onnx.0123456789ab.data", "m.processor/tokenizer.json")
    built = ("m.engine", "m.engine.json", "m.engine.verified", "m.engine.processor-01234567/tokenizer.json")
    assert identity_after(*exported, *built) == first
    read = ("model.safetensors", "1_Pooling/config.json", "my.processor.py", "search.engine.bin")
    assert len({first, *map(identity_after, read)}) == 1 + len(read)


def test_a_baseline_holds_each_figure_to_its_allowance():
    before = read_baseline(ROOT / "tests/fixtures/make_1.json")["a/fp16"]

    def worse(**figures):
        return [name for name, why in regressions(replace(before, **figures), before, Allowance()).items() if why]

    assert worse(error=0.0012, score=0.895, latency_ms={"1": 1.09}) == []
    assert worse(error=0.0013, score=0.894, latency_ms={"1": 1.11}) == ["verify", "eval", "bench"]
    assert worse(score=0.8, lower_is_better=True, latency_ms={"1": 9}, gpu_name="Other") == []


@pytest.mark.parametrize("figure", ["NaN", "Infinity", '"0.001"'])
def test_a_baseline_with_a_figure_that_is_no_number_is_refused(project, mgym, figure):
    record = json.loads((ROOT / "tests/fixtures/make_1.json").read_text())
    record["targets"][0]["error"] = "FIGURE"
    Path("baseline.json").write_text(json.dumps(record).replace('"FIGURE"', figure))
    assert "is not the result of a make" in mgym("make", "--baseline", "baseline.json", code=2).stderr
    assert not Path("out").exists()


def test_names_stay_text_in_the_table_and_the_reports(mgym):
    name = "<script>[bold]\x1b[31m&.onnx"
    Path(name).write_text("<html>")
    Path("mgym.toml").write_text(f"[models.a]\nsource = {json.dumps(name)}")
    assert "<script>[bold]\\x1b[31m&" in mgym("make", "--report", "r.html", "--junit", "j.xml", code=1).stdout
    assert "&lt;script&gt;[bold]" in Path("r.html").read_text()
    assert "<script>[bold]?[31m&" in ElementTree.parse("j.xml").find("*/failure").get("message")


def test_steps_go_to_free_gpus_of_their_kind(project, monkeypatch, mgym):
    l40, h100 = Gpu("NVIDIA L40S", 89, 1, "13.0"), Gpu("NVIDIA H100 80GB HBM3", 90, 1, "13.0")
    monkeypatch.setattr(executor, "all_gpus", lambda: [l40, h100, h100])
    edit('"b.onnx"', '"b.onnx"\ngpus = ["h100", "L4"]')
    assert "L4, which this machine lacks" in mgym("make", code=3).stderr
    assert not Path("out").exists()
    edit(', "L4"', "")
    assert make(names="b", dry_run=True).targets[0].engine == "out/b/h100/fp16/model.engine"
    local = executor.LocalExecutor(Path(), jobs=None, timeout=1)
    job = executor._job(executor.Step(key="k", label="b", words=("build",), gpu=h100, makes=None))
    first = local._place(job, [])
    assert [each.arguments["words"][-1] for each in (first, local._place(job, [first]))] == ["--device=1", "--device=2"]


@pytest.mark.slow
def test_two_runs_at_once_build_once(project):
    runs = [subprocess.Popen([*MAKE, "b"], stdout=subprocess.PIPE) for _ in range(2)]
    assert sorted(json.loads(run.communicate()[0])["targets"][0]["status"] for run in runs) == ["built", "unchanged"]


def test_a_second_run_says_once_that_it_waits(project, in_process, mgym):
    assert "Waiting" not in mgym("make", "b").stderr
    with folder_lock(Path("out/.mgym-steps")):
        second = subprocess.Popen([*MAKE[:-1], "b"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        assert "Another mgym make is using out. Waiting for it to end." in second.stderr.readline()
        assert second.poll() is None
    document, said_later = second.communicate()
    assert json.loads(document)["passed"] and not said_later


def test_a_run_with_nothing_to_do_loads_nothing_heavy(project, in_process):
    assert make(names="b")
    idle = subprocess.run([MAKE[0], "-X", "importtime", *MAKE[1:], "b"], capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in idle.stderr.splitlines()}
    assert '"unchanged"' in idle.stdout
    assert "modelgym_cli.project.run" in loaded
    assert not loaded & {"onnx", "onnx_ir", "onnxruntime", "torch", "tensorrt", "tensorrt_rtx", "huggingface_hub"}


@pytest.mark.parametrize("write", labelled_files.NAMING_OTHERS)
def test_the_files_that_labelled_data_names_count_as_its_content(write, in_process):
    data, named = write()
    graphs.mlp("a.onnx")
    Path("mgym.toml").write_text(f'[models.a]\nsource = "a.onnx"\neval = {{ data = "{data}" }}')

    def steps_run_so_far():
        make(no_engine=True)
        return {path.stem for path in Path("out/.mgym-steps").glob("eval-*.log")}

    before = steps_run_so_far()
    assert len(before) == 1 and steps_run_so_far() == before
    named.write_text(named.read_text() + "\n")
    assert steps_run_so_far() - before


def test_a_hub_model_is_named_by_its_commit(offline_cache):
    for revision in ("main", "v2"):
        snapshot = offline_cache("org/model", revision)
        (snapshot / "config.json").write_text("{}")
        assert model_identity("org/model", revision, Digests()) == f"org/model@{snapshot.name}"


@pytest.mark.slow
def test_an_export_is_shared_and_can_be_skipped(in_process):
    model = checkpoints.save("model", "resnet")
    Path("mgym.toml").write_text('[models.m]\nsource = "model"\nprecision = ["fp16", "fp32"]')
    assert make()
    assert changes() == {}
    assert in_process == ["export", "build", "build"]

    def export(**settings):
        return OnnxExporter.from_huggingface(model, skip_unchanged=True, **settings)

    first = export()
    assert not first.skipped
    assert export().to_json() == {**first.to_json(), "skipped": True}
    (model / "config.json").write_text((model / "config.json").read_text() + " ")
    assert not export().skipped
    graphs.mlp("model.onnx")
    assert not export().skipped
    assert not export(opset=18).skipped
    assert [export(output_path=model / "model.onnx").skipped for _ in range(2)] == [False, True]


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_one_target(project):
    # A metric's file is run by the step that scores, and so can take that process down.
    Path("crash.py").write_text("import os\nos.abort()")
    Path("hang.py").write_text("import time\ntime.sleep(999)")
    np.savez("labelled.npz", x=graphs.normal(8, 64), label=np.arange(8))
    entry = '[models.{0}]\nsource = "b.onnx"\neval = {{ data = "labelled.npz", metric = "{1}" }}\n'
    metrics = {"crash": "crash.py:f", "hang": "hang.py:f", "good": "accuracy"}
    Path("mgym.toml").write_text("".join(entry.format(*each) for each in metrics.items()))
    crash, hang, good = make(no_engine=True, step_timeout=25, jobs=3).targets
    assert "SIGABRT" in crash.problem
    assert "hang" in hang.problem
    assert (good.status, good.metric) == ("built", "accuracy")
    assert [path.parts[1] for path in Path("out").glob("[!.]*/*/model.engine")] == ["good"]


@pytest.mark.slow
@pytest.mark.gpu
def test_engines_are_verified_scored_and_timed(project):
    np.savez("labelled.npz", x=graphs.normal(8, 64), label=np.arange(8))
    edit('"b.onnx"', '"b.onnx"\nverify = true\neval = { data = "labelled.npz" }\nbench = { batch_sizes = [1, 4] }')
    (target,) = make(names="b").targets
    assert (target.status, target.steps) == ("built", ("build", "verify", "eval", "bench")), target.problem
    assert target.engine_ran
    assert 0 < target.error < 0.01
    assert list(target.latency_ms) == ["1", "4"]
    assert Path(f"{target.engine}.verified").exists()
    assert make(names="b").targets == (replace(target, status="unchanged", steps=()),)


def test_an_engine_is_published_with_its_processor(in_process):
    Path("mgym.toml").write_text(f'[models.e]\nsource = "{answering.encoder()}"\nseq_len = 16')
    assert changes() == {"e/fp16": "built build"}
    (tokenizer,) = Path("out/e/fp16").glob("*/tokenizer.json")
    tokenizer.unlink()
    assert changes() == {"e/fp16": "built"}
    assert tokenizer.exists()


@pytest.mark.slow
def test_a_killed_run_ends_as_an_unbroken_one(project):
    def finish():
        targets = json.loads(subprocess.run(MAKE, stdout=subprocess.PIPE, check=True).stdout)["targets"]
        results = [(each["engine"], each["error"], read_manifest(Path(each["engine"])).fingerprint) for each in targets]
        return results, sum(len(each["steps"]) for each in targets)

    start = time.monotonic()
    expected, all_steps = finish()
    seconds = time.monotonic() - start
    rng = random.Random(0)
    for _ in range(int(os.environ.get("MGYM_KILLS", 30))):
        shutil.rmtree("out", ignore_errors=True)
        run = subprocess.Popen(MAKE, stdout=subprocess.DEVNULL)
        time.sleep(rng.uniform(0, seconds))
        run.kill()
        run.wait()
        done = sum(file.stat().st_size > 0 for file in Path("out").glob(".mgym-steps/*.result"))
        assert all(map(read_manifest, Path("out").glob("[!.]*/*/model.engine")))
        results, repeated = finish()
        assert results == expected
        assert repeated <= all_steps - done


@pytest.mark.slow
def test_a_kill_while_publishing_leaves_the_old_engine_or_the_new(project):
    # This takes milliseconds, so a kill at a random time of a whole run would hardly ever fall in it.
    engine, engines = Path("out/b/fp16/model.engine"), []
    for seed in range(2):
        graphs.mlp("b.onnx", seed=seed)
        assert make(names="b")
        engines.append(engine.read_bytes())
    rng = random.Random(0)
    for seed in [0, 1] * 5:
        graphs.mlp("b.onnx", seed=seed)
        untouched = engine.parent.stat().st_mtime_ns
        run = subprocess.Popen([*MAKE, "b"], stdout=subprocess.DEVNULL)
        while run.poll() is None and engine.parent.stat().st_mtime_ns == untouched:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.02))
        run.kill()
        run.wait()
        assert engine.read_bytes() in engines
        assert read_manifest(engine)
        assert make(names="b").targets[0].steps == ()
        assert engine.read_bytes() == engines[seed]
        assert sorted(file.name for file in engine.parent.glob("[!.]*")) == ["model.engine", "model.engine.json"]
