"""bf16_fp16 uses bf16 only where it is needed, and reports the types that it really used."""

from dataclasses import replace

import pytest

from modelgym_cli import TensorRTBuilder
from modelgym_cli.trt.sdk import load_sdk
from tests.support import graphs
from tests.support.graphs import kept, normal, rewritten, write


def after_a_conv(nodes):
    text = f"g (float[1, 4, 6, 6] x) => (float[1, 4, 6, 6] y) {{ h = Conv(x, w) {nodes} }}"
    return write("m.onnx", text, w=normal(4, 4, 1, 1), huge=normal(4, 4, 1, 1, scale=1e6))


def converted(nodes, **settings):
    return rewritten(after_a_conv(nodes), "bf16_fp16", load_sdk().capabilities, **settings)


@pytest.mark.parametrize(
    ("nodes", "used", "narrowest"),
    [
        ("y = Relu(h)", "fp16", "fp16"),
        ("y = ConvTranspose(h, huge)", "fp16", "fp16"),
        ("y = Conv(h, huge)", "bf16_fp16", "bf16"),
    ],
)
def test_every_report_names_the_types_that_were_used(mgym, nodes, used, narrowest):
    built = mgym("build", after_a_conv(nodes), "--precision", "bf16_fp16", "--json").json
    assert built["precision"] == mgym("inspect", "m.engine", "--json").json["precision"] == used
    assert built["precision_report"]["effective"] == narrowest
    assert built["settings"]["precision"] == "bf16_fp16"
    assert mgym("verify", "m.onnx", "m.engine", "--no-engine", "--json").json["precision"] == narrowest


def test_only_a_graph_with_bf16_needs_a_gpu_that_has_it(mgym):
    flags = ("--precision", "bf16_fp16", "--compute-capability", "75")
    mgym("build", after_a_conv("y = Relu(h)"), *flags)
    refusal = mgym("build", after_a_conv("y = Conv(h, huge)"), *flags, code=3)
    assert "bf16 needs compute capability 8.0" in refusal.stderr


def test_the_name_follows_the_nodes_unless_tensorrt_chose_their_types():
    manifest = TensorRTBuilder("bf16_fp16").build(graphs.mlp("m.onnx")).manifest
    all_bf16 = replace(manifest, precision=replace(manifest.precision, effective="bf16", nodes={"bf16": 4}))
    assert all_bf16.precision_name == "bf16"
    assert replace(all_bf16, settings={**manifest.settings, "weakly_typed": True}).precision_name == "bf16_fp16"


def test_the_opset_is_raised_with_no_data_if_a_node_needs_it():
    model, report = converted("y = Conv(h, huge)")
    assert report.nodes == {"fp16": 1, "bf16": 1}
    assert model.opset_imports[""] == 22


def test_the_opset_stays_if_the_nodes_that_need_bf16_have_it():
    model, report = converted("y = Exp(h)")
    assert report.nodes == {"fp16": 1, "bf16": 1}
    assert model.opset_imports[""] == 17


def test_a_node_that_needs_range_and_has_no_bf16_is_given_both_reasons():
    node = kept(converted("y = ConvTranspose(h, huge)")[1])["node_y"]
    assert node.type == "fp32"
    assert node.reason.endswith("too large for fp16, and this SDK has no bf16 ConvTranspose")


def test_an_operator_with_no_bf16_runs_in_fp16_where_that_will_do():
    samples = [{"x": normal(1, 4, 6, 6)}]
    _, report = converted("up = ConvTranspose(h, w) y = Conv(up, huge)", calib_data=samples)
    assert report.nodes == {"fp16": 2, "bf16": 1}
