"""Each kind of model and source, from export to a checked graph."""

import os
import subprocess
import sys
import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from modelgym_cli import OnnxExporter, verify
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from tests.support import checkpoints
from tests.support.graphs import run_exact

FACTORY = """import torch
from helper import WIDTH
def make():
    return torch.nn.Linear(WIDTH, 3), torch.ones(1, WIDTH)
def broken():
    raise KeyError("no such checkpoint")
def bare():
    return torch.nn.ReLU()
"""


def names(specs):
    return [spec["name"] for spec in specs]


def greedy(path, prompt, steps, **others):
    """The loop in docs/exporting.md."""
    source = Source.open(path)
    specs, model = source.signature.inputs, CpuModel.exact(source.model)
    past = {s.name: np.zeros((len(prompt), s.axes[1], 0, s.axes[3])) for s in specs if s.name.startswith("past")}
    ids, mask, made = prompt, others.pop("attention_mask", np.ones_like(prompt)), []
    for _ in range(steps):
        outputs = model.run({"input_ids": ids, "attention_mask": mask, **past, **others})
        past = {name: outputs[name.replace("past_key_values", "present")] for name in past}
        ids = outputs["logits"][:, -1:].argmax(-1)
        mask = np.concatenate([mask, np.ones_like(ids)], 1)
        made.append(ids)
    return np.concatenate(made, 1)


def generated(model, steps, **inputs):
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(**tensors, max_new_tokens=steps, **options)[:, -steps:].numpy()


@pytest.mark.parametrize("architecture", ["gpt2", pytest.param("llama", marks=pytest.mark.slow)])
def test_greedy_decoding_through_the_cache_with_left_padding(mgym, architecture):
    mgym("export", folder := checkpoints.save("source", architecture), "--with-cache")
    ids, mask = np.array([[5, 9, 7, 3], [0, 0, 8, 4]]), np.array([[1, 1, 1, 1], [0, 0, 1, 1]])
    expected = generated(
        transformers.AutoModelForCausalLM.from_pretrained(folder), 12, input_ids=ids, attention_mask=mask
    )
    np.testing.assert_array_equal(greedy("model.onnx", ids, 12, attention_mask=mask), expected)
    prompt, step = mgym("build", "model.onnx", "--seq-len", 40, "--json").json["profiles"]
    assert [prompt["attention_mask"][end][1] for end in ("min", "max")] == [1, 80]
    assert (step["input_ids"]["max"][1], step["attention_mask"]["max"][1]) == (1, 41)
    assert verify("model.onnx", "model.engine", no_engine=True, against=folder)
    assert "at most" in mgym("build", "model.onnx", "--dim", "past_sequence=0:8:1000", code=2).stderr


@pytest.mark.hub
@pytest.mark.slow
def test_distilgpt2_gives_the_same_20_tokens():
    name = "distilbert/distilgpt2"
    ids = transformers.AutoTokenizer.from_pretrained(name)(["The tower in Paris is"], return_tensors="np").input_ids
    expected = generated(transformers.AutoModelForCausalLM.from_pretrained(name), 20, input_ids=ids)
    np.testing.assert_array_equal(greedy(OnnxExporter.from_huggingface(name, with_cache=True), ids, 20), expected)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_embeddings_match_sentence_transformers(name, record_property):
    peer = pytest.importorskip("sentence_transformers").SentenceTransformer(
        f"sentence-transformers/{name}", device="cpu"
    )
    texts = ["Short.", "A much longer sentence, which leaves the first one mostly padding in this batch."]
    model = OnnxExporter.from_huggingface(f"sentence-transformers/{name}")
    ours = run_exact(model, **peer.tokenizer(texts, padding=True, return_tensors="np"))["sentence_embedding"]
    record_property("cosine", cosine := (ours * peer.encode(texts)).sum(1).min())
    assert cosine >= 0.9999


def test_an_encoder_decoder_gives_two_files_that_generate_together(mgym):
    parts = mgym("export", folder := checkpoints.save("source", "t5"), "--with-cache", "--json").json["parts"]
    assert [part["output"] for part in parts] == ["model.encoder.onnx", "model.decoder.onnx"]
    ids, mask = np.array([[5, 9, 7, 0]]), np.array([[1, 1, 1, 0]])
    states = run_exact("model.encoder.onnx", input_ids=ids, attention_mask=mask)["last_hidden_state"]
    made = greedy("model.decoder.onnx", np.array([[0]]), 6, encoder_hidden_states=states, encoder_attention_mask=mask)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    model.generation_config.decoder_start_token_id = 0
    np.testing.assert_array_equal(made, generated(model, 6, input_ids=ids, attention_mask=mask))
    for part in parts:
        assert verify(part["output"], mgym("build", part["output"], "--json").json["engine"], no_engine=True)


@pytest.mark.parametrize("architecture", ["wav2vec2", "whisper"])
def test_a_speech_model_takes_wav_files_from_its_saved_processor(mgym, architecture):
    folder = checkpoints.save("source", architecture)
    flags = ["--component", "encoder"] if architecture == "whisper" else []
    if not flags:
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    assert "no trained weights" not in mgym("export", folder, *flags).stderr
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(6000) / 5)).astype("<i2").tobytes())
    assert mgym("verify", "model.onnx", "--no-engine", "--data", "a.wav", "--json").json["samples"] == 1


def test_one_tower_of_a_multimodal_model(mgym):
    folder = checkpoints.save("llava", "llava")
    assert "--component vision" in mgym("export", folder, code=2).stderr
    assert "vision_tower" in mgym("export", folder, "--component", "ears", code=2).stderr
    assert names(mgym("export", folder, "--component", "vision", "--json").json["inputs"]) == ["pixel_values"]
    assert verify("model.onnx", no_engine=True, against=folder)


def test_clip_pairs_any_number_of_images_with_any_number_of_texts(mgym):
    found = mgym("export", checkpoints.save("clip", "clip"), "--json").json
    assert found["outputs"][0] == {"name": "logits_per_image", "dtype": "float32", "shape": ["batch", "texts"]}
    assert names(mgym("export", "clip", "--component", "text", "--json").json["outputs"]) == ["text_embeds"]


def test_a_dynamic_image_size_builds_with_no_flags(mgym):
    found = mgym("export", checkpoints.save("vit", "vit"), "--dynamic-image-size", "--json").json
    assert found["inputs"][0]["shape"] == ["batch", 3, "height", "width"]
    bounds = mgym("build", "model.onnx", "--json").json["profiles"][0]["pixel_values"]
    assert [bounds[end][2] for end in ("min", "opt", "max")] == [32, 64, 128]
    assert verify("model.onnx", "model.engine", no_engine=True, against="vit")
    assert "no image" in mgym("export", checkpoints.save("bert"), "--dynamic-image-size", code=2).stderr
    assert "for decoders" in mgym("export", "bert", "--with-cache", code=2).stderr


def test_a_factory_gives_the_same_bytes_from_any_process(mgym):
    Path("net.py").write_text(FACTORY)
    Path("helper.py").write_text("WIDTH = 8")
    mgym("export", "net.py:make", "-o", "a.onnx")
    command = [sys.executable, "-m", "modelgym_cli", "export", "net.py:make", "-o", "b.onnx"]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONHASHSEED": "7"}, capture_output=True)
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    for source, message in {
        "net.py": "Its functions: make, broken, bare",
        "net.py:mak": "Did you mean 'make'",
        "net.py:broken": "net.py:6 raised KeyError",
        "net.py:bare": "Return (module, example)",
        "gone.py:make": "does not exist",
    }.items():
        assert message in mgym("export", source, code=2).stderr
    assert "also an input" in mgym("export", "net.py:make", "-o", "net.py", code=2).stderr


class Mixer(nn.Module):
    def forward(self, x, *, scale=1.0, bias=None):
        return {"sum": x * scale + (0 if bias is None else bias), "parts": (x.sum(1), x.mean(1))}


def test_a_pt2_archive_keeps_its_dynamic_axes(mgym):
    batch, x = torch.export.Dim("b", max=16), torch.randn(2, 4)
    shapes = {"x": {0: batch}, "scale": None, "bias": {0: batch}}
    torch.export.save(torch.export.export(Mixer(), (x,), {"scale": 3.0, "bias": x + 1}, dynamic_shapes=shapes), "m.pt2")
    assert names(mgym("export", "m.pt2", "--json").json["outputs"]) == ["sum", "parts_0", "parts_1"]
    np.testing.assert_array_equal(run_exact("model.onnx", x=np.ones((5, 4)), bias=np.ones((5, 4)))["sum"], 4)
    assert mgym("build", "model.onnx", "--json").json["profiles"][0]["x"]["max"] == [16, 4]
    Path("m.pt2").write_bytes(Path("m.pt2").read_bytes()[:900])
    assert "cut short" in mgym("export", "m.pt2", code=2).stderr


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
    assert [spec.name for spec in (*result.inputs, *result.outputs)] == ["levels_0", "levels_1", "total"]
    assert module.training
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["bart", "yolos", "captioner"])
def test_other_kinds(mgym, architecture):
    found = mgym("export", checkpoints.save("source", architecture), "--json").json
    for part in found["parts"] or [found]:
        assert verify(part["output"], mgym("build", part["output"], "--json").json["engine"], no_engine=True)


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


@pytest.mark.slow
def test_a_cache_with_one_token_a_step(mgym):
    mgym("export", checkpoints.save("source", "gpt2"), "--with-cache", "--no-dynamic-seq", "--seq-len", 1)
    assert verify("model.onnx", mgym("build", "model.onnx", "--json").json["engine"], no_engine=True)
