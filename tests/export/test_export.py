import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch import nn

from modelgym_cli import CheckFailedError, InputError, OnnxExporter, ShapeProfile, TensorRTBuilder, ToolError, verify
from tests.support import checkpoints
from tests.support.graphs import i64, normal, run_exact


class Forward(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(50, 16), nn.Dropout(), nn.Linear(16, 4)

    def forward(self, input_ids, attention_mask=None, ignored=None, scale=1.0):
        hidden = self.drop(self.embed(input_ids)) * scale
        if attention_mask is not None:
            hidden = hidden * attention_mask[..., None]
        return {"logits": self.head(hidden)}


def shapes(specs):
    return {spec.name: spec.shape for spec in specs}


def test_a_batch_1_example_gives_dynamic_named_axes_and_builds():
    net = Tagger().train()
    result = OnnxExporter(opset=17).export(model=net, output_path="out/a.onnx", input_shape=(1, 128))
    assert shapes(result.inputs) == {"input_ids": ("batch", "sequence")}
    assert shapes(result.outputs) == {"logits": ("batch", "sequence", 4)}
    assert net.training and net.drop.training
    assert onnx.load(result.output).opset_import[0].version == 17
    profile = ShapeProfile(input_name="input_ids", min=(1, 32), opt=(8, 128), max=(32, 128))
    built = TensorRTBuilder(precision="fp16", workspace_gb=4.0, profiles=[profile]).build(result, "a.engine")
    assert built.manifest.profiles[0]["input_ids"] == profile


def test_inputs_bind_by_name_and_ignored_ones_are_dropped(caplog):
    net, ones = Tagger().eval(), torch.ones(1, 8, dtype=torch.long)
    examples = {"ignored": ones, "attention_mask": ones, "scale": 2.0, "input_ids": ones}
    result = OnnxExporter().export(model=net, output_path="a.onnx", dummy_inputs=examples)
    assert set(shapes(result.inputs)) == {"attention_mask", "input_ids"}
    assert "ignores its argument 'ignored'" in caplog.text
    ids, mask = i64([[5, 6, 49]] * 3), i64([[1, 1, 0]] * 3)
    expected = net(torch.tensor(ids), torch.tensor(mask), scale=2.0)["logits"].detach()
    np.testing.assert_allclose(run_exact("a.onnx", input_ids=ids, attention_mask=mask)["logits"], expected, atol=1e-5)


def test_a_small_epsilon_survives():
    OnnxExporter().export(Forward(lambda x: x / (x.abs().sum(1, keepdim=True) + 1e-8)), "a.onnx", (1, 4))
    assert (run_exact("a.onnx", x=np.zeros((1, 4), np.float32))["output"] == 0).all()


@pytest.mark.parametrize("opset", [None, 14, 18, 20])
def test_the_opset_is_met_exactly(opset):
    tail = Forward(lambda x: sum(x.mean((2, 3)).chunk(2, dim=1)))
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Upsample(scale_factor=2), tail)
    result = OnnxExporter(opset=opset).export(net, "a.onnx", (1, 3, 8, 8))
    assert result.opset == onnx.load("a.onnx").opset_import[0].version == (opset or 17)
    onnx.checker.check_model("a.onnx", full_check=True)


def test_an_opset_too_low_is_refused_and_the_default_rises(caplog):
    net, ids = Forward(lambda x: x & 6), torch.arange(8).reshape(2, 4)
    with pytest.raises(InputError, match="BitwiseAnd"):
        OnnxExporter(opset=17).export(net, "a.onnx", dummy_inputs=ids)
    assert OnnxExporter().export(net, "a.onnx", dummy_inputs=ids).opset == 18
    assert "Writing opset 18" in caplog.text


def test_a_feature_axis_stays_fixed_and_a_kernel_sets_the_least_length():
    assert shapes(OnnxExporter().export(nn.Linear(4, 2), "a.onnx", (1, 4)).inputs) == {"input": ("batch", 4)}
    net = nn.Sequential(nn.Embedding(9, 4), Forward(lambda x: x.transpose(1, 2)), nn.Conv1d(4, 4, 5))
    assert OnnxExporter().export(net, "b.onnx", (1, 32)).metadata.axis_limits["sequence"].min in (5, 6)


def test_failures_write_nothing_and_say_why():
    with pytest.raises(ToolError, match="fixes the batch size"):
        OnnxExporter().export(Forward(lambda x: x.reshape(2, 2, 2)), "a.onnx", (2, 4))
    with pytest.raises(ToolError, match=r"test_export\.py:\d+"):
        OnnxExporter().export(Forward(lambda x: x if x.sum() > 0 else -x), "a.onnx", (2, 4))
    with pytest.raises(CheckFailedError, match="does not match PyTorch"):
        OnnxExporter().export(Forward(lambda x: x + np.random.rand() + np.random.rand()), "a.onnx", (2, 4))
    with pytest.raises(InputError, match="does not run on the example"):
        OnnxExporter().export(nn.Linear(4, 2), "a.onnx", (1, 5))
    assert not list(Path().iterdir())


def test_a_text_classifier_from_a_folder(mgym):
    folder = checkpoints.save("bert", dtype=torch.bfloat16)
    checkpoints.add_tokenizer(folder)
    result = mgym("export", folder, "--json").json
    assert (result["output"], result["opset"], result["task"]) == ("model.onnx", 17, "text-classification")
    assert [each["name"] for each in result["inputs"]] == ["input_ids", "attention_mask", "token_type_ids"]
    assert result["outputs"] == [{"name": "logits", "dtype": "float32", "shape": ["batch", 2]}]
    recorded = mgym("inspect", "model.onnx", "--json").json["export"]
    assert recorded["axis_limits"]["sequence"] == {"min": 1, "max": 160, "default": 128, "default_max": None}
    assert [recorded["value_ranges"][name]["high"] for name in ("input_ids", "token_type_ids")] == [99, 1]
    assert Path(recorded["processor"], "tokenizer.json").exists()
    assert "at most 160" in mgym("build", "model.onnx", "--seq-len", 161, code=2).stderr
    assert str(Path(torch.__file__).parent.parent).encode() not in Path("model.onnx").read_bytes()


def test_a_new_head_is_named_and_seeded(mgym):
    folder = checkpoints.save("bert", model_class="BertForMaskedLM")
    flags = ("--task", "text-classification", "--no-dynamic-seq", "--no-dynamic-batch", "--seq-len", 16)
    for name in ("a.onnx", "b.onnx"):
        outcome = mgym("export", "--model", folder, "-o", name, *flags, "--json")
        assert "classifier.weight" in outcome.stderr
    assert outcome.json["inputs"][0]["shape"] == [1, 16]
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


def test_a_sentence_encoder_gives_its_pooled_normalized_vector():
    folder = checkpoints.save("st", model_class="BertForMaskedLM")
    checkpoints.add_pooling(folder, "pooling_mode_mean_tokens")
    result = OnnxExporter.from_huggingface(folder)
    assert result.new_weights == ()
    ids, mask = i64([[2, 5, 6, 3], [2, 7, 0, 0]]), i64([[1, 1, 1, 1], [1, 1, 0, 0]])
    actual = run_exact(result, input_ids=ids, attention_mask=mask, token_type_ids=0 * ids)["sentence_embedding"]
    mean = transformers.AutoModel.from_pretrained(folder)(torch.tensor(ids[1:, :2]))[0][0].mean(0).detach()
    np.testing.assert_allclose(actual[1], mean / mean.norm(), atol=1e-5)


@pytest.mark.parametrize("architecture", ["roberta", "distilbert", "llama", "vit", "resnet"])
def test_export_build_and_check_with_no_flags(architecture):
    result = OnnxExporter.from_huggingface(checkpoints.save("source", architecture))
    if architecture == "roberta":
        assert result.metadata.axis_limits["sequence"].max == 158
    assert ("token_type_ids" in shapes(result.inputs)) == (architecture == "roberta")
    assert verify(result, TensorRTBuilder().build(result), no_engine=True).passed


def test_models_that_cannot_be_had(mgym):
    assert "does not exist" in mgym("export", "./absent", code=2).stderr
    Path("folder").mkdir()
    assert "no config.json" in mgym("export", "folder", code=2).stderr
    assert "text-classification" in mgym("export", "folder", "--task", "text-clasification", code=2).stderr
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}
    Path("folder/config.json").write_text(json.dumps(config))
    Path("folder/code.py").write_text("open('ran', 'w')")
    assert "--trust-remote-code" in mgym("export", "folder", code=2).stderr
    assert not Path("ran").exists()


def test_float_examples_that_must_be_positive_stay_so():
    result = OnnxExporter().export(Forward(torch.log), "a.onnx", dummy_inputs=np.abs(normal(1, 3, 8, 8)) + 0.1)
    assert verify(result, no_engine=True).passed


@pytest.mark.hub
def test_an_unknown_hub_model(mgym):
    assert "Check the spelling" in mgym("export", "sentence-transformers/all-MiniLM-L6-v0", code=2).stderr


def test_against_adds_pytorch_as_the_first_stage(mgym):
    mgym("export", checkpoints.save("bert"))
    flags = ("--no-engine", "--max-batch", 4, "--json")
    stages = mgym("verify", "model.onnx", "--against", "bert", *flags).json["stages"]
    assert [stage["name"] for stage in stages] == ["source", "graph"]
    changed = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
    changed.classifier.weight.data *= 1.05
    changed.save_pretrained("changed")
    assert mgym("verify", "model.onnx", "--against", "changed", *flags, code=1).json["blame"] == ["export"]
    assert verify("model.onnx", no_engine=True, against=changed).blame == ("export",)


def test_a_recurrent_layers_output_has_a_dynamic_length():
    result = OnnxExporter().export(nn.GRU(8, 8, batch_first=True), "a.onnx", (1, 10, 8))
    assert result.outputs[0].shape == ("batch", "sequence", 8)
