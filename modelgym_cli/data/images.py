"""Turns image files into a model's input, by its processor's settings or by --mean and --std."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelgym_cli.data.processor import Processor, read_settings
from modelgym_cli.errors import InputError, first_line, listing, require
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import chunks, fill_batch
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature, TensorSpec

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_BILINEAR = 2
# transformers' ConvNeXt processor, which ResNet uses too, crops below this size and stretches from it on.
_LARGEST_CROPPED = 384


@dataclass(frozen=True, kw_only=True)
class _ImageShape:
    channels: int
    height: int
    width: int


def image_batches(
    paths: Iterable[Path],
    signature: Signature,
    options: DataOptions,
    processor: Processor,
    batch: AxisRange,
    ranges: Mapping[str, AxisRange],
) -> Iterator[Feed]:
    """Yield batches of images, resized, cropped and normalized for a model with one NCHW or NHWC input."""
    spec = signature.inputs[0]
    channel_axis = _channel_axis(signature)
    settings = _preprocessing_settings(spec, options, processor)
    is_channels_first = channel_axis == 1
    height_axis = 2 if is_channels_first else 1
    shape = _ImageShape(
        channels=_axis_size(spec, channel_axis, ranges),
        height=_axis_size(spec, height_axis, ranges),
        width=_axis_size(spec, height_axis + 1, ranges),
    )
    for group in chunks(paths, batch.opt):
        images = [_resize_and_crop(_open_image(path, shape.channels), shape, settings) for path in group]
        pixels = _normalized(np.stack(images), settings)
        if is_channels_first:
            pixels = pixels.transpose(0, 3, 1, 2)
        yield fill_batch({spec.name: pixels}, batch)


def _channel_axis(signature: Signature) -> int:
    axes = signature.inputs[0].axes
    if len(signature.inputs) == 1 and len(axes) == 4:
        for index in (1, 3):
            if axes[index] in (1, 3):  # Grey or RGB.
                return index
    shapes = listing(f"{spec.name} {spec.shape_text()}" for spec in signature.inputs)
    raise InputError(f"Images cannot fill this model's inputs: {shapes}.", "Give the samples as a .npz file.")


def _preprocessing_settings(spec: TensorSpec, options: DataOptions, processor: Processor) -> dict[str, Any]:
    """Return how to prepare the pixels, with the keys of a preprocessor_config.json."""
    if options.mean is not None:
        # A mean above 1 is in the pixels' own units.
        rescale = max(options.mean) <= 1 and max(options.std or ()) <= 1
        return {"do_rescale": rescale, "image_mean": options.mean, "image_std": options.std}
    if not spec.is_float:
        return {"do_rescale": False}
    return read_settings(processor.required("preprocessor_config.json", "An image", ", or --mean and --std"))


def _axis_size(spec: TensorSpec, index: int, ranges: Mapping[str, AxisRange]) -> int:
    axis = spec.axes[index]
    if isinstance(axis, int):
        return axis
    name = spec.axis_name(index)
    if name not in ranges:
        raise InputError(f"The size to give images on the axis '{name}' is not known.", f"Add --dim {name}=N.")
    return ranges[name].opt


def _open_image(path: Path, channels: int) -> Any:
    """Return an upright Pillow image in 8-bit RGB or grey."""
    pillow = require("PIL.Image", "data", "Reading images")
    operations = require("PIL.ImageOps", "data", "Reading images")
    try:
        with pillow.open(path) as opened:
            image = operations.exif_transpose(opened)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit grey at 255.
                image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB" if channels == 3 else "L")
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {first_line(error)}", "Replace or remove it.") from error


def _resize_and_crop(image: Any, shape: _ImageShape, settings: Mapping[str, Any]) -> Array:
    size = _size_before_crop(image.size, shape, settings)
    resized = image.resize(size, settings.get("resample", _BILINEAR))
    left = (resized.width - shape.width) // 2
    top = (resized.height - shape.height) // 2
    cropped = resized.crop((left, top, left + shape.width, top + shape.height))
    return np.asarray(cropped).reshape(shape.height, shape.width, shape.channels)


def _size_before_crop(size: tuple[int, int], shape: _ImageShape, settings: Mapping[str, Any]) -> tuple[int, int]:
    """Return the width and height that transformers would resize an image to, before cropping its centre."""
    stated = settings.get("size")
    shortest_edge = stated.get("shortest_edge") if isinstance(stated, dict) else stated
    if settings.get("crop_pct") and shortest_edge and shortest_edge < _LARGEST_CROPPED:
        return _scaled_to_cover(size, shape, int(shortest_edge / settings["crop_pct"]))
    if not settings.get("do_center_crop"):
        return shape.width, shape.height
    if isinstance(stated, dict) and "height" in stated:
        return max(stated["width"], shape.width), max(stated["height"], shape.height)
    return _scaled_to_cover(size, shape, shortest_edge or 0)


def _scaled_to_cover(size: tuple[int, int], shape: _ImageShape, shortest_edge: int) -> tuple[int, int]:
    """Scale a width and height, keeping their ratio, to this shortest edge or to what the crop needs."""
    width, height = size
    scale = max(shortest_edge, shape.width, shape.height) / min(size)
    return max(shape.width, int(width * scale + 1e-6)), max(shape.height, int(height * scale + 1e-6))


def _normalized(pixels: Array, settings: Mapping[str, Any]) -> Array:
    values = pixels.astype(np.float32)
    if settings.get("do_rescale", True):
        values *= settings.get("rescale_factor", 1 / 255)
    if settings.get("do_normalize", True) and "image_mean" in settings:
        mean = np.array(settings["image_mean"], np.float32).ravel()
        std = np.array(settings["image_std"], np.float32).ravel()
        if not {mean.size, std.size} <= {1, values.shape[-1]}:
            raise InputError(
                f"The mean and std have {mean.size} and {std.size} values for {values.shape[-1]} channels.",
                "Give --mean and --std one value, or one for each channel.",
            )
        values = (values - mean) / std
    return values
