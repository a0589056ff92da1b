"""A newcomer's mistake gets a hint that leads somewhere, and a suggested command works."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from modelgym_cli.cli.app import app
from tests.support import graphs

HINTS = {
    "build owner/model-v1.5": "mgym export owner/model-v1.5",
    "build gone/m.onnx": "Check the path",
    "build checkpoint": "mgym export checkpoint",
    "verify download --no-engine": "download/onnx/model.onnx",
    "export https://huggingface.co/owner/model-v1.5/tree/main": "Hub id: owner/model-v1.5",
    "export download/onnx/model.onnx": "mgym build download/onnx/model.onnx",
    "export checkpoint/model.safetensors": "Give its folder: checkpoint",
    "export best.pt": "file.py:function",
    "run m.onnx reviews.txt": "Add --data PATH.",
    "inspect m.engine.json": "Name the engine, m.engine,",
    "package m.engine": "Add --triton DIR.",
    "build --onnx=m.onnx": "MODEL.onnx, with no flag",
    "build m.onnx --saveEngine=m.engine": "give -o FILE.",
    "build m.onnx --minShapes=x:1x64": "give --min-shapes.",
    "build m.onnx --noTF32": "give --no-tf32.",
}


@pytest.mark.parametrize("line", HINTS)
def test_the_hint_names_the_step_that_was_meant(mgym, line):
    Path("checkpoint").mkdir()
    Path("download/onnx").mkdir(parents=True)
    for name in ("checkpoint/config.json", "checkpoint/model.safetensors", "download/config.json", "best.pt"):
        Path(name).write_text("{}")
    Path("m.engine").write_bytes(b"ftrt")
    Path("m.engine.json").write_text("{}")
    graphs.mlp("download/onnx/model.onnx")
    assert HINTS[line] in mgym(*line.split(), "--json", code=2).json["error"]["hint"]


def test_each_trtexec_flag_of_the_manual_works_or_is_translated_to_one_that_exists(mgym):
    page = Path(__file__).parents[2].joinpath("docs/building.md").read_text()
    rows = [row for row in page.partition("## From trtexec")[2].splitlines() if "`mgym " not in row]
    theirs = {flag for row in rows if row.startswith("| `") for flag in re.findall(r"--\w+", row.split("|")[1])}
    ours = {flag for parameter in typer.main.get_command(app).commands["build"].params for flag in parameter.opts}
    assert "--saveEngine" in theirs
    for flag in theirs - ours:
        hint = mgym("build", flag, "--json", code=2).json["error"]["hint"]
        translation = hint.partition(f"For trtexec's {flag}, give ")[2]
        assert translation, flag
        assert set(re.findall(r"--[\w-]+", translation)) <= {*ours, "--help"}


def test_calibrate_ends_with_a_build_that_works(mgym):
    data = graphs.write_samples("d.npz", graphs.mlp("my model.onnx"))
    last = mgym("calibrate", "my model.onnx", "--data", data, "--max-batch", 64).stdout.splitlines()[-1]
    built = mgym(*shlex.split(last.removeprefix("Next: mgym "))).stdout
    assert "my model.engine (int8" in built
    assert "batch 1 to 64" in built


def test_a_check_that_passes_over_the_engine_beside_the_model_says_so(mgym):
    warning = "To check that of m.engine, name it too."
    assert warning not in mgym("verify", graphs.mlp("m.onnx"), "--no-engine").stderr
    mgym("build", "m.onnx", "--precision", "bf16")
    assert warning in mgym("verify", "m.onnx", "--no-engine").stderr
    assert warning not in mgym("verify", "m.onnx", "--no-engine", "--precision", "fp32").stderr
    named = mgym("verify", "m.onnx", "m.engine", "--no-engine")
    assert warning not in named.stderr
    assert "Passed (bf16" in named.stdout
