"""Turns image files into a model's input, by its processor's settings or by --mean and --std."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelgym_cli.data.image_settings import ImageSettings, Normalization, read_image_settings
from modelgym_cli.data.processor import Processor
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
    reader = ImageReader(signature, options, processor, ranges)
    for group in chunks(paths, batch.opt):
        yield fill_batch(reader.stack([reader.prepare(path) for path in group]), batch)


@dataclass(frozen=True, kw_only=True)
class PreparedImage:
    """An image that has been resized and cropped for the model."""

    pixels: Array
    original_size: tuple[int, int]
    """The width and height of the upright image, as it was given."""


class ImageReader:
    """Prepares images for a model with one NCHW or NHWC input."""

    def __init__(
        self, signature: Signature, options: DataOptions, processor: Processor, ranges: Mapping[str, AxisRange]
    ) -> None:
        self._spec = spec = signature.inputs[0]
        channel_axis = _channel_axis(signature)
        self._is_channels_first = channel_axis == 1
        height_axis = 2 if self._is_channels_first else 1
        self._shape = _ImageShape(
            channels=_axis_size(spec, channel_axis, ranges),
            height=_axis_size(spec, height_axis, ranges),
            width=_axis_size(spec, height_axis + 1, ranges),
        )
        if spec.is_float or options.mean is not None or processor.feature_settings():
            self._settings = read_image_settings(processor, options)
        else:
            self._settings = ImageSettings(stated={}, normalization=Normalization())

    def prepare(self, image: Any) -> PreparedImage:
        """Decode, resize and crop a path, a file's bytes, a Pillow image or an array. Threads may call it at once."""
        opened = _open_image(image, self._shape.channels)
        pixels = _resize_and_crop(opened, self._shape, self._settings.stated)
        return PreparedImage(pixels=pixels, original_size=opened.size)

    def stack(self, prepared: Sequence[PreparedImage]) -> Feed:
        """Return one batch in the model's layout and type."""
        pixels = np.stack([image.pixels for image in prepared])
        if self._spec.is_float:
            normalization = self._settings.normalization
            pixels = pixels * np.array(normalization.scale, np.float32) + np.array(normalization.offset, np.float32)
        if self._is_channels_first:
            pixels = pixels.transpose(0, 3, 1, 2)
        return {self._spec.name: np.ascontiguousarray(pixels, self._spec.dtype)}


def _channel_axis(signature: Signature) -> int:
    axes = signature.inputs[0].axes
    if len(signature.inputs) == 1 and len(axes) == 4:
        for index in (1, 3):
            if axes[index] in (1, 3):  # Grey or RGB.
                return index
    shapes = listing(f"{spec.name} {spec.shape_text()}" for spec in signature.inputs)
    raise InputError(f"Images cannot fill this model's inputs: {shapes}.", "Give the samples as a .npz file.")


def _axis_size(spec: TensorSpec, index: int, ranges: Mapping[str, AxisRange]) -> int:
    axis = spec.axes[index]
    if isinstance(axis, int):
        return axis
    name = spec.axis_name(index)
    if name not in ranges:
        raise InputError(f"The size to give images on the axis '{name}' is not known.", f"Add --dim {name}=N.")
    return ranges[name].opt


def _open_image(path: Any, channels: int) -> Any:
    """Return an upright Pillow image in 8-bit RGB or grey."""
    pillow = require("PIL.Image", "data", "Reading images")
    operations = require("PIL.ImageOps", "data", "Reading images")
    if isinstance(path, np.ndarray):
        path = pillow.fromarray(path)
    if isinstance(path, pillow.Image):
        return operations.exif_transpose(path).convert("RGB" if channels == 3 else "L")
    try:
        with pillow.open(io.BytesIO(path) if isinstance(path, bytes) else path) as opened:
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
