import pytest

from tests.support import graphs


@pytest.mark.parametrize("command", [["build"], ["verify", "--no-engine"]])
def test_a_missing_table_names_the_command_that_makes_one(mgym, command):
    assert "mgym calibrate" in mgym(*command, graphs.mlp("m.onnx"), "--int8", "--calib-table=c.cache", code=2).stderr


@pytest.mark.parametrize("command", ["build", "inspect", "bench"])
def test_a_model_that_was_exported_in_parts_names_them(mgym, command):
    graphs.mlp("w[1].encoder.onnx")
    graphs.mlp("w[1].decoder.onnx")
    assert "w[1].decoder.onnx, w[1].encoder.onnx" in mgym(command, "w[1].onnx", code=2).stderr


@pytest.mark.parametrize("command", ["build", "verify", "run"])
def test_a_name_without_its_suffix_is_completed(mgym, command):
    graphs.mlp("sst2.onnx")
    data = ["--data", "-"] if command == "run" else []
    assert "Did you mean sst2.onnx?" in mgym(command, "sst2", *data, code=2).stderr
