"""What a build says of a model that TensorRT refuses, on real TensorRT-RTX."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from modelgym_cli.api.build.refusals.bisection import suspects
from modelgym_cli.api.build.refusals.culprits import Culprits
from modelgym_cli.api.build.refusals.remedies import Remedies
from modelgym_cli.api.build.refusals.trials import Trials
from modelgym_cli.errors import Refusal, ToolError
from modelgym_cli.formats.rewrite_report import Repair
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting.recipe import Recipe
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.trt.builder.failures import build_failure
from modelgym_cli.trt.log import Transcript
from modelgym_cli.trt.sdk import load_sdk
from tests.support.graphs import f32, i64, normal, write

CHAIN = "g (float[2, 4] x) => (float[2, 4] y) { a = MatMul(x, w) b = Sin(a) c = Cos(b) d = Abs(c) y = Neg(d) }"
REFUSAL = Refusal(lead="It cannot build", cause="Check 7 failed.", hint="Export it again.", may_be_precision=True)
MODELS = {
    "nms": """g (float[1, 4, 4] x) => (int64[n, 3] y) {
        boxes = MatMul(x, w)
        scores = Sigmoid(x)
        y = NonMaxSuppression(boxes, scores, ten, half)
    }""",
    "if": """g (float[batch, 2, 4] x, float[batch, length, 4] past, bool[1] cached) => (float[batch, total, 4] y) {
        y = If(cached) <
            then_branch = a () => (float[batch, total, 4] joined) { joined = Concat <axis = 1> (past, x) },
            else_branch = b () => (float[batch, 2, 4] own) { own = Relu(x) }>
    }""",
    "custom": "g (float[2, 4] x) => (float[2, 4] y) { a = MatMul(x, w) y = custom.Mystery(a) }",
    "string": "g (float[2, 4] x) => (string[2, 4] y) { a = MatMul(x, w) y = Cast <to = 8> (a) }",
    "unique": "g (float[2, 4] x) => (float[n] y) { a = MatMul(x, w) y = Unique(a) }",
    "axis": "g (float[2, 4] x, int64 axis) => (float[2, 4] y) { y = CumSum(x, axis) }",
}


@pytest.fixture(autouse=True)
def on_rtx(monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("MGYM_SDK", "rtx")
    monkeypatch.delenv("MGYM_EXPLAIN_SECONDS")


@pytest.fixture
def chain():
    return Source.open(write("m.onnx", CHAIN, w=normal(4, 4)))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        ("nms", "", "--cut-at boxes --cut-at scores"),
        ("if", "--dim length=1:2:4", "--freeze cached=false"),
        slow("custom", "", "--cut-at a"),
        slow("string", "", "--cut-at a"),
        slow("unique", "", "--cut-at a"),
        slow("axis", "", "--freeze axis=1"),
    ],
)
def test_the_flags_that_a_refusal_suggests_build(mgym, model, flags, expected):
    write("m.onnx", MODELS[model], w=normal(4, 4), ten=i64([10]), half=f32([0.5]))
    command = ["build", "m.onnx", "--json", *flags.split()]
    error = mgym(*command, code=2 if model == "string" else 4).json["error"]
    assert "'node_y'" in error["message"]
    assert "--precision" not in error["hint"]
    suggested = re.match(r"It builds with (.*?)(,| or )", error["hint"])[1]
    assert suggested == expected
    assert mgym(*command, *shlex.split(suggested), "--verify", "--no-engine").json["verify"]["passed"]


def failing_on(operator, fail):
    def build(model):
        if any(node.op_type == operator for node in model.graph):
            fail()

    return build


def refuse():
    raise replace(REFUSAL, cause="Check 9 failed.").as_error(ToolError)


@pytest.mark.parametrize("operator", ["MatMul", "Cos", "Neg"])
@pytest.mark.parametrize("crashes", [False, True])
def test_bisection_finds_the_node(chain, operator, crashes):
    build = failing_on(operator, (lambda: os.kill(os.getpid(), signal.SIGKILL)) if crashes else refuse)
    found = suspects(chain.model, replace(REFUSAL, is_crash=crashes), build, Trials(60))
    assert [node.op_type for node in found] == [operator]


def test_bisection_blames_no_node_for_a_hang_or_for_a_failure_that_does_not_come_again(chain):
    assert len(suspects(chain.model, REFUSAL, lambda _: time.sleep(600), Trials(0.1))) == 5
    assert suspects(chain.model, REFUSAL, lambda _: None, Trials(60)) == []


@pytest.mark.parametrize(
    ("builds", "expected"),
    [
        (lambda spec: spec.precision.keep_fp32 == ("node_c",), "It builds with --keep-fp32 node_c."),
        (lambda spec: spec.precision.precision == "none", "It builds with --precision none."),
        (lambda spec: False, REFUSAL.hint),
    ],
)
def test_a_precision_is_offered_only_if_it_builds(chain, builds, expected):
    culprits = Culprits(chain, chain, None)
    remedies = Remedies(
        spec=BuildSpec(),
        signature=chain.signature,
        culprits=culprits,
        build=lambda spec: builds(spec) or refuse(),
        trials=Trials(60),
    )
    assert remedies.advice(REFUSAL, culprits.in_source(["node_c"])) == expected


def test_nodes_that_mgym_made_are_traced_to_the_file_and_a_declined_repair_is_told(chain):
    chain.model.graph.node("node_b").name = ""
    graph = Recipe(settings=PrecisionSettings()).apply(chain)
    declined = Repair(name="waves", nodes=(), declined={"node_c": "its period is not a constant"})
    culprits = Culprits(chain, chain, replace(graph, report=replace(graph.report, repairs=(declined,))))
    assert len(graph.model.graph) > len(chain.model.graph)
    assert all(culprits.in_source([node.name]) for node in graph.model.graph)
    [unnamed] = culprits.in_source(["Sin"])
    assert culprits.describe(unnamed) == "the Sin node that makes 'b'"
    assert culprits.why_not_repaired([unnamed]) == (
        "The repair 'waves' does not apply at the node 'node_c' (Cos): its period is not a constant."
    )
    assert culprits.why_not_repaired(culprits.in_source(["node_y"])) == ""


@pytest.mark.parametrize(
    ("logged", "wanted", "unwanted"),
    [
        ("No UINT8 for intermediate tensors. (DLA version >= 3.16 only)", "takes uint8 only", "DLA"),
        ("false", "does not implement", "false"),
        ("IBuilder::build: Error Code 4: API Usage Error (a: too wide In f at /x.cpp:1)", "'a' (Abs)", "Error Code"),
        ("Could not find any implementation for node {ForeignNode[a...b]}.", "the graph", "'a'"),
        ("Error Code 2: OutOfMemory (Requested size was 4378121664 bytes.)", "raise --workspace-gb", "Free some"),
        ("Error Code 2: OutOfMemory (Requested size was 1048576 bytes.)", "Free some", "raise --workspace-gb"),
    ],
)
def test_tensorrt_s_words_are_read_rightly(logged, wanted, unwanted):
    log = Transcript(logger=None, errors=["Cuda Runtime (CUDA driver version is insufficient)", logged])
    message = str(build_failure(load_sdk("rtx"), log, {"a": "Abs", "b": "Neg"}, has_gpu=False, workspace_bytes=2**32))
    assert wanted in message
    assert not any(word in message for word in (unwanted, "CUDA", "--precision none"))


def test_the_parser_s_reason_comes_without_its_complaints_about_cuda(mgym, monkeypatch):
    monkeypatch.setenv("MGYM_EXPLAIN_SECONDS", "0")
    text = "g (float[1, 2, 2, 2, 2, 2] x) => (float[1, 2, 2, 2, 2, 2] y) { y = Conv(x, w) }"
    write("m.onnx", text, w=normal(2, 2, 1, 1, 1, 1))
    message = mgym("build", "m.onnx", "--json", code=4).json["error"]["message"]
    assert "'node_y' (Conv)" in message
    assert "kernelSize" in message
    assert not re.search("cuda|Error Code|[.]cpp", message, re.IGNORECASE)


@pytest.mark.slow
@pytest.mark.usefixtures("chain")
def test_the_command_finds_the_node_that_tensorrt_crashes_on():
    Path("sitecustomize.py").write_text(
        "import ctypes\n"
        "from modelgym_cli.trt.builder.compiler import Compiler\n"
        "build = Compiler._build\n"
        "Compiler._build = lambda *given: ctypes.string_at(0) if 'node_c' in given[2] else build(*given)\n"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path.cwd()), *sys.path])}
    command = [sys.executable, "-m", "modelgym_cli", "build", "m.onnx", "-q"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 4
    assert "crashed with SIGSEGV while building the node 'node_c' (Cos)" in done.stderr
    assert "It builds with --cut-at b," in done.stderr
