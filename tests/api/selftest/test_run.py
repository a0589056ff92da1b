import getpass
import json
import socket
import sys
from functools import partial
from pathlib import Path

import pytest

from modelgym_cli import InputError, read_self_test
from modelgym_cli.api.selftest import run
from modelgym_cli.trt.cuda import Gpu

# It answers without building, and misbehaves on the encoder in three precisions.
SCRIPTED_WORKER = """
import json, os, socket, sys, time
job = json.load(open(sys.argv[1]))["arguments"]
if "folders" in job:
    if any(folder.endswith("encoder-int8-plain") for folder in job["folders"]):
        os.abort()
    print(json.dumps({"gpu_ms": [0.5] * len(job["folders"])}))
elif job["precision"] == "fp32":
    sys.exit(f"{os.environ['USER']} on {socket.gethostname()} cannot open {job['folder']}")
elif job["precision"] == "bf16":
    time.sleep(60)
else:
    print(json.dumps({"row": {**job, "status": "passed", "engine_ran": True}}))
"""


@pytest.fixture
def only(monkeypatch):
    """Return a function that limits the command to some rows."""
    return lambda glob, **more: monkeypatch.setattr(run, "self_test", partial(run.self_test, only=glob, **more))


@pytest.fixture
def scripted(monkeypatch):
    """Return a function that puts the scripted worker on a GPU of some compute capability."""
    monkeypatch.setenv("USER", "someone")
    monkeypatch.setattr(run, "WORKER", (sys.executable, "-S", "-c", SCRIPTED_WORKER))
    return lambda capability: monkeypatch.setattr(run, "find_gpu", lambda _: Gpu("G", capability, 2**34, "12.8"))


def test_a_crash_or_a_hang_costs_one_row_and_names_nobody(mgym, only, scripted):
    scripted(90)
    only("encoder-*-plain", timeout=2)
    printed = mgym("doctor", "--self-test", "--sdk", "rtx", "-o", "r.json", code=1).stdout
    rows = {row.precision: (row.status, row.gpu_ms, row.detail) for row in read_self_test("r.json").rows}
    assert rows == {
        "fp32": ("failed", None, "it crashed: <name> on <name> cannot open <path>"),
        "fp16": ("passed", 0.5, ""),
        "bf16": ("failed", None, "it was stopped after 2 s, taken for a hang"),
        "int8": ("failed", None, "while it was timed, it crashed with SIGABRT"),
        "fp8": ("passed", 0.5, ""),
    }
    assert "Failed: 3 failed, 2 passed" in printed


def test_what_the_gpu_or_the_sdk_lacks_is_skipped_with_the_reason(mgym, only, scripted):
    scripted(75)
    only("packed-*16-plain")
    rows = mgym("doctor", "--self-test", "--sdk", "rtx", "--json").json["rows"]
    assert [(row["status"], row["detail"]) for row in rows] == [
        ("passed", ""),
        ("skipped", "bf16 needs compute capability 8.0 or more"),
    ]
    scripted(120)
    skipped = run.self_test(sdk="rtx", only="convolutional-fp8-*")
    assert not skipped
    assert {row.detail for row in skipped.rows} == {"this SDK has no working FP8 convolution"}


def test_bad_arguments_are_refused_before_any_build(mgym, monkeypatch):
    monkeypatch.setattr(run, "JobRunner", None)
    assert "--self-test" in mgym("doctor", "-o", "r.json", code=2).stderr
    mgym("doctor", "--self-test", "-o", ".", code=2)
    with pytest.raises(InputError, match="No row"):
        run.self_test(only="bert")


@pytest.mark.usefixtures("no_gpu")
def test_with_no_gpu_an_engine_is_built_and_nothing_has_passed(mgym, only):
    only("convolutional-fp16-rewritten")
    assert "No engine ran" in mgym("doctor", "--self-test", "-o", "r.json", code=3).stdout
    text = Path("r.json").read_text()
    (row,) = json.loads(text)["rows"]
    assert row["status"] == "built"
    assert 0 < row["error"] < row["limit"]
    assert [word for word in ("/", f'"{getpass.getuser()}"', f'"{socket.gethostname()}"') if word in text] == []


@pytest.mark.gpu
def test_a_planted_fault_in_a_real_engine_fails(mgym, only, monkeypatch):
    monkeypatch.setattr(run, "WORKER", (sys.executable, str(Path(__file__).with_name("faulty_worker.py"))))
    only("convolutional-fp16-rewritten")
    (row,) = mgym("doctor", "--self-test", "--json", code=1).json["rows"]
    assert (row["status"], row["engine_ran"]) == ("failed", True)
    assert row["detail"].startswith("engine, 'features'")
    assert row["error"] > 3 * row["limit"]


@pytest.mark.gpu
def test_the_same_engine_without_the_fault_passes_and_is_timed():
    report = run.self_test(only="convolutional-fp16-rewritten")
    assert report, report.rows
    assert report.rows[0].gpu_ms > 0
