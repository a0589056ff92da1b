from pathlib import Path

import pytest

from modelgym_cli import InputError, tune
from modelgym_cli.settings.export import ExportSettings
from tests.support import graphs


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-error 0", "--max-error is 0"),
        ("--min-agreement 98", "--min-agreement is 98"),
        ("--time-limit 0", "each time above 0"),
        ("--trial-timeout 0", "each time above 0"),
        ("--samples 1", "--samples must be 2 or more"),
        ("--data gone.txt", "gone.txt does not exist"),
        ("--task ner", "--task=ner is for exporting"),
        ("--trust-remote-code", "--trust-remote-code is for exporting"),
        ("--max-drop 0.01", "needs labelled data"),
        ("--max-drop 0.01 --eval-data gone.csv", "gone.csv does not exist"),
        ("--metric f1", "no effect without --max-drop"),
        ("-o m.onnx", "is also an input"),
    ],
)
def test_with_a_bad_flag_nothing_starts(mgym, flags, cause):
    graphs.mlp("m.onnx")
    assert cause in mgym("tune", "m.onnx", *flags.split(), code=2).stderr
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_with_no_gpu_nothing_starts(mgym, no_gpu):
    graphs.mlp("m.onnx")
    assert "no usable GPU" in mgym("tune", "m.onnx", code=3).stderr
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_export_flags_are_refused_for_an_onnx_file():
    with pytest.raises(InputError, match="--opset is for exporting"):
        tune(graphs.mlp("m.onnx"), export_flags=["--opset", "18"])


def test_export_settings_are_given_in_one_way_only():
    with pytest.raises(InputError, match="cannot both apply"):
        tune("some/model", export_flags=["--opset=18"], export_settings=ExportSettings(task="ner"))
