import numpy as np
import pytest

from modelgym_cli import verify
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.formats.rewrite_report import SpeedRewrite
from modelgym_cli.graph.precision.probes import exposed
from modelgym_cli.graph.source import Source
from modelgym_cli.graph.speed import pipeline
from modelgym_cli.graph.speed.context import PROTECTED
from tests.graph.speed.checks import normalized, optimized, optimized_transformer
from tests.support import graphs
from tests.support.attention_graphs import PLAIN, tokens, transformer
from tests.support.graphs import rewritten


@pytest.mark.parametrize("seed", range(48))
def test_any_mix_of_styles_keeps_its_function(seed):
    feeds = [tokens(1, 1, seed), tokens(3, 7, seed), tokens(4, 4, seed)]
    result = optimized(transformer("m.onnx", seed), *feeds)
    assert result.applied["merged-qkv"] == 2
    assert result.applied["attention-scale"] == 2
    assert result.applied["qkv-bias"] == 2
    # Only the guard against an infinite mask has a reason to stay.
    assert result.declined.keys() <= {"nan-guards"}


@pytest.mark.parametrize("seed", range(8))
def test_a_tensor_that_keeps_its_name_keeps_its_values(seed):
    def inner_tensors(model):
        with exposed(model, [value for node in model.graph for value in node.outputs]):
            return CpuModel.exact(model).run(tokens(3, 5))

    before = inner_tensors(Source.open(transformer("m.onnx", seed, mask="keys")).model)
    after = inner_tensors(optimized("m.onnx").model)
    shared = before.keys() & after.keys()
    assert len(shared) > 20
    for name in shared:
        np.testing.assert_allclose(after[name].ravel(), before[name].ravel(), 1e-4, 1e-4, err_msg=name)


def test_the_graph_that_tensorrt_is_given():
    operators = optimized_transformer(written_norm=True).operators
    expected = {"Gemm": 8, "MatMul": 4, "Gelu": 2, "LayerNormalization": 5, "Split": 2}
    assert {op: operators[op] for op in expected} == expected
    assert not operators.keys() & {"Div", "Expand", "IsNaN", "Mul", "Sub"}


def test_build_lists_what_was_applied_and_what_was_declined(mgym):
    transformer("m.onnx", 0, **PLAIN | {"mask": "infinite"})
    printed = " ".join(mgym("build", "m.onnx", "-v").stdout.split())
    assert "merged-qkv x2" in printed
    assert "Not applied: nan-guards x2, since the mask can make a whole row -inf" in printed


def test_no_optimize_skips_every_pass(mgym):
    transformer("m.onnx", 0, **PLAIN)
    assert mgym("build", "m.onnx", "--no-optimize", "--json").json["precision_report"]["rewrites"] == []


def test_a_pass_that_runs_twice_is_reported_for_both_runs(monkeypatch):
    def declining(reason):
        def run(context):
            context.applied += 1
            context.decline(reason)

        return pipeline.SpeedPass(name="twice", run=run)

    monkeypatch.setattr(pipeline, "ANY_MODEL", (declining("of one thing"), declining("of another")))
    reports = pipeline.optimize(normalized(graphs.mlp("m.onnx")), (), is_quantized=False)
    assert reports == (SpeedRewrite("twice", 2, {"of one thing": 1, "of another": 1}),)


@pytest.mark.parametrize(
    ("node", "name"),
    [
        ("node_act0_t", "gelu"),
        ("node_h0_s", "layer-norm"),
        ("node_y", "one-token"),
        ("node_up0", "flat-rows"),
        ("node_scores0", "attention-scale"),
    ],
)
def test_a_pass_leaves_a_node_that_is_kept_in_fp32_and_says_so(node, name):
    result = optimized_transformer(written_norm=True, keep_fp32=[node])
    assert result.declined[name] == {PROTECTED: 1}
    assert node in [each.name for each in result.model.graph]


def test_nodes_kept_in_fp32_are_not_merged_away():
    _, report = rewritten(transformer("m.onnx", 0, **PLAIN), keep_fp32=["node_k0"])
    assert "node_k0" in graphs.kept(report)
    assert {each.name: each.applied for each in report.rewrites}["merged-qkv"] == 1


@pytest.mark.parametrize("flags", ["--fp16", "--precision bf16", "--int8", "--precision fp8"])
def test_rewrites_work_with_each_precision_and_with_a_table(mgym, flags):
    graphs.write_samples("d.npz", transformer("m.onnx", 2, width=64, **PLAIN | {"head": "all"}))
    is_quantized = "8" in flags
    if is_quantized:
        mgym("calibrate", "m.onnx", "--data", "d.npz", "--all-tensors")
        flags += " --calib-table m.cache"
    report = mgym("build", "m.onnx", *flags.split(), "--json").json["precision_report"]
    names = [each["name"] for each in report["rewrites"]]
    assert "merged-qkv" in names
    if is_quantized:
        assert report["quantization"]["share"] == 1
        assert "qkv-bias" not in names
    assert verify("m.onnx", "m.engine", no_engine=True)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_report_counts_masked_attention_blocks(precision):
    _, report = graphs.rewritten(graphs.encoder("m.onnx", layers=2), precision)
    assert report.attention == 2
