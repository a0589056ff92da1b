"""Holds mgym's pixels to those of transformers' and timm's own classes."""

import json
import logging
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

from modelgym_cli import DataOptions, InputError
from modelgym_cli.data.images import ImageReader
from modelgym_cli.data.pixels.processor_types import PROCESSOR_TYPES
from modelgym_cli.data.processor import Processor
from modelgym_cli.tensors.signature import Signature, TensorSpec

ANY_SIZE = Signature(inputs=(TensorSpec("pixel_values", "float32", ("batch", 3, "height", "width")),), outputs=())
# These resize in floating point, and have no class on Pillow that does the same.
FLOAT_RESIZES = {"DepthPro", "DINOv3ViT", "Owlv2", "RfDetr"}


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def reader_for(settings, file="preprocessor_config.json"):
    Path(file).write_text(json.dumps(settings))
    return ImageReader(ANY_SIZE, DataOptions(), Processor(["."]), {})


def levels_apart(reader, processor, image):
    """Return the largest difference from the processor's values, in levels of an 8-bit pixel."""
    result = (
        processor(images=image) if "Idefics" not in type(processor).__name__ else {"pixel_values": processor(image)}
    )
    expected = np.asarray(result["pixel_values"][0])
    ours = reader.stack([reader.prepare(image)])["pixel_values"][0]
    if ours.shape != expected.shape:
        return np.inf
    return np.abs(ours - expected).max() / np.max(reader._settings.normalization.scale)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {"size": 32}),
        ("ConvNext", {"size": 32}),
        ("CLIP", {"size": 40, "crop_size": 32}),
        ("DeiT", {"size": 40, "crop_size": 32}),
        ("MobileViT", {"size": 40, "crop_size": 45}),
        ("Levit", {"size": 32, "crop_size": 32}),
        ("PoolFormer", {"size": 32, "crop_size": 32}),
        ("Perceiver", {"size": 28, "crop_size": 32}),
        ("EfficientNet", {"size": 32, "rescale_offset": True, "rescale_factor": 1 / 127.5, "image_std": [0.4] * 3}),
        ("Sam", {"size": {"longest_edge": 48}, "pad_size": {"height": 48, "width": 48}}),
        ("Donut", {"size": [40, 56]}),
        ("Swin2SR", {"pad_size": 10}),
        ("Detr", {"size": 40, "max_size": 50}),
        ("Yolos", {"size": {"shortest_edge": 40, "longest_edge": 80}}),
        ("DPT", {"size": 42, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ],
)
def test_settings_as_checkpoints_save_them(name, settings):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    reader = reader_for({"feature_extractor_type": f"{name}FeatureExtractor", **settings})
    for size in [(90, 61), (61, 90), (50, 50), (23, 31)]:
        assert levels_apart(reader, processor, noise(*size)) < 0.01, size


def classes():
    """Yield the name of each image processor, with the class that resizes with Pillow where there is one."""
    names = {
        name.removesuffix("Pil") for name in dir(transformers) if name.endswith(("ImageProcessor", "ProcessorPil"))
    }
    for name in sorted(names - {"AutoImageProcessor", "BaseImageProcessor", "TimmWrapperImageProcessor"}):
        short = name.removesuffix("ImageProcessor")
        is_on_pillow = short not in FLOAT_RESIZES and hasattr(transformers, f"{name}Pil")
        yield short, getattr(transformers, f"{name}Pil" if is_on_pillow else name)


def tolerance(name, kind):
    if name == "DINOv3ViT":
        return 1.01  # Pillow rounds after each of its two passes, and this class does not round.
    if name in FLOAT_RESIZES:
        return 0.1
    return 0.01 if kind.__name__.endswith("Pil") else 2.01  # torchvision's 8-bit resize has coarser weights.


@pytest.mark.slow
def test_every_class_with_its_defaults_is_equal_or_refused():
    pytest.importorskip("torchvision")
    images = [noise(500, 375), noise(333, 517), noise(1400, 600)]
    counts, different = Counter(), {}
    for name, kind in classes():
        try:
            # The defaults must be right too, so the file names the type alone.
            readers = [reader_for({"image_processor_type": f"{name}ImageProcessor"})]
        except InputError as error:
            assert f"{name}ImageProcessor" in error.message
            assert name not in PROCESSOR_TYPES
            counts["refused"] += 1
            continue
        processor = kind(**({"apply_ocr": False} if "LayoutLM" in name else {}))
        readers.append(reader_for(json.loads(processor.to_json_string())))
        apart = max(levels_apart(reader, processor, image) for reader in readers for image in images)
        if apart > tolerance(name, kind):
            different[name] = apart
        counts["equal"] += 1
    logging.getLogger(__name__).warning("Image processors: %s", dict(counts))
    assert not different
    assert counts["equal"] == len(PROCESSOR_TYPES.keys() - {"TimmWrapper", "Letterbox"})


CHANGES = [
    {"size": 64},
    {"size": {"height": 64, "width": 96}},
    {"size": {"shortest_edge": 64}},
    {"size": {"shortest_edge": 64, "longest_edge": 80}},
    {"do_center_crop": True, "crop_size": {"height": 48, "width": 32}},
    {"do_center_crop": False},
    {"do_pad": True, "pad_size": {"height": 160, "width": 192}},
    {"do_pad": False},
    {"do_resize": False},
    {"do_rescale": False},
    {"do_normalize": False},
    {"do_normalize": True, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]},
    {"resample": 0},
    {"size_divisor": 16},
    {"crop_pct": 0.8},
]


def shrunk(settings):
    """Return the settings with every size a sixth as large, which keeps the sweep quick."""
    sizes = {key: settings[key] for key in ("size", "crop_size", "pad_size") if isinstance(settings.get(key), dict)}
    return settings | {key: {edge: size[edge] // 6 for edge in size if size[edge]} for key, size in sizes.items()}


@pytest.mark.slow
def test_every_implemented_class_with_each_setting_changed_is_equal_or_refused():
    pytest.importorskip("torchvision")
    images = [noise(150, 110), noise(97, 131)]
    counts, different = Counter(), []
    for name, kind in classes():
        if name not in PROCESSOR_TYPES:
            continue
        defaults = shrunk(json.loads(kind().to_json_string())) | {"apply_ocr": False}
        for change in CHANGES:
            try:
                processor = kind.from_dict(defaults | change)
                for image in images:
                    processor(image)
            except (ValueError, TypeError, RuntimeError, AttributeError, KeyError):
                continue  # transformers itself does not take this setting.
            try:
                reader = reader_for(defaults | change)
            except InputError as error:
                assert "does not implement the setting" in error.message
                counts["refused"] += 1
                continue
            counts["equal"] += 1
            apart = max(levels_apart(reader, processor, image) for image in images)
            if apart > tolerance(name, kind):
                different.append(f"{name} {change}: {apart:.2f}")
    logging.getLogger(__name__).warning("Changed settings: %s", dict(counts))
    assert not different, "\n".join(different)


@pytest.mark.slow
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("input_size", [(3, 64, 64), (3, 48, 80)])
@pytest.mark.parametrize(("crop_pct", "interpolation"), [(0.875, "bilinear"), (0.95, "bicubic"), (1.15, "lanczos")])
def test_timm(crop_mode, input_size, crop_pct, interpolation):
    timm = pytest.importorskip("timm")
    config = {"input_size": input_size, "crop_mode": crop_mode, "crop_pct": crop_pct, "interpolation": interpolation}
    transform = timm.data.create_transform(**timm.data.resolve_data_config(config))
    reader = reader_for({"pretrained_cfg": config}, "config.json")
    for size in [(150, 110), (97, 131), (151, 100), (40, 40)]:
        assert levels_apart(reader, lambda images: {"pixel_values": [transform(images)]}, noise(*size)) < 0.01, size
