import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from modelgym_cli import OnnxExporter, verify
from modelgym_cli.api.inspect.engine_layers import judge_layers, read_layers
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.analysis.shape_inference import Sizes
from modelgym_cli.graph.precision.probes import exposed
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.graph.speed.pipeline import nodes_on_one_token
from tests.support import FIXTURES, checkpoints, graphs
from tests.support.attention_graphs import PLAIN, transformer
from tests.support.graphs import i64, normal, rewritten, run_exact, run_rounded


def tokens(batch, length, seed=0):
    """The last of several rows is masked throughout."""
    rng = np.random.default_rng(seed)
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    mask[-1] &= batch == 1
    return {"input_ids": rng.integers(0, 50, (batch, length)), "attention_mask": i64(mask)}


def applied_keeping_the_function(path, *feeds):
    model, report = rewritten(path, "none")
    after = CpuModel.exact(model)
    for feed in feeds:
        expected, actual = run_exact(path, **feed), after.run(feed)
        assert list(actual) == list(expected)
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-4, strict=True)
    return {each.name: each.applied for each in report.rewrites if each.applied}


def declined(report):
    return {each.name: next(iter(each.declined)) for each in report.rewrites if each.declined}


@pytest.mark.parametrize("seed", range(48))
def test_any_mix_of_styles_keeps_its_function(seed):
    feeds = [tokens(1, 1, seed), tokens(3, 7, seed), tokens(4, 4, seed)]
    applied = applied_keeping_the_function(transformer("m.onnx", seed), *feeds)
    assert [applied[name] for name in ("merged-qkv", "attention-scale", "qkv-bias")] == [2, 2, 2]


@pytest.mark.parametrize("seed", range(8))
def test_a_tensor_that_keeps_its_name_keeps_its_values(seed):
    def inner_tensors(model):
        with exposed(model, [value for node in model.graph for value in node.outputs]):
            return CpuModel.exact(model).run(tokens(3, 5))

    before = inner_tensors(Source.open(transformer("m.onnx", seed, mask="keys")).model)
    after = inner_tensors(rewritten("m.onnx", "none")[0])
    shared = before.keys() & after.keys()
    assert len(shared) > 20
    for name in shared:
        np.testing.assert_allclose(after[name].ravel(), before[name].ravel(), 1e-4, 1e-4, err_msg=name)


def test_the_graph_that_tensorrt_is_given(mgym):
    model, _ = rewritten(transformer("m.onnx", 0, written_norm=True, **PLAIN), "none")
    counts = Counter(node.op_type for node in model.graph)
    assert [counts[op] for op in ("Gemm", "MatMul", "Gelu", "LayerNormalization", "Split")] == [8, 4, 2, 5, 2]
    assert not counts.keys() & {"Div", "Expand", "IsNaN", "Mul", "Sub"}
    sizes = Sizes(model)
    (mask,) = {node.inputs[0].producer().inputs[1] for node in model.graph if node.op_type == "Softmax"}
    assert sizes.dims(mask)[1:3] == (1, 1)
    assert "merged-qkv x2" in mgym("build", "m.onnx").stdout
    assert mgym("build", "m.onnx", "--no-optimize", "--json").json["precision_report"]["rewrites"] == []


@pytest.mark.parametrize(
    ("options", "name", "reason"),
    [({"mask": "infinite"}, "nan-guards", "-inf"), ({"least_gain": 1e-4}, "qkv-bias", "gains are too small")],
)
def test_a_pass_that_declines_says_why(options, name, reason):
    assert name not in applied_keeping_the_function(transformer("m.onnx", 1, **PLAIN | options), tokens(3, 5))
    assert reason in declined(rewritten("m.onnx")[1])[name]


def test_a_curve_that_is_only_nearly_gelu_is_left():
    assert "gelu" not in applied_keeping_the_function(transformer("m.onnx", 0, gelu="near miss"), tokens(2, 3))


def test_nodes_kept_in_fp32_are_not_merged_away():
    _, report = rewritten(transformer("m.onnx", 0, **PLAIN), keep_fp32=["node_k0"])
    assert "node_k0" in graphs.kept(report)
    assert {each.name: each.applied for each in report.rewrites}["merged-qkv"] == 1


@pytest.mark.parametrize("flags", ["--fp16", "--precision bf16", "--int8", "--precision fp8"])
def test_rewrites_work_with_each_precision_and_with_a_table(mgym, flags):
    graphs.write_samples("d.npz", transformer("m.onnx", 2, width=64, **PLAIN | {"head": "all"}))
    if "8" in flags:
        mgym("calibrate", "m.onnx", "--data", "d.npz", "--all-tensors")
        flags += " --calib-table m.cache"
    report = mgym("build", "m.onnx", *flags.split(), "--json").json["precision_report"]
    assert "merged-qkv" in [each["name"] for each in report["rewrites"]]
    assert "8" not in flags or report["quantization"]["share"] == 1
    assert verify("m.onnx", "m.engine", no_engine=True)


def test_rows_that_may_differ_in_number_are_not_flattened_together():
    text = """g (float[a, 5, 8] x, float[b, 5, 8] other) => (float[c, 5, 8] y) {
        t = Transpose<perm = [0, 2, 1]>(x)\n s = MatMul(x, t)\n p = Softmax(s)\n mixed = MatMul(p, x)
        projected = MatMul(mixed, w)\n y = Add(projected, other) }"""
    graphs.write("m.onnx", text, w=normal(8, 8))
    assert applied_keeping_the_function("m.onnx", {"x": normal(3, 5, 8), "other": normal(1, 5, 8)})["flat-rows"] == 1


@pytest.mark.parametrize(
    ("kernel", "pads", "size", "folds"),
    [
        ((7, 7), (3, 3, 3, 3), 32, 1),
        ((6, 5), (2, 2, 2, 2), 16, 1),
        ((7, 7), (2, 2, 3, 3), 20, 1),
        ((7, 7), (3,) * 4, 31, 0),
    ],
)
def test_a_strided_stem_is_folded(kernel, pads, size, folds):
    text = f"""g (float[batch, 3, {size}, {size}] x) => (float[batch, 8, h, w] y) {{
        y = Conv<strides = [2, 2], pads = {list(pads)}>(x, kernel, bias) }}"""
    graphs.write("m.onnx", text, kernel=normal(8, 3, *kernel, scale=0.1), bias=normal(8))
    assert applied_keeping_the_function("m.onnx", {"x": normal(2, 3, size, size)}).get("folded-stem", 0) == folds


@pytest.mark.parametrize(("shape", "folds"), [((1, 8, 1, 1), 2), ((8, 1, 1), 2), ((8,), 0)])
def test_a_frozen_batch_normalization_is_folded_and_a_scale_along_the_width_is_not(shape, folds):
    text = """g (float[batch, 8, 8, 8] x) => (float[batch, 8, 8, 8] y) {
        c = Conv(x, kernel)\n scaled = Mul(gain, c)\n y = Add(scaled, shift) }"""
    graphs.write("m.onnx", text, kernel=normal(8, 8, 1, 1), gain=normal(*shape), shift=normal(*shape, seed=1))
    assert applied_keeping_the_function("m.onnx", {"x": normal(2, 8, 8, 8)}).get("channel-scales", 0) == folds


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["mgym", "dynamo", "torchscript"])
def test_files_from_each_exporter_are_matched(exporter):
    module = Logits(transformers.AutoModelForSequenceClassification.from_pretrained(checkpoints.save("bert"))).eval()
    example = {name: torch.from_numpy(array) for name, array in tokens(3, 9).items()}
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    if exporter == "mgym":
        OnnxExporter().export(module, "m.onnx", dummy_inputs=tokens(1, 9))
    elif exporter == "dynamo":
        torch.onnx.export(module, tuple(example.values()), "m.onnx", dynamic_shapes=axes, verbose=False)
    else:
        torch.onnx.export(
            module, tuple(example.values()), "m.onnx", input_names=[*axes], dynamic_axes=axes, dynamo=False
        )
    applied = applied_keeping_the_function("m.onnx", tokens(4, 6), tokens(1, 1))
    assert {"narrow-masks", "one-token", "attention-scale", "merged-qkv", "qkv-bias"} <= applied.keys()


def test_a_vision_transformer_loses_its_patch_convolution_and_its_empty_mask():
    OnnxExporter.from_huggingface(checkpoints.save("vit", "vit"), output_path="m.onnx")
    assert applied_keeping_the_function("m.onnx", {"pixel_values": normal(3, 3, 64, 64)})["patch-embedding"] == 1
    model, _ = rewritten("m.onnx", "none")
    assert {node.inputs[0].producer().op_type for node in model.graph if node.op_type == "Softmax"} == {"MatMul"}


@pytest.mark.hub
def test_an_optimum_file_is_matched_and_loses_no_accuracy():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    feed = graphs.samples(path, 2)
    applied = applied_keeping_the_function(path, feed)
    assert [applied[name] for name in ("gelu", "layer-norm", "merged-qkv", "qkv-bias")] == [6, 13, 6, 6]
    assert graphs.error_of(path, feed)[0] < 1.5 * graphs.error_of(path, feed, optimize=False)[0]


def test_symbolic_sizes_agree_with_a_run():
    model = Source.open(transformer("m.onnx", 3, mask="causal")).model
    normalize(model)
    sizes, values = Sizes(model), [value for node in model.graph for value in node.outputs]
    with exposed(model, values):
        arrays = run_rounded(model, **tokens(3, 7))
    seen = {}
    for value in values:
        for size, real in zip(sizes.dims(value), arrays[value.name].shape, strict=True):
            assert real == (size if isinstance(size, int) else seen.setdefault(size, real))
    assert sorted(seen.values()) == [3, 7]


def test_verdicts_on_layer_records_from_a_real_engine():
    records = json.loads((FIXTURES / "rtx_layers.json").read_text())
    eight, plain = (judge_layers(read_layers(records[name]), 1) for name in ("int8", "fp32"))
    assert (eight.attention_fused, eight.fp32_layers, eight.unfused_qdq) == (1, (), ())
    assert (plain.attention_fused, len(plain.fp32_layers)) == (0, len(read_layers(records["fp32"])))
    sides = {"Inputs": [{"Format/Datatype": "Row major Int8 format"}], "Outputs": [{"Format/Datatype": "Linear FP16"}]}
    loose = [{"Name": kind, "LayerType": kind, **sides} for kind in ("Reformat", "CaskConvolution")]
    assert judge_layers(read_layers(loose), None).unfused_qdq == ("Reformat",)
    names_only = judge_layers(read_layers(["_gemm_mha_v2_myl0_4", "other"]), 1)
    assert (names_only.attention_fused, names_only.fp32_layers) == (1, None)
    assert "detailed" in names_only.note


def test_scores_that_are_an_output_keep_their_name_and_steps_may_come_in_any_order():
    text = """g (float[batch, 5, 8] x, float[batch, 1, 5] keys) => (float[batch, 5, 5] scores, float[batch, 5, 8] y) {
        n = Shape<end = 1>(x)\n square = Concat<axis = 0>(n, fives)\n wide = Expand(keys, square)\n mask = Neg(wide)
        raw = MatMul(x, w)\n q = Mul(raw, half)\n t = Transpose<perm = [0, 2, 1]>(x)\n scores = MatMul(q, t)
        other = MatMul(x, t)\n a = Add(scores, mask)\n b = Add(other, mask)\n pb = Softmax(b)\n pa = Softmax(a)
        ya = MatMul(pa, x)\n yb = MatMul(pb, x)\n y = Add(ya, yb) }"""
    graphs.write("m.onnx", text, w=normal(8, 8), half=graphs.f32(0.5), fives=i64([5, 5]))
    applied = applied_keeping_the_function("m.onnx", {"x": normal(2, 5, 8), "keys": normal(2, 1, 5)})
    assert (applied["attention-scale"], applied["narrow-masks"]) == (1, 2)


def test_the_nodes_that_will_run_on_one_token_are_told_without_a_change():
    model = Source.open(transformer("m.onnx", 0, **PLAIN)).model
    normalize(model)
    before = str(model)
    assert nodes_on_one_token(model) & {"node_down0", "node_v1", "node_out1", "node_down1"} == {
        "node_out1",
        "node_down1",
    }
    assert str(model) == before
