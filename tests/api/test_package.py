import runpy
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from google.protobuf import text_format

from tests.support import graphs


@pytest.fixture(scope="module")
def read_config(tmp_path_factory):
    """With Triton's own schema. The client is installed apart, since it pins older libraries."""
    folder = tmp_path_factory.mktemp("triton")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, "tritonclient"], check=True
    )
    schema = runpy.run_path(str(folder / "tritonclient/grpc/model_config_pb2.py"))
    return lambda name: text_format.Parse(Path("repo", name, "config.pbtxt").read_text(), schema["ModelConfig"]())


def test_a_batched_model_with_pins(mgym, read_config):
    mgym("build", graphs.encoder("m.onnx"), "--pin", "batch=8,sequence=64")
    assert mgym("package", "m.engine", "--triton", "repo", "--json").json["version"] == 1
    config = read_config("m")
    assert (config.name, config.platform, config.max_batch_size) == ("m", "tensorrt_plan", 32)
    assert [(each.name, list(each.dims)) for each in config.output] == [("hidden", [-1, 64])]
    assert "TYPE_INT64" in str(config.input[0])
    assert (list(config.dynamic_batching.preferred_batch_size), list(config.instance_group[0].profile)) == (
        [8],
        ["0", "1"],
    )
    assert Path("repo/m/1/model.plan").read_bytes() == Path("m.engine").read_bytes()


def test_shape_inputs_scalars_and_awkward_names(mgym, read_config):
    model, name = onnx.load(graphs.shape_tensor_model("m.onnx")), 'y "é" \\ } #'
    model.graph.output[0].name = model.graph.node[-1].output[0] = name
    onnx.save(model, "m.onnx")
    mgym("build", "m.onnx", *graphs.SHAPE_VALUES.split())
    mgym("package", "m.engine", "--triton", "repo", "--name", "odd")
    config = read_config("odd")
    x, tail, gain, _ = config.input
    assert (config.max_batch_size, config.HasField("dynamic_batching"), config.output[0].name) == (0, False, name)
    assert (list(x.dims), tail.is_shape_tensor, list(gain.dims), gain.HasField("reshape")) == (
        [-1, 24],
        True,
        [1],
        True,
    )
    mgym("package", "m.engine", "--triton", "repo", "--name", "../out", code=2)


def test_versions_and_an_edited_config_are_left_alone(mgym, read_config):
    def add(*flags, code=0, **options):
        mgym("build", graphs.mlp("m.onnx", **options))
        return mgym("package", "m.engine", "--triton", "repo", "--json", *flags, code=code).json

    add()
    first, config = Path("repo/m/1/model.plan").read_bytes(), Path("repo/m/config.pbtxt")
    assert mgym("package", "m.engine", "--triton", "repo", "--json").json["is_new"] is False
    config.write_text(edited := config.read_text().replace("count: 1", "count: 3"))
    assert (add(seed=5)["version"], config.read_text()) == (2, edited)
    assert "--config" in add(batch=4, code=2)["error"]["hint"]
    assert (add("--config", "replace", batch=4)["version"], read_config("m").max_batch_size) == (3, 0)
    assert (Path("repo/m/config.pbtxt.1.old").read_text(), Path("repo/m/1/model.plan").read_bytes()) == (edited, first)
