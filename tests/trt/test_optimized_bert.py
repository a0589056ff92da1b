"""A BERT that ONNX Runtime's transformer optimizer has fused, built into an engine."""

import pytest

from tests.support.optimized_bert import optimize_bert, seeded_weights, write_bert

FORMS = {"fp32": (False, []), "fp16": (True, []), "packed": (False, ["--pack"])}


def build(mgym, form):
    fp16, flags = FORMS[form]
    operators = optimize_bert(write_bert("plain.onnx", seeded_weights(), heads=2), "m.onnx", 2, 128, fp16)
    assert [operators[name] for name in ("EmbedLayerNormalization", "Attention", "SkipLayerNormalization")] == [1, 2, 4]
    mgym("build", "m.onnx", *flags)


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize("form", FORMS)
def test_its_engine_is_right_and_fuses_every_attention_block(mgym, form):
    build(mgym, form)
    assert mgym("verify", "m.onnx", "m.engine", "--json").json["engine_ran"]
    verdicts = mgym("inspect", "m.engine", "--layers", "--json").json["verdicts"]
    assert verdicts["attention_blocks"] == verdicts["attention_fused"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_it_builds_with_no_gpu_and_its_graph_is_right(mgym, no_gpu, form):
    build(mgym, form)
    assert mgym("verify", "m.onnx", "m.engine", "--no-engine", "--json").json["passed"]
    report = mgym("inspect", "m.engine", "--json").json["precision_report"]
    assert report["attention"] == 2
    assert "fused-attention" in [each["name"] for each in report["repairs"]]
