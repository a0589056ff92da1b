from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from modelgym_cli import InputError, OnnxExporter, ShapeProfile, TensorRTBuilder, verify
from tests.export.helpers import Forward, shapes
from tests.support.graphs import i64, normal, run_exact


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.drop = nn.Dropout()
        self.head = nn.Linear(16, 4)

    def forward(self, input_ids, attention_mask=None, ignored=None, scale=1.0):
        hidden = self.drop(self.embed(input_ids)) * scale
        if attention_mask is not None:
            hidden = hidden * attention_mask[..., None]
        return {"logits": self.head(hidden)}


def test_a_batch_1_example_gives_dynamic_named_axes_and_builds():
    net = Tagger().train()
    result = OnnxExporter(opset=17).export(model=net, output_path="out/a.onnx", input_shape=(1, 128))
    assert shapes(result.inputs) == {"input_ids": ("batch", "sequence")}
    assert shapes(result.outputs) == {"logits": ("batch", "sequence", 4)}
    assert net.training
    assert net.drop.training
    assert onnx.load(result.output).opset_import[0].version == 17
    profile = ShapeProfile(input_name="input_ids", min=(1, 32), opt=(8, 128), max=(32, 128))
    built = TensorRTBuilder(precision="fp16", workspace_gb=4.0, profiles=[profile]).build(result, "a.engine")
    assert built.manifest.profiles[0]["input_ids"] == profile


def test_inputs_bind_by_name_and_ignored_ones_are_dropped(caplog):
    net = Tagger().eval()
    ones = torch.ones(1, 8, dtype=torch.long)
    examples = {"ignored": ones, "attention_mask": ones, "scale": 2.0, "input_ids": ones}
    result = OnnxExporter().export(model=net, output_path="a.onnx", dummy_inputs=examples)
    assert set(shapes(result.inputs)) == {"attention_mask", "input_ids"}
    assert "ignores its argument 'ignored'" in caplog.text
    ids = i64([[5, 6, 49]] * 3)
    mask = i64([[1, 1, 0]] * 3)
    expected = net(torch.tensor(ids), torch.tensor(mask), scale=2.0)["logits"].detach()
    np.testing.assert_allclose(run_exact("a.onnx", input_ids=ids, attention_mask=mask)["logits"], expected, atol=1e-5)


def test_an_example_that_the_module_rejects_is_refused():
    with pytest.raises(InputError, match="does not run on the example"):
        OnnxExporter().export(nn.Linear(4, 2), "a.onnx", (1, 5))
    assert not list(Path().iterdir())


def test_a_misspelt_argument_is_refused():
    with pytest.raises(InputError, match="Did you mean 'input_ids'"):
        OnnxExporter().export(Tagger(), "a.onnx", dummy_inputs={"input_id": torch.ones(1, 8)})


def test_float_examples_that_must_be_positive_stay_so():
    result = OnnxExporter().export(Forward(torch.log), "a.onnx", dummy_inputs=np.abs(normal(1, 3, 8, 8)) + 0.1)
    assert verify(result, no_engine=True).passed


@dataclass
class Scores:
    total: torch.Tensor
    absent: torch.Tensor | None = None


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, levels, mode, extra=None):
        return Scores(self.norm(levels[0]) + (levels[1] if mode == "add" else -levels[1]))


def test_tensors_inside_a_list_are_inputs_and_the_module_is_left_as_found():
    module = Nested().half().train()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    example = {"levels": [torch.randn(2, 4), torch.randn(2, 4)], "mode": "add", "extra": None}
    result = OnnxExporter().export(module, "m.onnx", dummy_inputs=example)
    assert [spec.name for spec in result.inputs] == ["levels_0", "levels_1"]
    assert [spec.name for spec in result.outputs] == ["total"]
    assert module.training
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, x, padding_mask, temperature):
        y = self.encoder(x, src_key_padding_mask=padding_mask) / temperature
        return y, y, x


def test_torchs_own_encoder_with_a_lone_number_and_outputs_that_repeat():
    example = (torch.randn(1, 5, 8), torch.tensor([[False] * 4 + [True]]), torch.ones(1))
    result = OnnxExporter().export(Padded(), "m.onnx", dummy_inputs=example)
    assert [spec.shape[0] for spec in result.inputs] == ["batch", "batch", 1]
    assert [spec.name for spec in result.outputs] == ["output_0", "output_1", "output_2"]
