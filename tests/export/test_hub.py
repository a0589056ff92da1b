from pathlib import Path

import pytest
import torch

from modelgym_cli import OnnxExporter, TensorRTBuilder, verify
from tests.export.helpers import names, shapes
from tests.support import checkpoints


def test_a_text_classifier_from_a_folder(mgym):
    folder = checkpoints.save("bert", dtype=torch.bfloat16)
    checkpoints.add_tokenizer(folder)
    result = mgym("export", folder, "--json").json
    assert result["output"] == "model.onnx"
    assert result["opset"] == 17
    assert result["task"] == "text-classification"
    assert names(result["inputs"]) == ["input_ids", "attention_mask", "token_type_ids"]
    assert result["outputs"] == [{"name": "logits", "dtype": "float32", "shape": ["batch", 2]}]
    recorded = mgym("inspect", "model.onnx", "--json").json["export"]
    assert recorded["axis_limits"]["sequence"] == {
        "min": 1,
        "max": 160,
        "default": 128,
        "default_max": None,
        "multiple": 1,
    }
    assert recorded["value_ranges"]["input_ids"]["high"] == 99
    assert recorded["value_ranges"]["token_type_ids"]["high"] == 1
    assert Path(recorded["processor"], "tokenizer.json").exists()
    assert "at most 160" in mgym("build", "model.onnx", "--seq-len", 161, code=2).stderr
    assert str(Path(torch.__file__).parent.parent).encode() not in Path("model.onnx").read_bytes()


def test_a_new_head_is_named_and_seeded(mgym):
    folder = checkpoints.save("bert", model_class="BertForMaskedLM")
    flags = ("--task", "text-classification", "--no-dynamic-seq", "--no-dynamic-batch", "--seq-len", 16)
    for name in ("a/m.onnx", "b/m.onnx"):
        outcome = mgym("export", "--model", folder, "-o", name, *flags, "--json")
        assert "classifier.weight" in outcome.stderr
    assert outcome.json["inputs"][0]["shape"] == [1, 16]
    assert Path("a/m.onnx").read_bytes() == Path("b/m.onnx").read_bytes()


@pytest.mark.parametrize("architecture", ["roberta", "distilbert", "llama", "vit", "resnet"])
def test_export_build_and_check_with_no_flags(architecture):
    result = OnnxExporter.from_huggingface(checkpoints.save("source", architecture))
    if architecture == "roberta":
        assert result.metadata.axis_limits["sequence"].max == 158
    assert ("token_type_ids" in shapes(result.inputs)) == (architecture == "roberta")
    assert verify(result, TensorRTBuilder().build(result), no_engine=True).passed


def test_a_misspelt_task_is_refused_before_the_model_is_read(mgym):
    outcome = mgym("export", "./absent", "--task", "text-clasification", code=2)
    assert "Did you mean 'text-classification'" in outcome.stderr


def test_a_cache_needs_a_decoder(mgym):
    assert "for decoders" in mgym("export", checkpoints.save("bert"), "--with-cache", code=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["bart", "yolos", "captioner"])
def test_other_kinds(mgym, architecture):
    result = mgym("export", checkpoints.save("source", architecture), "--json").json
    for part in result["parts"] or [result]:
        assert verify(part["output"], mgym("build", part["output"], "--json").json["engine"], no_engine=True).passed
