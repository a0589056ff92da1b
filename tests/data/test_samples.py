import json
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
from PIL import Image
from polygraphy.json import save_json

from modelgym_cli import DataOptions, InputError, ShapeSettings
from modelgym_cli.graph.source import Source
from tests.support import checkpoints, graphs
from tests.support.graphs import normal


def read(model, data, fit=None, limit=None, **options):
    feeds = list(Source.open(model).reader(DataOptions(**options), fit).read(data, limit))
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def test_arrays_in_every_container():
    model, x = graphs.mlp("m.onnx"), normal(10, 64)
    np.save("a.npy", x.astype(np.float64))
    np.save("column-major.npy", np.asfortranarray(x))
    np.save("stacked.npy", x.reshape(5, 2, 64))
    np.savez_compressed("b.npz", x=x, labels=np.arange(10))
    np.savez("unnamed.npz", x)
    save_json([{"x": x[:3]}, {"x": x[3:]}], "polygraphy.json")
    for index, row in enumerate(x):
        for folder in ("rows", f"sets/test_data_set_{index}"):
            Path(folder).mkdir(parents=True, exist_ok=True)
        np.save(f"rows/{index}.npy", row)
        onnx.save_tensor(onnx.numpy_helper.from_array(row[None]), f"sets/test_data_set_{index}/input_0.pb")
    Path("rows/README.txt").write_text("not a sample")
    files = ["a.npy", "column-major.npy", "stacked.npy", "b.npz", "unnamed.npz", "polygraphy.json", "rows", "sets"]
    for source in [*files, ({"x": row[None]} for row in x), [x]]:
        np.testing.assert_array_equal(read(model, source)["x"], x, err_msg=str(source))
    assert len(read(model, "a.npy", limit=5)["x"]) == 5


def test_a_fixed_batch_is_filled():
    np.save("a.npy", normal(4, 64))
    assert read(graphs.mlp("m.onnx", batch=3), "a.npy")["x"].shape == (6, 64)


def test_bad_arrays_are_refused_and_nothing_is_unpickled():
    class Payload:
        def __reduce__(self):
            return open, ("unpickled", "w")

    model = graphs.mlp("m.onnx")
    np.save("pickle.npy", np.array([Payload()]))
    np.savez("misnamed.npz", X=normal(1, 64))
    np.save("narrow.npy", normal(2, 63))
    np.save("none.npy", normal(0, 64))
    Path("cut.npy").write_bytes(Path("narrow.npy").read_bytes()[:200])
    Path("data.pkl").write_bytes(b"\x80\x04N.")
    messages = {
        "pickle.npy": "pickled",
        "misnamed.npz": "no input 'X'",
        "narrow.npy": r"takes \[batch, 64\]",
        "none.npy": "no samples",
        "cut.npy": "cut short",
        "data.pkl": "does not read",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            read(model, name)
    assert not Path("unpickled").exists()


@pytest.fixture
def text_model():
    checkpoints.tokenizer().save("tokenizer.json")
    return graphs.encoder("m.onnx")


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.txt", "the café\n\na cat sat".encode(), None),
        ("a.TXT", "the café\r\na cat sat\r\n".encode("utf-16"), None),
        ("a.txt", "the café\ra cat sat".encode("cp1252"), None),
        ("a.jsonl", b'"the caf\\u00e9"\n{"id": 1, "body": "a cat sat"}\n', None),
        ("a.jsonl", '{"q": "the café", "r": "x"}\n{"q": "a cat sat", "r": "y"}'.encode("utf-8-sig"), "q"),
        ("a.csv", 'id,Text\n1,the café\n,\n2,"a cat\nsat"\n'.encode(), None),
        ("a.csv", "Reviews, May\n\nid;body\n1;the café\n2;a cat sat;\n".encode(), "body"),
        ("a.tsv", "body\tlabel\nthe café\t1\na cat sat\t0\n".encode(), "body"),
    ],
)
def test_text_as_people_save_it(text_model, name, content, column):
    Path(name).write_bytes(content)
    feed = read(text_model, name, column=column)
    assert feed["input_ids"].tolist() == [[2, 4, 12, 3, 0], [2, 5, 6, 8, 3]]
    assert feed["attention_mask"].tolist() == [[1, 1, 1, 1, 0], [1] * 5]


def test_pairs_and_truncation(text_model):
    Path("a.csv").write_text("q,r\nthe cat,a dog\n")
    assert read(text_model, "a.csv", column="q,r")["input_ids"].tolist() == [[2, 4, 6, 3, 5, 7, 3]]
    assert read(text_model, "a.csv", ShapeSettings(seq_len=3), column="q")["input_ids"].tolist() == [[2, 4, 3]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "q,r\na,b\n", "Add --column: q, r"),
        ("a.csv", "id,text\n1,the cat, sat\n", "line 2: it has 3 cells"),
        ("a.jsonl", '"a"\n{"q": "a", "r": "b"}', "line 2"),
        ("a.jsonl", '"a"\nthe cat', "line 2, is not JSON"),
        ("a.txt", "\n \n", "no samples"),
    ],
)
def test_ambiguous_text_is_refused(text_model, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(text_model, name)


def test_text_with_no_tokenizer_names_the_flag():
    Path("a.txt").write_text("the cat")
    with pytest.raises(InputError, match="--processor"):
        read(graphs.encoder("m.onnx"), "a.txt")


def test_images_by_mean_and_std_from_class_folders():
    for name, mode in {"cats/a.PNG": "RGBA", "cats/b.png": "L", "dogs/c.bmp": "RGB"}.items():
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 50), (51, 51, 51)).convert(mode).save(Path("images", name))
    Path("images/labels.txt").write_text("cats")
    Path("images/cats/._a.PNG").write_text("a resource fork")
    model = graphs.convnet("m.onnx")
    for scale in (1, 255):
        pixels = read(model, "images", mean=(0, 0.1 * scale, 0.2 * scale), std=(0.5 * scale,))["image"]
        assert pixels.shape == (3, 3, 32, 32)
        np.testing.assert_allclose(pixels[:, :, 7, 7], [[0.4, 0.2, 0]] * 3, atol=1e-6)
    with pytest.raises(InputError, match="--mean and --std"):
        read(model, "images")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViTImageProcessor", {"size": {"height": 32, "width": 32}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.875}),
        ("CLIPImageProcessor", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
def test_images_match_the_models_own_processor(kind, options):
    processor = getattr(transformers, f"{kind}Pil")(**options)
    processor.save_pretrained("processor")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (61, 90, 3), np.uint8))
    image.save("a.png")
    expected = processor(image, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(
        read(graphs.convnet("m.onnx"), "a.png", processor="processor")["image"], expected, atol=1e-5
    )


def write_wav(rate, channels=1):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)
    with wave.open("a.wav", "w") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.repeat(tone * 2**15, channels).astype("<i2").tobytes())
    return tone


def test_audio_is_mixed_down_and_resampled():
    Path("preprocessor_config.json").write_text(json.dumps({"sampling_rate": 16000}))
    model = graphs.write("m.onnx", "g (float[batch, samples] x) => (float[batch, samples] y) { y = Abs(x) }")
    expected = write_wav(16000)
    write_wav(44100, channels=2)
    np.testing.assert_allclose(read(model, "a.wav")["x"][0], expected, atol=1e-3)


def test_audio_through_a_spectrogram_processor():
    extractor = transformers.WhisperFeatureExtractor()
    extractor.save_pretrained(".")
    model = graphs.write("m.onnx", "g (float[n, 80, 3000] x) => (float[n, 80, 3000] y) { y = Abs(x) }")
    expected = extractor(write_wav(16000), sampling_rate=16000, return_tensors="np")["input_features"]
    np.testing.assert_allclose(read(model, "a.wav")["x"], expected, atol=1e-2)
