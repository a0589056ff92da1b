"""Speech, with a model that spells out the level of every 160 samples."""

import json

import numpy as np
import pytest
import soundfile

from modelgym_cli import InputError, Pipeline
from tests.support import graphs
from tests.support.answering import write_json

TOKENS = "_|ABC"
FRAME = 160


def speller(samples="samples"):
    write_json("preprocessor_config.json", {"sampling_rate": 16_000})
    write_json("config.json", {"architectures": ["Wav2Vec2ForCTC"], "conv_stride": [FRAME]})
    write_json("tokenizer_config.json", {"pad_token": "_"})
    write_json("vocab.json", {token: number for number, token in enumerate(TOKENS)})
    text = f"""speller (float[batch, {samples}] input_values) => (float[batch, frames, 5] logits) {{
        framed = Reshape(input_values, shape)
        level = ReduceMean<axes = [2]>(framed)
        offset = Sub(level, levels)
        distance = Abs(offset)
        logits = Neg(distance)
    }}"""
    return graphs.write("m.onnx", text, shape=graphs.i64([0, -1, FRAME]), levels=graphs.f32(np.arange(5) / 10))


def spoken(frames):
    return np.repeat([TOKENS.index(token) / 10 for token in frames], FRAME)


def test_repeats_and_blanks():
    assert Pipeline(speller())(spoken("|AA_AB||_C_")) == "AAB C"


@pytest.mark.parametrize(("samples", "words"), [("samples", 2000), (25 * FRAME, 40), (25 * FRAME, 1)])
def test_a_long_recording_is_heard_once_and_whole(samples, words):
    with Pipeline(speller(samples)) as transcribe:
        assert transcribe(spoken("ABC|" * words)) == " ".join(["ABC"] * words)
        assert transcribe.truncated == 0


def test_a_cut_is_counted_where_pieces_cannot_be_joined(caplog):
    with Pipeline(speller(25 * FRAME), task="raw") as listen:
        listen([spoken("A" * 26), spoken("A" * 25)])
        assert listen.truncated == 1
    assert "1 of 2 samples were cut to 0.25 s" in caplog.text


def test_integers_are_not_taken_for_a_waveform():
    with pytest.raises(InputError, match="floats from -1 to 1"):
        Pipeline(speller())([np.zeros(FRAME, np.int16)])


def test_a_recording_that_the_model_cannot_run_is_named():
    with pytest.raises(InputError, match="Sample 1: ONNX Runtime cannot run"):
        Pipeline(speller())([spoken("A"), np.zeros(7)])


def test_a_folder(mgym, tmp_path):
    (tmp_path / "speech").mkdir()
    soundfile.write("speech/a.wav", spoken("CAB"), 16_000)
    (tmp_path / "speech/b.wav").write_text("no sound")
    good, bad = map(json.loads, mgym("run", speller(), "--data", "speech", "--keep-going").stdout.splitlines())
    assert good == {"index": 0, "file": "speech/a.wav", "text": "CAB"}
    assert bad["error"].startswith("Cannot read speech/b.wav")
