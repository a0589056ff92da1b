import json
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers

from modelgym_cli import InputError
from tests.data.reading import read
from tests.support import graphs


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)


def write_wav(samples, rate, channels=1):
    with wave.open("a.wav", "w") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.repeat(samples * 2**15, channels).astype("<i2").tobytes())


@pytest.fixture
def waveform_model():
    Path("preprocessor_config.json").write_text(json.dumps({"sampling_rate": 16000}))
    return graphs.write("m.onnx", "g (float[batch, samples] x) => (float[batch, samples] y) { y = Abs(x) }")


def test_16_bit_samples_at_the_models_rate_are_exact(waveform_model):
    samples = np.array([-32768, -1, 0, 1, 12345, 32767]) / 2**15
    write_wav(samples, 16000)
    np.testing.assert_array_equal(read(waveform_model, "a.wav")["x"][0], samples)


def test_audio_is_mixed_down_and_resampled(waveform_model):
    write_wav(tone(44100), 44100, channels=2)
    samples = read(waveform_model, "a.wav")["x"][0]
    # The filter rings where the tone starts and stops abruptly.
    np.testing.assert_allclose(samples, tone(16000), atol=1e-2)
    np.testing.assert_allclose(samples[16:-16], tone(16000)[16:-16], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "subtype", "tolerance"),
    [
        ("a.wav", "PCM_U8", 1e-2),
        ("a.wav", "PCM_24", 1e-6),
        ("a.wav", "FLOAT", 1e-7),
        ("a.flac", "PCM_16", 1e-4),
        ("a.ogg", "VORBIS", 0.1),
        ("a.mp3", "MPEG_LAYER_III", 0.1),
    ],
)
def test_every_format_gives_the_same_sound(waveform_model, name, subtype, tolerance):
    soundfile.write(name, tone(16000), 16000, subtype)
    np.testing.assert_allclose(read(waveform_model, name)["x"][0], tone(16000), atol=tolerance)


def test_a_file_that_is_not_audio_is_refused(waveform_model):
    Path("a.wav").write_text("not a recording")
    with pytest.raises(InputError, match=r"Cannot read a\.wav: Format not recognised"):
        read(waveform_model, "a.wav")


def test_an_empty_recording_is_refused(waveform_model):
    write_wav(np.zeros(0), 16000)
    with pytest.raises(InputError, match="holds no sound"):
        read(waveform_model, "a.wav")


def test_audio_through_a_spectrogram_processor():
    extractor = transformers.WhisperFeatureExtractor()
    extractor.save_pretrained(".")
    model = graphs.write("m.onnx", "g (float[n, 80, 3000] x) => (float[n, 80, 3000] y) { y = Abs(x) }")
    write_wav(tone(16000), 16000)
    expected = extractor(tone(16000), sampling_rate=16000, return_tensors="np")["input_features"]
    np.testing.assert_allclose(read(model, "a.wav")["x"], expected, atol=1e-2)


def test_audio_for_a_decoder_is_sent_to_the_encoder(waveform_model):
    write_wav(tone(16000), 16000)
    graphs.write("d.onnx", "g (int64[batch, sequence] ids) => (int64[batch, sequence] y) { y = Abs(ids) }")
    with pytest.raises(InputError, match="The data is audio, but the model takes tokens") as raised:
        read("d.onnx", "a.wav")
    assert "encoder" in raised.value.hint
