import wave

import numpy as np
import pytest
import transformers

from modelgym_cli import verify
from tests.support import checkpoints


@pytest.mark.parametrize("architecture", ["wav2vec2", "whisper"])
def test_a_speech_model_takes_wav_files_from_its_saved_processor(mgym, architecture):
    folder = checkpoints.save("source", architecture)
    flags = ["--component", "encoder"] if architecture == "whisper" else []
    if architecture == "wav2vec2":
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    assert "no trained weights" not in mgym("export", folder, *flags).stderr
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(6000) / 5)).astype("<i2").tobytes())
    assert mgym("verify", "model.onnx", "--no-engine", "--data", "a.wav", "--json").json["samples"] == 1


def test_a_dynamic_image_size_builds_with_no_flags(mgym):
    result = mgym("export", checkpoints.save("vit", "vit"), "--dynamic-image-size", "--json").json
    assert result["inputs"][0]["shape"] == ["batch", 3, "height", "width"]
    bounds = mgym("build", "model.onnx", "--json").json["profiles"][0]["pixel_values"]
    assert [bounds[end][2] for end in ("min", "opt", "max")] == [32, 64, 128]
    assert verify("model.onnx", "model.engine", no_engine=True, against="vit").passed


def test_a_dynamic_image_size_needs_an_image(mgym):
    assert "no image" in mgym("export", checkpoints.save("bert"), "--dynamic-image-size", code=2).stderr
