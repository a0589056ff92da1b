"""`build --uint8-images` and `--io-dtype fp16`, and what other commands make of such an engine."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modelgym_cli import DataOptions, Engine, InputError, Pipeline, ShapeSettings, TensorRTBuilder, tune
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.formats.manifest import read_manifest
from modelgym_cli.graph.precision import io_types
from modelgym_cli.graph.source import Source
from modelgym_cli.rewriting import recipe
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.settings.io import IoSettings
from modelgym_cli.tuning import candidates
from tests.support.graphs import convnet, f32, mlp, normal, write
from tests.support.text_encoders import HEADS, WIDTH, text_encoder

MEAN, STD = f32([0.485, 0.456, 0.406]), f32([0.229, 0.224, 0.225])
BOTH = ("--uint8-images", "--io-dtype=fp16")
UNIT = ("--mean=0", "--std=1")


def save_processor(**settings):
    stated = {"do_resize": True, "size": {"height": 32, "width": 32}, "do_rescale": True, "do_normalize": True}
    stated |= {"image_mean": MEAN.tolist(), "image_std": STD.tolist()}
    Path("preprocessor_config.json").write_text(json.dumps(stated | settings))


def pixels(count=4, channels=3):
    return np.random.default_rng(0).integers(0, 256, (count, 32, 32, channels), np.uint8)


def normalized(images):
    return ((images / np.float32(255) - MEAN) / STD).transpose(0, 3, 1, 2)


def save_images():
    Path("images").mkdir()
    for number, image in enumerate(pixels()):
        Image.fromarray(image).save(f"images/{number}.png")


@pytest.fixture
def classifier():
    save_processor()
    return convnet("m.onnx")


def identity(shape="batch, 3, 32, 32", dtype="float"):
    return write("m.onnx", f"g ({dtype}[{shape}] image) => ({dtype}[{shape}] y) {{ y = Neg(image) }}")


def scaled_by(factor):
    return write("m.onnx", "g (float[batch, 4] x) => (float[batch, 4] y) { y = Mul(x, k) }", k=f32(factor))


def saved_graph():
    return CpuModel.rounded(Source.open("saved.onnx").model)


def test_the_graph_normalizes_as_the_processor_does(mgym):
    save_processor()
    built = mgym("build", identity(), "--uint8-images", "--precision=fp32", "--save-onnx=saved.onnx", "--json").json
    assert built["inputs"] == [{"name": "image", "dtype": "uint8", "shape": ["batch", 32, 32, 3]}]
    assert built["profiles"][0]["image"]["max"] == [32, 32, 32, 3]
    assert [node.op_type for node in Source.open("saved.onnx").model.graph][:4] == ["Cast", "Transpose", "Mul", "Add"]
    np.testing.assert_allclose(-saved_graph().run({"image": pixels()})["y"], normalized(pixels()), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype", "flags", "channels", "to_source"),
    [
        ("batch, 32, 32, 3", "float", [], 3, lambda images: images),
        ("batch, 1, 32, 32", "float16", [], 1, lambda images: images.transpose(0, 3, 1, 2)),
        (
            "batch, c, h, w",
            "float",
            ["--dim=c=3", "--dim=h=8:32:40", "--dim=w=32"],
            3,
            lambda x: x.transpose(0, 3, 1, 2),
        ),
    ],
)
def test_other_layouts(mgym, shape, dtype, flags, channels, to_source):
    words = ("--uint8-images", *UNIT, *flags, "--save-onnx=saved.onnx", "--verify", "--no-engine")
    mgym("build", identity(shape, dtype), *words)
    images = pixels(channels=channels)
    np.testing.assert_allclose(-saved_graph().run({"image": images})["y"], to_source(images) / 255, atol=5e-4)


def test_a_model_that_takes_bgr_is_still_given_rgb(mgym):
    save_processor(do_normalize=False, do_flip_channel_order=True)
    mgym("build", identity(), "--uint8-images", "--precision=fp32", "--save-onnx=saved.onnx", "--verify", "--no-engine")
    wanted = pixels()[..., ::-1].transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(-saved_graph().run({"image": pixels()})["y"], wanted, atol=1e-6)


def test_a_timm_config_says_how_to_normalize(mgym):
    stated = {
        "input_size": [3, 32, 32],
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
        "interpolation": "bicubic",
        "crop_pct": 1,
    }
    Path("config.json").write_text(json.dumps({"pretrained_cfg": stated}))
    assert mgym("build", identity(), "--uint8-images", "--json").json["io"]["image"]["offset"] == [-2, -2, -2]


def test_the_stem_is_still_folded_and_no_accuracy_is_lost(mgym):
    save_processor()
    text = """g (float[batch, 3, 32, 32] image) => (float[batch, 8, 16, 16] y) {
        y = Conv<pads = [3, 3, 3, 3], strides = [2, 2]>(image, w) }"""
    model = write("m.onnx", text, w=normal(8, 3, 7, 7, scale=0.1))
    exact = CpuModel.exact(Source.open(model).model).run({"image": normalized(pixels())})["y"]
    errors = []
    for flags, image in (([], normalized(pixels())), (BOTH, pixels())):
        report = mgym("build", model, *flags, "--save-onnx=saved.onnx", "--json").json["precision_report"]
        assert [(each["name"], each["applied"]) for each in report["rewrites"]] == [("folded-stem", 1)]
        errors.append(np.linalg.norm(saved_graph().run({"image": image})["y"] - exact))
    assert errors[1] == pytest.approx(errors[0], rel=0.01)


def test_every_kind_of_data_verifies_and_other_commands_see_the_engine(mgym, classifier):
    built = mgym("build", classifier, *BOTH, "--pin=batch=2", "--json").json
    assert built["outputs"][0]["dtype"] == "float16"
    assert built["profiles"][1]["image"]["min"] == [2, 32, 32, 3]
    save_images()
    np.savez("floats.npz", image=normalized(pixels()))
    np.savez("pixels.npz", image=pixels())
    np.savez("noise.npz", image=normal(4, 3, 32, 32))
    errors = {}
    for data in ("images", "floats.npz", "pixels.npz", "noise.npz"):
        result = mgym("verify", classifier, "m.engine", "--no-engine", "--data", data, "--json").json
        assert [stage["name"] for stage in result["stages"]] == ["normalization", "graph"]
        assert any("8-bit pixels" in note for note in result["notes"]) == (data == "noise.npz")
        errors[data] = result["stages"][1]["outputs"][0]["relative_l2"]
    assert errors["images"] == errors["floats.npz"] == errors["pixels.npz"]

    assert mgym("inspect", "m.engine", "--json").json["io"] == built["io"]
    assert "Normalizes" in mgym("inspect", "m.engine").stdout
    mgym("package", "m.engine", "--triton=repository")
    assert "TYPE_UINT8\n  dims: [32, 32, 3]" in Path("repository/m/config.pbtxt").read_text()
    assert "has no such input" in mgym("verify", mlp("other.onnx"), "m.engine", "--no-engine", code=2).stderr


def test_a_table_of_the_source_gives_the_same_int8_graph(mgym, classifier):
    save_images()
    mgym("calibrate", classifier, "--data=images", "-o", "table.cache")
    results = []
    for flags, image in (([], normalized(pixels())), (BOTH, pixels())):
        words = ("--int8", "--calib-table=table.cache", *flags, "--save-onnx=saved.onnx", "--verify", "--no-engine")
        report = mgym("build", classifier, *words, "--json").json["precision_report"]
        results.append((report["quantization"], saved_graph().run({"image": image})["logits"]))
    assert results[0][0] == results[1][0]
    np.testing.assert_allclose(results[0][1], results[1][1], atol=2e-3)


def test_calibration_normalizes_arrays_of_pixels(mgym):
    text = "g (float[batch, 32, 32, 3] image) => (float[batch, 32, 32, 3] y) { y = Mul(image, k) }"
    np.savez("pixels.npz", image=pixels())
    words = ("build", write("m.onnx", text, k=f32(1e5)), *BOTH, *UNIT, "--calib-data=pixels.npz")
    refusal = mgym(*words, code=2).stderr
    assert "'y' reaches 100000 " in refusal
    assert "no effect" not in refusal


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_other_precisions(mgym, classifier, precision):
    mgym("build", classifier, *BOTH, f"--precision={precision}", "--no-tf32", "--verify", "--no-engine")


def test_a_packed_engine_gives_fp16(mgym):
    model = text_encoder(head=HEADS["mean"], outputs=f", float[batch, sequence, {WIDTH}] h")
    mgym("build", model, "--pack", "--seq-len=32", "--max-batch=1", "--io-dtype=fp16", "--verify", "--no-engine")
    manifest = read_manifest(Path("m.engine"))
    assert {spec.dtype for spec in (*manifest.outputs, *manifest.packing.outputs)} == {"float16"}


@pytest.mark.parametrize("fault", [{"is_bgr": True}, {"offset": tuple((-(MEAN + 0.002) / STD).tolist())}])
def test_a_wrong_normalization_fails(mgym, classifier, monkeypatch, fault):
    mgym("build", classifier, "--uint8-images")

    def verify():
        result = mgym("verify", classifier, "m.engine", "--no-engine", "--locate", "--json", code=1).json
        assert result["blame"] == ["normalization"]

    with monkeypatch.context() as patch:
        right = io_types._take_pixels
        patch.setattr(
            io_types, "_take_pixels", lambda editor, value, image: right(editor, value, replace(image, **fault))
        )
        verify()
    record = json.loads(Path("m.engine.json").read_text())
    record["io"]["image"] |= fault
    Path("m.engine.json").write_text(json.dumps(record))
    verify()


def test_a_changed_mean_is_neither_skipped_nor_passed(mgym, classifier):
    mgym("build", classifier, "--uint8-images")
    assert mgym("build", classifier, "--uint8-images", "--skip-unchanged", "--json").json["skipped"]
    assert not mgym("build", classifier, "--uint8-images", *UNIT, "--skip-unchanged", "--json").json["skipped"]
    assert "--mean and --std" in mgym("verify", classifier, "m.engine", "--no-engine", code=1).stdout
    mgym("verify", classifier, "m.engine", "--no-engine", *UNIT)


def test_an_output_that_overflows_fp16_does_not_pass(mgym):
    words = ("build", scaled_by(6e4), "--precision=fp32", "--io-dtype=fp16")
    assert "without --io-dtype" in mgym(*words, "--verify", "--no-engine", "--json", code=1).json["verify"]["advice"][0]
    np.savez("data.npz", x=np.full((2, 4), 2, np.float32))
    refusal = mgym("build", "m.onnx", "--io-dtype=fp16", "--calib-data=data.npz", code=2).stderr
    assert "'y' reaches 120000" in refusal


def test_locate_finds_a_node_behind_the_normalization(mgym):
    text = """g (float[batch, 3, 32, 32] image) => (float[batch, 3, 32, 32] y) {
        a = Conv(image, small)  b = Relu(a)  c = Conv(b, large)  y = Conv(c, small) }"""
    eye = np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1)
    mgym("build", write("m.onnx", text, small=eye / 10, large=eye * 1e4), *BOTH, "--mean=2", "--std=1.5")
    result = mgym("verify", "m.onnx", "m.engine", "--no-engine", "--locate", "--json", code=1).json
    assert (result["location"]["node"], result["location"]["mends"]) == ("node_c", True)


def two_images():
    return write("m.onnx", "g (float[1, 3, 8, 8] a, float[1, 3, 8, 8] b) => (float[1, 3, 8, 8] y) { y = Add(a, b) }")


def takes_uint8():
    return write("m.onnx", "g (uint8[1, 8, 8, 3] a) => (float[1, 8, 8, 3] y) { y = Cast<to = 1>(a) }")


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (lambda: mlp("m.onnx"), UNIT, "needs an image input"),
        (identity, [], "has no image processor"),
        (lambda: identity("1, 1, 8, 8"), ["--mean=0.4,0.5,0.6", "--std=1"], "number 1"),
        (takes_uint8, UNIT, "is uint8 already"),
        (two_images, UNIT, "cannot tell which"),
        (identity, ["--io-dtype=int8"], "Give fp16"),
    ],
)
def test_bad_uses(mgym, model, flags, message):
    assert message in mgym("build", model(), "--uint8-images", *flags, code=2).stderr
    assert not Path("m.engine").exists()


def test_the_builder_and_its_spec():
    spec = TensorRTBuilder(uint8_images=True, io_dtype="Float16").spec
    assert spec.io == IoSettings(uint8_images=True, io_dtype="fp16")
    assert BuildSpec.from_json(spec.to_json()) == spec
    assert set(BOTH) <= set(spec.to_flags())


@pytest.mark.gpu
def test_an_engine_takes_pixels(mgym, classifier):
    result = mgym("build", classifier, *BOTH, "--pin=auto", "--max-batch=4", "--verify", "--json").json
    assert result["verify"]["engine_ran"]
    wanted = CpuModel.exact(Source.open(classifier).model).run({"image": normalized(pixels(3))})["logits"]
    with Engine("m.engine") as engine:
        logits = engine.run({"image": pixels(3)})["logits"]
    assert logits.dtype == np.float16
    np.testing.assert_allclose(logits, wanted, atol=0.02)

    save_images()
    with Pipeline("m.engine", task="raw") as pipeline:
        answers = pipeline(sorted(Path("images").iterdir())[:3])
    np.testing.assert_allclose([answer["logits"] for answer in answers], wanted, atol=0.02)

    np.savez("pixels.npz", image=pixels())
    for data in ([], ["--data=pixels.npz"]):
        timings = mgym("bench", classifier, "--runs=2", "--batch-sizes=4", *data, "--json").json["timings"]
        assert {timing["backend"] for timing in timings} == {"trt", "onnx"}
    Path("m.engine.json").unlink()
    assert "put its manifest beside it" in mgym("verify", classifier, code=2).stderr


@pytest.mark.parametrize("flags", [["--no-engine"], pytest.param([], marks=pytest.mark.gpu)], ids=["graph", "engine"])
def test_eval_scores_images_and_the_sources_arrays(mgym, classifier, flags):
    Path("config.json").write_text(json.dumps({"id2label": {number: f"c{number}" for number in range(10)}}))
    mgym("build", classifier, *BOTH, "--max-batch=2")
    labels = CpuModel.exact(Source.open(classifier).model).run({"image": normalized(pixels())})["logits"].argmax(1)
    np.savez("floats.npz", image=normalized(pixels()), label=labels)
    for number, (image, label) in enumerate(zip(pixels(), labels, strict=True)):
        Path(f"images/c{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/c{label}/{number}.png")
    for data in ("images", "floats.npz"):
        words = ("eval", classifier, "m.engine", *flags, "--task=image-classification", f"--data={data}", "--json")
        result = mgym(*words).json
        assert (result["source"], result["candidate"]) == (1, 1)


@pytest.mark.gpu
def test_an_engine_with_another_mean_than_its_manifest_fails(mgym, classifier, monkeypatch):
    def swapping_channels(model, io):
        io_types.set_io_types(model, replace(io, image=replace(io.image, is_bgr=True, offset=(0, 0, 0))))

    with monkeypatch.context() as patch:
        patch.setattr(recipe, "set_io_types", swapping_channels)
        mgym("build", classifier, "--uint8-images", "--max-batch=2")
    assert mgym("verify", classifier, "--json", code=1).json["blame"] == ["engine"]


@pytest.mark.gpu
def test_only_an_engine_built_for_fp16_rounds_its_inputs(caplog):
    values = f32([[0.1, 0.2, 0.3, 0.4]])
    with Engine(TensorRTBuilder("fp32", io_dtype="fp16").build_plan(scaled_by(1000))) as engine:
        np.testing.assert_allclose(engine.run({"x": values})["y"], values * 1000, rtol=1e-3)
        assert "overflows" not in caplog.text
        for _ in range(2):
            engine.run({"x": values * -1000})
        assert caplog.text.count("overflows") == 1
        with pytest.raises(InputError, match="ends at 65504"):
            engine.run({"x": values * 1e6})
    of_fp16_file = TensorRTBuilder().build_plan(identity("1, 4", "float16"))
    with Engine(of_fp16_file) as engine, pytest.raises(InputError, match="would change"):
        engine.run({"image": values})


@pytest.mark.gpu
def test_tune_keeps_the_flags(classifier, monkeypatch):
    first_round = candidates.first_round
    monkeypatch.setattr(candidates, "first_round", lambda *given, **more: {"fp16": first_round(*given, **more)["fp16"]})
    options = DataOptions(mean=(0.5,), std=(0.25,))
    shapes = ShapeSettings(min_batch=2, opt_batch=2, max_batch=2)
    result = tune(classifier, "best.engine", data_options=options, shapes=shapes, uint8_images=True, io_dtype="fp16")
    manifest = read_manifest(result.engine)
    assert manifest.io.image.offset == (-2, -2, -2)
    assert manifest.processor.find(result.engine)
    assert {*BOTH, "--mean=0.5"} <= set(result.command.split())
