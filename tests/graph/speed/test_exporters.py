"""The whole pipeline, on files that real exporters wrote."""

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from modelgym_cli import OnnxExporter
from tests.graph.speed.checks import optimized
from tests.support import checkpoints, graphs
from tests.support.attention_graphs import tokens
from tests.support.graphs import normal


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
    arguments = tuple(example.values())
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    if exporter == "mgym":
        OnnxExporter().export(module, "m.onnx", dummy_inputs=tokens(1, 9))
    elif exporter == "dynamo":
        torch.onnx.export(module, arguments, "m.onnx", dynamic_shapes=axes, verbose=False)
    else:
        torch.onnx.export(module, arguments, "m.onnx", input_names=[*axes], dynamic_axes=axes, dynamo=False)
    result = optimized("m.onnx", tokens(4, 6), tokens(1, 1))
    assert result.applied.keys() >= {"narrow-masks", "one-token", "attention-scale", "merged-qkv", "qkv-bias"}


def test_a_vision_transformer_loses_its_patch_convolution_and_its_empty_mask():
    OnnxExporter.from_huggingface(checkpoints.save("vit", "vit"), output_path="m.onnx")
    result = optimized("m.onnx", {"pixel_values": normal(3, 3, 64, 64)})
    assert result.applied["patch-embedding"] == 1
    assert {softmax.inputs[0].producer().op_type for softmax in result.nodes("Softmax")} == {"MatMul"}


@pytest.mark.hub
def test_an_optimum_file_is_matched_and_loses_no_accuracy():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    feed = graphs.samples(path, 2)
    applied = optimized(path, feed).applied
    expected = {"gelu": 6, "layer-norm": 13, "merged-qkv": 6, "qkv-bias": 6}
    assert {name: applied[name] for name in expected} == expected
    error, _ = graphs.error_of(path, feed)
    error_without_rewrites, _ = graphs.error_of(path, feed, optimize=False)
    assert error < 1.5 * error_without_rewrites
