from pathlib import Path

import pytest
import typer

from modelgym_cli.cli.app import app
from modelgym_cli.cli.parsing import join_lists
from tests.support import graphs


@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_a_switch_shows_no_type(mgym, command):
    shown = mgym(*command.split(), "--help").stdout
    assert "--help" in shown
    assert "bool" not in shown


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("--backends onnx trt --batch-sizes 1 8 32", "--backends onnx,trt --batch-sizes 1,8,32"),
        ("--batch_sizes 1, 8, 32 m.onnx", "--batch_sizes 1,8,32 m.onnx"),
        ("--backends onnx m.onnx trt.engine", "--backends onnx m.onnx trt.engine"),
        ("--mean 0.5 .4 1 resnet", "--mean 0.5,.4,1 resnet"),
        ("--batch-sizes 1 2024", "--batch-sizes 1 2024"),
        ("--runs 5 8", "--runs 5 8"),
    ],
)
def test_a_list_may_be_typed_with_spaces(typed, read):
    Path("2024").write_text("An engine whose name is a number.")
    assert join_lists(typed.split()) == read.split()


def test_bench_takes_lists_with_spaces(mgym):
    result = mgym("bench", graphs.mlp("m.onnx"), "--backends", "onnx", "--batch-sizes", 1, 8, "--runs", 2, "--json")
    assert [timing["batch"] for timing in result.json["timings"]] == [1, 8]
