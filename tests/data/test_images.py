import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

from modelgym_cli import DataOptions, InputError
from modelgym_cli.data.images import ImageReader
from modelgym_cli.data.processor import Processor
from modelgym_cli.tensors.signature import Signature, TensorSpec
from tests.data.reading import read
from tests.support import graphs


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


def save_processor(settings, name="preprocessor_config.json"):
    Path("processor").mkdir(exist_ok=True)
    Path("processor", name).write_text(json.dumps(settings))


def reader_for(*inputs, ranges=None):
    return ImageReader(Signature(inputs=inputs, outputs=()), DataOptions(), Processor(["processor"]), ranges or {})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"image_processor_type": "MyImageProcessor"}, "MyImageProcessor"),
        ({"image_processor_type": "DonutImageProcessor", "do_align_long_axis": True}, "do_align_long_axis=true"),
        ({"image_processor_type": "ViTImageProcessor", "sharpen": 2}, "sharpen=2"),
        ({"image_processor_type": "ViTImageProcessor", "size": {"min_pixels": 9}}, "size="),
        ({"image_processor_type": "ViTImageProcessor", "size": -3}, "size=-3"),
        ({"image_processor_type": "ViTImageProcessor", "image_mean": "grey"}, "image_mean"),
        ({"data_config": {"crop_mode": "corner"}}, "crop_mode"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(settings, named):
    save_processor(settings)
    with pytest.raises(InputError, match=named):
        reader_for(TensorSpec("x", "float32", ("batch", 3, 32, 32)))


def test_settings_nested_in_processor_config_and_a_size_that_the_model_cannot_take(caplog):
    settings = {"image_processor_type": "ViTImageProcessor", "size": 64, "image_mean": 0, "image_std": 0.2}
    save_processor({"image_processor": settings}, "processor_config.json")
    Image.new("RGB", (40, 50), (51, 51, 51)).save("a.png")
    np.testing.assert_allclose(read(graphs.convnet("m.onnx"), "a.png", processor="processor")["image"], 1, atol=1e-6)
    assert "64x64, which the model does not take, so it gets 32x32" in caplog.text


def test_a_file_that_names_no_type_is_read_as_before():
    save_processor({"size": 36, "do_center_crop": True, "crop_size": 32, "image_mean": [0.5] * 3, "image_std": [0.5]})
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8))
    reader = reader_for(TensorSpec("x", "float32", ("batch", 32, 32, 3)))
    expected = np.asarray(image.resize((54, 36), Image.BILINEAR))[2:34, 11:43] / 127.5 - 1
    np.testing.assert_allclose(reader.stack([reader.prepare(image)])["x"][0], expected, atol=1e-6)


def test_uint8_pixels_stay_rgb_in_every_form_of_an_image():
    save_processor({"image_processor_type": "MobileViTImageProcessor", "size": 8, "crop_size": 8})
    image = Image.new("RGB", (20, 10), (1, 2, 3))
    image.save("a.png")
    reader = reader_for(TensorSpec("x", "uint8", ("batch", 8, 8, 3)))
    forms = [Path("a.png"), Path("a.png").read_bytes(), image, np.asarray(image)]
    pixels = reader.stack([reader.prepare(form) for form in forms])["x"]
    assert pixels.dtype == np.uint8
    assert np.array_equal(pixels, np.broadcast_to([1, 2, 3], (4, 8, 8, 3)))
    for bad in (b"text", np.zeros((3, 8, 8), np.float32), Image.new("RGB", (1, 2_000_000))):
        with pytest.raises(InputError):
            reader.prepare(bad)


def test_a_pixel_mask_covers_the_image_and_not_its_padding():
    size = {"max_height": 8, "max_width": 8}
    save_processor({"image_processor_type": "DetrImageProcessor", "size": size, "pad_size": 8})
    inputs = TensorSpec("x", "float32", ("batch", 3, 8, 8)), TensorSpec("pixel_mask", "int64", ("batch", 4, 4))
    reader = reader_for(*inputs)
    feed = reader.stack([reader.prepare(Image.new("RGB", (20, 10)))])
    assert feed["pixel_mask"][0].tolist() == [[1] * 4] * 2 + [[0] * 4] * 2
    assert feed["x"][:, :, :4].all()
    assert not feed["x"][:, :, 4:].any()
