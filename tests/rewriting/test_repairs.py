"""Repairs as a build sees them: checked, reported, replayed, and at one with the other flags."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from modelgym_cli import PrecisionSettings, ToolError
from modelgym_cli.api.build.weakly_typed import prepare_weakly_typed
from modelgym_cli.graph.analysis.signature import read_signature
from modelgym_cli.graph.repair import registry
from modelgym_cli.graph.repair.rule import Declined
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting import repairs
from modelgym_cli.rewriting.recipe import Recipe
from modelgym_cli.tensors.packing import is_packed
from modelgym_cli.trt.sdk import ANY_SDK
from tests.support.graphs import normal, write, write_samples
from tests.support.text_encoders import ADDED_MASK, text_encoder


def with_microsoft_domain(path):
    model = onnx.load(path)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)
    return path


def fused_convs(path="m.onnx", gain=1.0, last="Identity", dtype="float"):
    text = f"""g ({dtype}[n, 16, 8, 8] x) => ({dtype}[n, 16, 4, 4] y) {{
        a = com.microsoft.FusedConv<activation = "Relu">(x, w1)
        b = com.microsoft.FusedConv<activation = "Relu">(a, w2)
        c = Tanh(b)
        y = {last}(c)
    }}"""
    first, second = np.split(normal(32, 16, 3, 3) / 12, 2)
    numbers = np.float32 if dtype == "float" else np.float16
    return with_microsoft_domain(
        write(path, text, w1=(first * gain).astype(numbers), w2=(second / gain).astype(numbers))
    )


def apply(path, precision="fp16", **settings):
    return Recipe(settings=PrecisionSettings(precision, **settings), capabilities=ANY_SDK).apply(Source.open(path))


@pytest.fixture
def spoil(monkeypatch):
    """Return a function that makes the rule scale the result of the second FusedConv, or decline it."""
    rule = next(rule for rule in registry.RULES if rule.name == "fused-conv")

    def spoil_rule(factor, is_exact=True):
        def rewrite(node, writer):
            [result] = rule.rewrite(node, writer)
            if node.name != "node_b":
                return [result]
            if factor is None:
                raise Declined("it is the second")
            return [writer.add("Mul", result, np.float32(factor))]

        for module in (registry, repairs):
            monkeypatch.setattr(module, "RULES", (replace(rule, rewrite=rewrite, is_exact=is_exact),))

    return spoil_rule


def test_a_build_lists_its_repairs_and_verify_replays_them(mgym):
    assert "Repairs: fused-conv x2" in mgym("build", fused_convs()).stdout
    [recorded] = json.loads(Path("m.engine.json").read_text())["precision"]["repairs"]
    assert (recorded["name"], recorded["nodes"]) == ("fused-conv", ["node_a", "node_b"])
    assert recorded["error"] < 1e-6
    assert mgym("verify", "m.onnx", "m.engine", "--no-engine", "--json").json["passed"]


@pytest.mark.parametrize(("factor", "is_exact"), [(1.001, True), (np.nan, True), (1.5, False)])
def test_a_wrong_repair_is_named_and_nothing_is_written(mgym, spoil, factor, is_exact):
    spoil(factor, is_exact)
    result = mgym("build", fused_convs(), "--save-onnx", "given.onnx", code=ToolError.exit_code)
    assert "fused-conv of the node 'node_b'" in " ".join(result.stderr.split())
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_a_mask_neither_fails_the_check_nor_hides_an_error():
    lowest = np.finfo(np.float32).min
    assert repairs._distance(np.array([lowest, 2]), np.array([-np.inf, 2])) == 0
    assert repairs._distance(np.array([lowest, 2]), np.array([lowest, 3])) == 0.5


def test_an_inexact_repair_is_reported_with_its_error_and_limit(mgym, spoil):
    spoil(1.01, is_exact=False)
    assert "by up to 1.0e-02, and may by 2.5e-01" in mgym("build", fused_convs()).stdout


def test_a_declined_node_is_left_whole_and_inspect_says_why(mgym, spoil):
    spoil(None)
    graph = apply(fused_convs(), "none")
    assert graph.report.repairs[0].declined == {"node_b": "it is the second"}
    assert [node.op_type for node in graph.model.graph][:3] == ["Conv", "Relu", "FusedConv"]
    assert "fused-conv declines" in mgym("inspect", "m.onnx").stdout


def test_a_source_that_cannot_be_run_is_said_to_be_unchecked():
    report = apply(fused_convs(last="custom.Plugin")).report
    assert report.repairs[0].error is None
    assert any("repairs are unchecked" in note for note in report.notes)


@pytest.mark.parametrize(("glob", "kept"), [("node_b", {"node_b"}), ("FusedConv", {"node_a", "node_b"})])
def test_keep_fp32_takes_the_names_and_operators_of_the_file(glob, kept):
    report = apply(fused_convs(), keep_fp32=[glob]).report
    named = {node.name for node in report.kept if node.reason == f"--keep-fp32 {glob}"}
    assert named == {f"{name}/{op}" for name in kept for op in ("Conv", "Relu")}


def test_an_fp16_file_is_checked_and_keeps_its_types():
    report = apply(fused_convs(dtype="float16"), "bf16").report
    assert report.effective == "fp16"
    assert report.repairs[0].error < 1e-6


def test_a_table_covers_the_repaired_layers(mgym):
    write_samples("d.npz", fused_convs())
    assert {"x", "a"} <= mgym("calibrate", "m.onnx", "--data", "d.npz", "--json").json["scales"].keys()
    coverage = mgym("inspect", "m.cache", "--model", "m.onnx", "--json").json["coverage"]
    assert coverage["covered"] == coverage["needed"] == 2
    for ranges in ({"calib_table": "m.cache"}, {"calib_data": "d.npz"}):
        assert apply("m.onnx", "int8", **ranges).report.quantization.quantized == 2


def test_a_weakly_typed_build_is_repaired_and_calibrated():
    write_samples("d.npz", fused_convs())
    recipe = Recipe(settings=PrecisionSettings("int8", calib_data="d.npz", keep_fp32=["node_b"]), capabilities=ANY_SDK)
    graph, weak = prepare_weakly_typed(Source.open("m.onnx"), recipe)
    assert graph.report.repairs[0].nodes
    assert weak.fp32_nodes == {"node_b/Conv", "node_b/Relu"}
    assert weak.table.scales["a"] > 0


def test_a_file_is_repaired_before_it_is_packed():
    masking = "fused = com.microsoft.FusedMatMul<transB = 1>(q, k)\n" + ADDED_MASK.replace("scores", "fused")
    path = with_microsoft_domain(text_encoder(masking=masking))
    graph = Recipe(settings=PrecisionSettings(), capabilities=ANY_SDK, row_length=24).apply(Source.open(path))
    assert [repair.name for repair in graph.report.repairs] == ["fused-matmul"]
    assert is_packed(read_signature(graph.model).inputs)


def test_locate_names_the_nodes_of_the_file(mgym):
    location = mgym("verify", fused_convs(gain=1e5), "--no-engine", "--locate", "--json", code=1).json["location"]
    assert location["node"] == "node_a"
    assert location["mends"]
    assert "/" not in location["suggestion"]


def test_inspect_tells_what_build_will_repair_from_what_it_cannot(mgym):
    info = mgym("inspect", fused_convs(last="custom.Plugin"), "--json").json
    assert info["unsupported"] == ["com.microsoft::FusedConv", "custom::Plugin"]
    found = [(node["name"], node["repaired"], node["rule"]) for node in info["unsupported_nodes"]]
    assert found == [("node_a", True, "fused-conv"), ("node_b", True, "fused-conv"), ("node_y", False, None)]
