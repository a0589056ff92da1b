import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from google.protobuf import text_format

from modelgym_cli.files.inputs import sha256_of
from modelgym_cli.formats.triton.raw import read_pipeline_settings
from modelgym_cli.formats.verify_record import last_verdict, record_verdict
from tests.support import ROOT, answering, graphs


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
    assert "has no scalars" in mgym("package", "m.engine", "--triton", "repo", "--name", "odd").stderr
    assert "no CUDA graph" in mgym("package", "m.engine", "--triton", "repo", "--cuda-graphs", code=2).stderr
    config = read_config("odd")
    x, tail, gain, _ = config.input
    assert config.max_batch_size == 0
    assert not config.HasField("dynamic_batching")
    assert config.output[0].name == name
    assert list(x.dims) == [-1, 24]
    assert tail.is_shape_tensor
    assert list(gain.dims) == [1]
    assert not gain.HasField("reshape")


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


PACKAGE = ("package", "m.engine", "--triton=repo")
BY_HAND = """backend: 'tensorrt'  # input { name: "gone" }
max_batch_size: 16
input [ { name: "x", data_type: TYPE_FP32, dims: [ 64 ] } ]
output: < name: "log" "its"; dims: 10 >
parameters [ { key: "}" value: { string_value: "[" } } ]
instance_group [ { count: 2 profile: [ "0", "1" ] } ]
"""
FAULTS = {
    ("TYPE_FP32", "TYPE_INT32"): "'x' is TYPE_INT32 there and TYPE_FP32 in the model",
    ("[ 64 ]", "[ -1, 64 ]"): "'x' is [-1, -1, 64] there",
    ("dims: 10", "dims: 11"): "'logits' is [-1, 11] there",
    ('"x"', '"y"'): "the model has no input 'y'; it lacks the input 'x'",
    ("16", "33"): "take 32 at most",
    ('"1"', '"2"'): "no profile 2",
    ("'tensorrt'", "'onnxruntime'"): "for the backend 'onnxruntime'",
    ("max_batch_size", 'name: "other" max_batch_size'): "its name is not 'm'",
    ("] } ]\noutput", "] ]\noutput"): "is not a Triton config: 3:",
    ("input [", "input: 3 input ["): "is not a Triton config",
}


def test_a_kept_config_is_checked_against_the_engine(mgym):
    mgym("build", graphs.mlp("m.onnx"), "--pin=batch=32")
    config = Path("repo/m/config.pbtxt")
    config.parent.mkdir(parents=True)
    for change, message in FAULTS.items():
        config.write_text(BY_HAND.replace(*change))
        assert message in mgym(*PACKAGE, "--config=keep", "--json", code=2).json["error"]["message"]
        assert list(config.parent.iterdir()) == [config]
    config.write_text(BY_HAND)
    assert "never uses the engine's profile 1" in mgym(*PACKAGE, "--config=keep").stderr
    assert config.read_text() == BY_HAND


def test_a_stamp_outlives_windows_line_ends_and_a_bucket_is_not_mistaken(mgym):
    mgym("build", graphs.mlp("m.onnx"))
    mgym(*PACKAGE, "--warmup")
    config = Path("repo/m/config.pbtxt")
    config.write_bytes(config.read_bytes().replace(b"\n", b"\r\n"))
    assert mgym(*PACKAGE, "--warmup", "--json").json["config_written"] is False
    assert "does not upload" in mgym("package", "m.engine", "--triton=s3://bucket/models").stderr


def test_settings_are_never_dropped_for_a_config_that_stays(mgym, read_config):
    mgym("build", graphs.mlp("m.onnx"), "--pin=batch=8", "--pin=batch=64")
    warnings = mgym(*PACKAGE).stderr
    assert "never uses the pin for 8x64," in warnings
    assert "must not join requests" in warnings
    # Release 0.1 stamped this engine's config alike.
    assert "interface 37b17c52c7268b8a." in Path("repo/m/config.pbtxt").read_text()
    flags = ("--instances=3", "--warmup", "--cuda-graphs")
    assert "--config replace" in mgym(*PACKAGE, *flags, code=2).stderr
    mgym(*PACKAGE, *flags, "--config=replace")
    for again in (flags, ()):
        assert mgym(*PACKAGE, *again, "--json").json["config_written"] is False
    config = read_config("m")
    assert (config.max_batch_size, config.instance_group[0].count) == (64, 3)
    assert [each.batch_size for each in config.model_warmup] == [1, 8, 64]
    assert [list(each.input["x"].dim) for each in config.optimization.cuda.graph_spec] == [[64]] * 3


def test_what_the_server_needs_and_what_verify_found(mgym):
    mgym("build", graphs.mlp("m.onnx"))
    manifest = json.loads(Path("m.engine.json").read_text())
    manifest["settings"] |= {"version_compatible": True, "plugin": ["/a b.so", "/c.so"]}
    Path("m.engine.json").write_text(json.dumps(manifest))
    mgym("verify", "m.onnx", "m.engine", "--no-engine")
    first = mgym(*PACKAGE)
    assert "tensorrt,version-compatible=true '--backend-config=tensorrt,plugins=/a b.so;/c.so'" in first.stdout
    assert "no record that m.engine ever passed" in first.stderr
    assert "--plugin" in mgym(*PACKAGE, "--raw", code=2).stderr
    engine = Path("m.engine")
    for sha256, expected in [(sha256_of([engine]), True), ("0" * 64, None)]:
        record_verdict(engine, sha256, None, passed=True)
        assert mgym(*PACKAGE, "--json").json["verified"] is expected


def test_a_verdict_outlives_a_folder_that_cannot_be_written():
    # Root writes anywhere, but not below a file.
    Path("file").touch()
    engine = Path("file/m.engine")
    record_verdict(engine, "ab", Path("file/cache"), passed=True)
    assert last_verdict(engine, "ab", Path("cache")) is None
    record_verdict(engine, "ab", Path("cache"), passed=True)
    assert last_verdict(Path("renamed.engine"), "ab", Path("cache")) is True


@pytest.mark.gpu
def test_verify_leaves_its_last_verdict(mgym, monkeypatch):
    monkeypatch.setenv("MGYM_CACHE", "off")
    mgym("build", graphs.mlp("m.onnx"), "--verify")
    packaged = mgym(*PACKAGE, "--json")
    assert packaged.json["verified"] is True
    assert "no record" not in packaged.stderr
    mgym("verify", "m.onnx", "--max-error=1e-9", code=1)
    assert "failed its last" in mgym(*PACKAGE).stderr
    mgym("build", graphs.mlp("m.onnx", seed=3))
    assert mgym(*PACKAGE, "--json").json["verified"] is None


def test_a_raw_version_holds_all_that_it_needs(mgym, read_config):
    mgym("build", answering.encoder(), "--pack", "--seq-len=32", "--max-batch=1")
    raw = (*PACKAGE, "--raw", "--task=embedding", "--json")
    assert mgym(*raw).json["outputs"] == ["embedding"]
    assert [(each.name, each.optional) for each in read_config("m").input] == [("text", False), ("text_pair", True)]
    assert mgym(*raw).json["is_new"] is False
    assert "Clients send text, text_pair (optional), and get embedding." in mgym(*raw[:-1]).stdout
    assert mgym(*raw, "--normalize").json["version"] == 2
    assert read_pipeline_settings(Path("repo/m/2/pipeline.json")).normalize
    assert Path("repo/m/1/model.py").read_bytes() == Path("repo/m/2/model.py").read_bytes()
    (processor,) = Path("repo/m/2/model").glob("*/tokenizer.json")
    assert "takes 32 tokens" in mgym(*raw, "--seq-len=33", code=2).stderr
    shutil.rmtree(processor.parent.name)
    Path("tokenizer.json").unlink()
    assert "tokenizer.json" in mgym(*raw, code=2).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--raw", "takes arrays"),
        ("--raw --cuda-graphs", "does not use"),
        ("--raw --device=1", "chooses the GPUs"),
        ("--raw --instances=0", "--instances is 0"),
        ("--threshold=0", "are for --raw"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(mgym, flags, message):
    assert message in mgym("package", graphs.mlp("m.onnx"), "--triton=repo", *flags.split(), code=2).stderr
    assert not Path("repo").exists()


def test_the_first_formats_still_open():
    settings = read_pipeline_settings(ROOT / "tests/fixtures/triton_pipeline_v1.json")
    assert (settings.model, settings.task, settings.max_tokens) == ("model/m.onnx", "embedding", 16)
    shutil.copy(ROOT / "tests/fixtures/verdict_v1.json", "m.engine.verified")
    assert last_verdict(Path("m.engine"), "ab", None) is True
    # Each stored model.py holds this line.
    from modelgym_cli.api.package.backend import TritonPythonModel  # noqa: F401
