"""The steps that need no GPU, run from job files in the released form. test_tune.py runs the others."""

import json
from pathlib import Path

import numpy as np

from modelgym_cli.tuning import trial
from modelgym_cli.tuning.sensitivity import nodes_to_keep
from modelgym_cli.tuning.workload import load_feeds, save_feeds
from tests.support import graphs
from tests.support.graphs import normal
from tests.tuning.helpers import RELEASED_JOBS, cancelling, run_job, texts


def test_a_released_command_job_prints_what_the_command_prints(mgym):
    graphs.mlp("m.onnx")
    assert run_job(RELEASED_JOBS / "command_inspect.json") == mgym("inspect", "m.onnx", "--json").json


def test_a_command_that_fails_passes_on_its_error_and_its_exit_code(mgym):
    expected = mgym("inspect", "m.onnx", "--json", code=2).json
    assert run_job(RELEASED_JOBS / "command_inspect.json", code=2) == expected


def test_what_a_command_prints_beside_its_document_is_left_out(tmp_path, monkeypatch):
    document = json.dumps({"schema_version": 1, "passed": False}, indent=2)
    fake_python = tmp_path / "python"
    fake_python.write_text(f"#!/bin/sh\nprintf 'loading {{'\necho '{document}'\necho done\nexit 1\n")
    fake_python.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(fake_python))
    outcome = trial.command(["verify", "m.onnx"])
    assert outcome.result == {"schema_version": 1, "passed": False}
    assert outcome.exit_code == 1


def test_a_released_reference_job_saves_the_outputs_of_each_batch():
    graphs.encoder("m.onnx")
    feeds = [texts([3, 9], 16), texts([20], 32)]
    save_feeds(Path("checked"), feeds)
    assert run_job(RELEASED_JOBS / "reference.json") == {}
    for feed, saved in zip(feeds, load_feeds(Path("expected")), strict=True):
        np.testing.assert_allclose(saved["hidden"], graphs.run_exact("m.onnx", **feed)["hidden"], atol=1e-5)


def test_a_released_sensitivity_job_names_the_nodes_to_keep():
    cancelling("m.onnx")
    feed = {"x": normal(8, 64)}
    save_feeds(Path("calibration"), [feed])
    result = run_job(RELEASED_JOBS / "sensitivity.json")
    assert result["keep"]
    assert result == {"keep": nodes_to_keep(Path("m.onnx"), [feed], 0.01)}
