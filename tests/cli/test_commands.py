import errno
import functools
import hashlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from modelgym_cli import TensorRTBuilder
from modelgym_cli.errors import install_command
from modelgym_cli.progress import Reporter, reporting_to
from tests.support import graphs


def run_without(modules, *words):
    """Run the CLI in a process where these packages cannot be imported."""
    script = f"import sys; sys.modules.update(dict.fromkeys({modules!r})); import modelgym_cli.__main__"
    return subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)


@pytest.mark.parametrize("command", [[], ["export"], ["build"], ["inspect"], ["verify"], ["doctor"]])
def test_help_loads_nothing_heavy(command):
    heavy = ["msgspec", "numpy", "onnx", "onnx_ir", "torch", "tensorrt", "tensorrt_rtx"]
    result = run_without(heavy, *command, "--help")
    assert result.returncode == 0, result.stderr
    assert "Usage" in result.stdout


def test_everything_but_export_works_without_torch():
    graphs.mlp("m.onnx")
    for words in (["build", "m.onnx"], ["inspect", "m.engine"], ["verify", "m.onnx", "--no-engine"]):
        result = run_without(["torch", "transformers"], *words)
        assert result.returncode == 0, result.stderr
    result = run_without(["torch", "transformers"], "export", "bert-base-uncased")
    assert result.returncode == 3, result.stderr
    assert install_command("export") in result.stderr


def test_without_tensorrt_build_raises_an_import_error(monkeypatch, mgym):
    for module in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"pip install .*\[(tensorrt|rtx)"):
        TensorRTBuilder().build(graphs.mlp("m.onnx"))
    assert "[tensorrt" in mgym("build", "m.onnx", "--sdk", "tensorrt", "--json", code=3).json["error"]["hint"]
    assert mgym("inspect", "m.onnx", "--json").json["unsupported"] is None
    abilities = {each["name"]: each["available"] for each in mgym("doctor", "--json").json["abilities"]}
    assert abilities["check graphs"] is True
    assert abilities["build engines"] is False


@pytest.mark.parametrize("precision", ["fp32", "fp16", "BF16", "bf16_fp16", "none"])
@pytest.mark.parametrize("make", [graphs.encoder, graphs.convnet])
def test_build_then_inspect(mgym, make, precision):
    make("m.onnx")
    built = mgym("build", "m.onnx", "--precision", precision, "--max_batch", 4, "--json").json
    assert built["schema_version"] == 1
    assert built["engine"] == "m.engine"
    # Neither model has a node that needs bf16's range.
    assert built["precision"] == precision.lower().removeprefix("bf16_")
    seen = mgym("inspect", "m.engine", "--json").json
    source = mgym("inspect", "m.onnx", "--json").json
    assert seen["kind"] == "engine"
    assert source["kind"] == "onnx"
    assert seen["inputs"] == source["inputs"] == built["inputs"]
    assert seen["outputs"] == source["outputs"]
    assert {bounds["max"][0] for bounds in seen["profiles"][0].values()} == {4}


def test_the_manifest_holds_hashes_and_effective_settings(mgym):
    graphs.mlp("m.onnx")
    mgym("build", "--input", "m.onnx", "-o", "new/a.plan", "--workspace_gb", 0.5, "--no-tf32", "--save-onnx", "g.onnx")
    manifest = json.loads(Path("new/a.plan.json").read_text())
    for key, path in (("source", "m.onnx"), ("engine", "new/a.plan")):
        assert manifest[key]["sha256"] == hashlib.sha256(Path(path).read_bytes()).hexdigest()
    assert manifest["settings"]["workspace_bytes"] == 2**29
    assert manifest["settings"]["tf32"] is False
    onnx.checker.check_model("g.onnx", full_check=True)
    assert set(mgym("inspect", "g.onnx", "--json").json["weight_bytes"]) == {"float16"}


def test_an_fp16_engine_is_about_half_the_size():
    graphs.write(
        "m.onnx", "g (float[b, 2048] x) => (float[b, 2048] y) { y = MatMul(x, w) }", w=graphs.normal(2048, 2048)
    )
    half, full = (TensorRTBuilder(name).build("m.onnx").manifest.engine["bytes"] for name in ("fp16", "fp32"))
    assert 0.45 < half / full < 0.6


def test_a_stale_manifest_is_not_believed(mgym, no_gpu):
    mgym("build", graphs.mlp("m.onnx"))
    Path("m.engine").write_bytes(Path("m.engine").read_bytes()[:-100])
    assert "describes another engine" in mgym("inspect", "m.engine", code=3).stderr


def test_an_engine_that_cannot_run_is_never_a_pass(mgym, no_gpu):
    mgym("build", graphs.mlp("m.onnx"), "--precision", "bf16")
    assert "--no-engine" in mgym("verify", "m.onnx", "m.engine", code=3).stderr
    result = mgym("verify", "m.onnx", "m.engine", "--no-engine", "--json").json
    assert result["passed"] is True
    assert result["engine_ran"] is False
    assert result["precision"] == "bf16"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("build absent.onnx", "does not exist"),
        ("build", "mgym build MODEL.onnx"),
        ("build m.onnx --precison fp16", "--precision"),
        ("build m.onnx --precision fp61", "Did you mean 'fp16'"),
        ("build m.onnx --fp16 --precision fp32", "contradicts"),
        ("build m.onnx -o m.onnx", "also an input"),
        ("build m.onnx --save-onnx m.engine", "also another output"),
        ("build m.onnx -o m.onnx/a.engine", "not a writable folder"),
        ("build m.onnx --workspace-gb 0", "positive size"),
        ("build m.onnx --max-batch many", "--max-batch"),
        ("build m.onnx --dim batch=9:2:1", "not a possible range"),
        ("build m.onnx --sdk trt", "auto, tensorrt, rtx"),
        ("verify m.onnx", "--no-engine"),
        ("verify m.onnx absent.engine", "does not exist"),
        ("verify m.onnx --no-engine --atol -1", "not negative"),
        ("biuld", "Did you mean 'build'"),
    ],
)
def test_mistakes_get_a_short_message_and_a_next_step(mgym, words, message):
    graphs.mlp("m.onnx")
    outcome = mgym(*words.split(), "--json", code=2)
    assert message in outcome.stderr
    assert len(outcome.stderr.splitlines()) <= 3
    assert outcome.json["error"]["message"]
    assert outcome.json["error"]["hint"]
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_quiet_leaves_only_results(mgym):
    outcome = mgym("build", graphs.mlp("m.onnx"), "-q")
    assert outcome.stderr == ""
    assert outcome.stdout.startswith("Built m.engine ")
    assert "TensorRT info" in mgym("build", "m.onnx", "-v").stderr


def test_names_are_never_taken_for_markup(mgym):
    model = onnx.load(graphs.mlp("m.onnx"))
    model.graph.input[0].name = model.graph.node[0].input[0] = "[red]entrée:smile:[/x]"
    onnx.save(model, "[bold] m.onnx")
    for command in ("inspect", "build"):
        stdout = mgym(command, "[bold] m.onnx").stdout
        assert "[red]entrée:smile:[/x]" in stdout
        assert "[bold] m." in stdout


def test_inspect_names_what_tensorrt_cannot_take(mgym):
    graphs.write("m.onnx", "g (float[2, 2] x) => (float y) { r = Relu(x) c = custom.Mystery(r) y = Det(c) }")
    info = mgym("inspect", "m.onnx", "--json", "--layers").json
    assert info["unsupported"] == ["Det", "custom::Mystery"]
    assert info["opset"] == 17
    assert info["operators"]["Relu"] == 1
    assert len(info["layers"]) == 3


def test_a_terminal_gets_a_progress_bar_and_a_pipe_plain_lines(mgym):
    assert "\x1b" not in mgym("build", graphs.mlp("m.onnx")).stderr
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "modelgym_cli", "build", "m.onnx"]
    environment = {**os.environ, "TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=writer, env=environment) as process:
        os.close(writer)
        shown = b""
        # Linux ends the reading of a closed terminal with an error.
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            while chunk := os.read(reader, 4096):
                shown += chunk
    assert process.returncode == 0
    assert "Building engine" in shown.decode()
    assert "━" in shown.decode()


def test_ctrl_c_during_a_build_stops_it_and_keeps_the_old_engine(mgym, request):
    # A shell starts background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, before))

    class Interrupter(Reporter):
        def start(self, description, total, *, minor=False):
            if description.startswith("Building"):
                signal.raise_signal(signal.SIGINT)
            return 0

    graphs.mlp("m.onnx")
    Path("m.engine").write_bytes(b"old")
    with reporting_to(Interrupter()):
        assert mgym("build", "m.onnx", "-q", "--json", code=130).json["error"]["message"] == "Interrupted."
    assert Path("m.engine").read_bytes() == b"old"
