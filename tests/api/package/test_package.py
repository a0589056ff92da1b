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
    """Return a function that parses a model's config with Triton's own schema.

    The client is installed apart, since it pins older libraries.
    """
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
    assert config.name == "m"
    assert config.platform == "tensorrt_plan"
    assert config.max_batch_size == 32
    assert [(each.name, list(each.dims)) for each in config.output] == [("hidden", [-1, 64])]
    assert "TYPE_INT64" in str(config.input[0])
    assert list(config.dynamic_batching.preferred_batch_size) == [8]
    assert list(config.instance_group[0].profile) == ["0", "1"]
    assert Path("repo/m/1/model.plan").read_bytes() == Path("m.engine").read_bytes()


def test_shape_inputs_scalars_and_awkward_names(mgym, read_config):
    model = onnx.load(graphs.shape_tensor_model("m.onnx"))
    name = 'y "é" \\ } #'
    model.graph.output[0].name = model.graph.node[-1].output[0] = name
    onnx.save(model, "m.onnx")
    mgym("build", "m.onnx", *graphs.SHAPE_VALUES.split())
    mgym("package", "m.engine", "--triton", "repo", "--name", "odd")
    config = read_config("odd")
    x, tail, gain, _ = config.input
    assert config.max_batch_size == 0
    assert not config.HasField("dynamic_batching")
    assert config.output[0].name == name
    assert list(x.dims) == [-1, 24]
    assert tail.is_shape_tensor
    assert list(gain.dims) == [1]
    assert gain.HasField("reshape")


def test_a_name_that_leaves_the_repository_is_refused(mgym):
    refused = mgym("package", "m.engine", "--triton", "repo", "--name", "../out", code=2)
    assert "cannot name a Triton model" in refused.stderr


def test_versions_and_an_edited_config_are_left_alone(mgym, read_config):
    def add(*flags, code=0, **options):
        mgym("build", graphs.mlp("m.onnx", **options))
        return mgym("package", "m.engine", "--triton", "repo", "--json", *flags, code=code).json

    add()
    first = Path("repo/m/1/model.plan").read_bytes()
    config = Path("repo/m/config.pbtxt")
    assert mgym("package", "m.engine", "--triton", "repo", "--json").json["is_new"] is False
    edited = config.read_text().replace("count: 1", "count: 3")
    config.write_text(edited)
    assert add(seed=5)["version"] == 2
    assert config.read_text() == edited
    assert "--config" in add(batch=4, code=2)["error"]["hint"]
    assert add("--config", "replace", batch=4)["version"] == 3
    assert read_config("m").max_batch_size == 0
    assert Path("repo/m/config.pbtxt.1.old").read_text() == edited
    assert Path("repo/m/1/model.plan").read_bytes() == first
