"""Crashes, signals, kills and full disks, against the real command in a process of its own."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from modelgym_cli import TensorRTBuilder
from modelgym_cli.formats.manifest import describe_plan, read_manifest, save_engine
from modelgym_cli.graph.io import saving
from modelgym_cli.graph.io.loading import load_model
from tests.support import graphs

# The build goes as usual until TensorRT's own work, which then does what the test asks.
SABOTAGED = """import os, signal, sys, time, ctypes
from modelgym_cli import progress
from modelgym_cli.cli.app import main
from modelgym_cli.trt.builder.compiler import Compiler
def compile(*_):
    with progress.task("Building the engine"):
        open("worker", "w").write(str(os.getpid()))
        {action}
Compiler.compile = compile
main()"""


@pytest.fixture
def old_engine(mgym, monkeypatch):
    """Build an engine, and check after the test that it and its manifest are still there."""
    Path("scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("scratch").absolute()))
    mgym("build", graphs.mlp("m.onnx"))
    before = Path("m.engine").read_bytes()
    yield
    assert Path("m.engine").read_bytes() == before
    assert read_manifest(Path("m.engine")) is not None


def start(action, **options):
    command = [sys.executable, "-c", SABOTAGED.format(action=action), "build", "m.onnx", "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def worker_of(process):
    """Wait for the sabotaged build to begin, and return a file that exists for as long as its worker does."""
    while not (Path("worker").exists() and Path("worker").read_text()):
        assert process.poll() is None
        time.sleep(0.02)
    return Path("/proc", Path("worker").read_text(), "cmdline")


def error_from(process):
    """Wait for the command, check that it ended cleanly, and return its error message."""
    stdout, stderr = process.communicate(timeout=60)
    assert "Traceback" not in stderr
    assert not list(Path("scratch").iterdir())
    return json.loads(stdout)["error"]["message"]


@pytest.mark.parametrize(
    ("action", "code", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGFPE)", 4, "crashed with SIGFPE during: Building the engine"),
        ("ctypes.string_at(0)", 4, "crashed with SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 3, "want of memory"),
        ("bytearray(2**60)", 3, "out of memory"),
    ],
)
def test_a_death_in_native_code_is_explained(old_engine, action, code, message):
    process = start(action)
    assert message in error_from(process)
    assert process.returncode == code


@pytest.mark.parametrize(
    ("number", "code", "cause"), [(signal.SIGINT, 130, "Interrupted"), (signal.SIGTERM, 143, "Terminated")]
)
def test_a_signal_ends_work_that_is_deaf_to_it(old_engine, number, code, cause):
    process = start("time.sleep(600)", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    worker = worker_of(process)
    process.send_signal(number)
    assert error_from(process) == f"{cause} during: Building the engine."
    assert process.returncode == code
    assert not worker.exists()


def test_killing_the_command_leaves_no_process_and_the_next_run_clears_its_scratch(old_engine):
    process = start("time.sleep(600)")
    worker = worker_of(process)
    process.kill()
    process.communicate(timeout=60)
    assert not worker.exists() or not worker.read_bytes()
    (left,) = Path("scratch").iterdir()
    os.utime(left, (0, 0))
    subprocess.run([sys.executable, "-m", "modelgym_cli", "--version"], check=True)
    assert not left.exists()


@pytest.mark.parametrize("room", [1000, 45_000])
def test_a_full_disk(old_engine, room):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    command = [sys.executable, "-m", "modelgym_cli", "build", "m.onnx", "--precision", "fp32", "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=limit)
    assert "no room" in error_from(process)
    assert process.returncode == 3
    assert not list(Path().glob(".*"))


def killed_while(work, seconds):
    """Repeat `work` in a child process, and kill it after this long."""
    child = os.fork()
    if child == 0:
        try:
            while True:
                work()
        finally:
            os._exit(1)
    time.sleep(seconds)
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.fixture
def save_one_of():
    manifest = TensorRTBuilder().build(graphs.mlp("m.onnx")).manifest

    def save(number):
        plan = memoryview(bytes([number]) * 200_000)
        save_engine(Path("m.engine"), plan, replace(manifest, engine=describe_plan(plan), meta={"number": str(number)}))

    save(0)
    return save


def assert_engine_matches_manifest():
    number = int(read_manifest(Path("m.engine")).meta["number"])
    assert Path("m.engine").read_bytes() == bytes([number]) * 200_000


@pytest.mark.filterwarnings("ignore:.*fork")
def test_100_kills_during_the_save_always_leave_an_engine_with_its_own_manifest(save_one_of):
    rng = random.Random(0)
    for _ in range(100):
        killed_while(lambda: save_one_of(rng.randrange(256)), rng.uniform(0.005, 0.04))
        assert_engine_matches_manifest()
    for temporary_file in Path().glob(".*.partial"):
        os.utime(temporary_file, (0, 0))
    save_one_of(1)
    assert not list(Path().glob(".*"))


def test_two_writers_of_one_engine(save_one_of):
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            list(pool.map(save_one_of, range(4)))
            assert_engine_matches_manifest()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_kills_leave_a_model_with_its_own_weights_file(monkeypatch):
    monkeypatch.setattr(saving, "_SINGLE_FILE_BYTES", 0)
    rng = random.Random(0)
    x = graphs.normal(1, 64)
    models = [load_model(graphs.mlp(f"{seed}.onnx", seed)).model for seed in range(2)]
    answers = [graphs.run_exact(f"{seed}.onnx", x=x)["logits"].tolist() for seed in range(2)]
    saving.save_model(models[0], Path("m.onnx"))
    for _ in range(30):
        killed_while(lambda: saving.save_model(rng.choice(models), Path("m.onnx")), rng.uniform(0.005, 0.04))
        assert graphs.run_exact("m.onnx", x=x)["logits"].tolist() in answers


def test_skip_unchanged_goes_by_content_and_settings(mgym):
    build = ["build", "m.onnx", "--int8", "--calib-table", "m.cache", "--skip-unchanged"]

    def skipped(*flags):
        return mgym(*build, "--json", *flags).json["skipped"]

    def calibrate(seed):
        mgym("calibrate", "m.onnx", "--data", graphs.write_samples("d.npz", "m.onnx", seed=seed))

    graphs.mlp("m.onnx")
    changes = {
        "the first table": lambda: calibrate(0),
        "another table": lambda: calibrate(1),
        "another model": lambda: graphs.mlp("m.onnx", seed=3),
        "a damaged engine": lambda: Path("m.engine").write_text("vtrt"),
    }
    for name, change in changes.items():
        change()
        assert not skipped(), name
        assert skipped(), name
    graphs.mlp("m.onnx", seed=3)
    assert skipped(), "the same model, written again"
    for flags in ("--max-batch 4", "--meta a=b", "--no-optimize", "--workspace-gb 1"):
        assert not skipped(*flags.split()), f"with {flags}"
        assert not skipped(), f"without {flags} again"
    assert "Unchanged" in mgym(*build).stdout
