import numpy as np
import pytest
import torch
import transformers

from modelgym_cli import OnnxExporter, verify
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from tests.support import checkpoints
from tests.support.graphs import run_exact


def greedy(path, prompt, steps, **others):
    """Return the tokens that the loop in docs/exporting.md generates."""
    source = Source.open(path)
    model = CpuModel.exact(source.model)
    cache_inputs = [spec for spec in source.signature.inputs if spec.name.startswith("past")]
    past = {spec.name: np.zeros((len(prompt), spec.axes[1], 0, spec.axes[3])) for spec in cache_inputs}
    ids = prompt
    mask = others.pop("attention_mask", np.ones_like(prompt))
    tokens = []
    for _ in range(steps):
        outputs = model.run({"input_ids": ids, "attention_mask": mask, **past, **others})
        past = {name: outputs[name.replace("past_key_values", "present")] for name in past}
        ids = outputs["logits"][:, -1:].argmax(-1)
        mask = np.concatenate([mask, np.ones_like(ids)], 1)
        tokens.append(ids)
    return np.concatenate(tokens, 1)


def generated(model, steps, **inputs):
    """Return the tokens that transformers generates."""
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(**tensors, max_new_tokens=steps, **options)[:, -steps:].numpy()


@pytest.mark.parametrize("architecture", ["gpt2", pytest.param("llama", marks=pytest.mark.slow)])
def test_greedy_decoding_through_the_cache_with_left_padding(mgym, architecture):
    folder = checkpoints.save("source", architecture)
    mgym("export", folder, "--with-cache")
    ids = np.array([[5, 9, 7, 3], [0, 0, 8, 4]])
    mask = np.array([[1, 1, 1, 1], [0, 0, 1, 1]])
    expected = generated(
        transformers.AutoModelForCausalLM.from_pretrained(folder), 12, input_ids=ids, attention_mask=mask
    )
    np.testing.assert_array_equal(greedy("model.onnx", ids, 12, attention_mask=mask), expected)
    prompt, step = mgym("build", "model.onnx", "--seq-len", 40, "--json").json["profiles"]
    assert [prompt["attention_mask"][end][1] for end in ("min", "max")] == [1, 80]
    assert step["input_ids"]["max"][1] == 1
    assert step["attention_mask"]["max"][1] == 41
    assert verify("model.onnx", "model.engine", no_engine=True, against=folder).passed
    assert "at most" in mgym("build", "model.onnx", "--dim", "past_sequence=0:8:1000", code=2).stderr


@pytest.mark.hub
@pytest.mark.slow
def test_distilgpt2_gives_the_same_20_tokens():
    name = "distilbert/distilgpt2"
    ids = transformers.AutoTokenizer.from_pretrained(name)(["The tower in Paris is"], return_tensors="np").input_ids
    expected = generated(transformers.AutoModelForCausalLM.from_pretrained(name), 20, input_ids=ids)
    np.testing.assert_array_equal(greedy(OnnxExporter.from_huggingface(name, with_cache=True), ids, 20), expected)


def test_an_encoder_decoder_gives_two_files_that_generate_together(mgym):
    folder = checkpoints.save("source", "t5")
    parts = mgym("export", folder, "--with-cache", "--json").json["parts"]
    assert [part["output"] for part in parts] == ["model.encoder.onnx", "model.decoder.onnx"]
    ids = np.array([[5, 9, 7, 0]])
    mask = np.array([[1, 1, 1, 0]])
    states = run_exact("model.encoder.onnx", input_ids=ids, attention_mask=mask)["last_hidden_state"]
    made = greedy("model.decoder.onnx", np.array([[0]]), 6, encoder_hidden_states=states, encoder_attention_mask=mask)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    model.generation_config.decoder_start_token_id = 0
    np.testing.assert_array_equal(made, generated(model, 6, input_ids=ids, attention_mask=mask))
    for part in parts:
        assert verify(part["output"], mgym("build", part["output"], "--json").json["engine"], no_engine=True).passed


@pytest.mark.slow
def test_a_cache_with_one_token_a_step(mgym):
    mgym("export", checkpoints.save("source", "gpt2"), "--with-cache", "--no-dynamic-seq", "--seq-len", 1)
    assert verify("model.onnx", mgym("build", "model.onnx", "--json").json["engine"], no_engine=True).passed
