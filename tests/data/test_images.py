from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

from modelgym_cli import InputError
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
