import os
import subprocess
import sys
from pathlib import Path

import pytest

FACTORY = """import torch
from helper import WIDTH
def make():
    return torch.nn.Linear(WIDTH, 3), torch.ones(1, WIDTH)
def broken():
    raise KeyError("no such checkpoint")
def bare():
    return torch.nn.ReLU()
"""


@pytest.fixture(autouse=True)
def factory_file(in_empty_folder):
    Path("net.py").write_text(FACTORY)
    Path("helper.py").write_text("WIDTH = 8")


def test_a_factory_gives_the_same_bytes_from_any_process(mgym):
    mgym("export", "net.py:make", "-o", "a.onnx")
    command = [sys.executable, "-m", "modelgym_cli", "export", "net.py:make", "-o", "b.onnx"]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONHASHSEED": "7"}, capture_output=True)
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("net.py", "Its functions: make, broken, bare"),
        ("net.py:mak", "Did you mean 'make'"),
        ("net.py:broken", "net.py:6 raised KeyError"),
        ("net.py:bare", "Return (module, example)"),
        ("gone.py:make", "does not exist"),
    ],
)
def test_a_bad_factory_is_explained(mgym, source, message):
    assert message in mgym("export", source, code=2).stderr


def test_the_output_cannot_replace_the_factorys_file(mgym):
    assert "also an input" in mgym("export", "net.py:make", "-o", "net.py", code=2).stderr
