"""Turns image files into a model's input, by its processor's settings or by --mean and --std."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modelgym_cli.data.processor import Processor, read_settings
from modelgym_cli.errors import InputError, first_line, listing, require
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import chunks, fill_batch
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_BILINEAR = 2
# transformers' ConvNeXt processor, which ResNet uses too, crops below this size and stretches from it on.
_LARGEST_CROPPED = 384


def image_batches(
    paths: Iterable[Path],
    signature: Signature,
    options: DataOptions,
    processor: Processor,
    batch: AxisRange,
    ranges: Mapping[str, AxisRange],
) -> Iterator[Feed]:
    spec = signature.inputs[0]
    channels_last = len(spec.axes) == 4 and spec.axes[1] not in (1, 3)
    if len(signature.inputs) != 1 or len(spec.axes) != 4 or spec.axes[3 if channels_last else 1] not in (1, 3):
        shapes = listing(f"{each.name} {each.shape_text()}" for each in signature.inputs)
        raise InputError(f"Images cannot fill this model's inputs: {shapes}.", "Give the samples as a .npz file.")
    channels = 1 if spec.axes[3 if channels_last else 1] == 1 else 3
    if options.mean is not None:
        # A mean above 1 is in the pixels' own units.
        rescale = max(options.mean) <= 1 and max(options.std or ()) <= 1
        settings = {"do_rescale": rescale, "image_mean": options.mean, "image_std": options.std}
    elif spec.is_float:
        settings = read_settings(processor.required("preprocessor_config.json", "An image", ", or --mean and --std"))
    else:
        settings = {"do_rescale": False}
    height, width = (
        axis if isinstance(axis := spec.axes[index], int) else _dynamic_size(spec.axis_name(index), ranges)
        for index in ((1, 2) if channels_last else (2, 3))
    )
    for group in chunks(paths, batch.opt):
        pixels = _normalized(np.stack([_pixels(path, channels, width, height, settings) for path in group]), settings)
        yield fill_batch({spec.name: pixels if channels_last else pixels.transpose(0, 3, 1, 2)}, batch)


def _dynamic_size(axis: str, ranges: Mapping[str, AxisRange]) -> int:
    if axis not in ranges:
        raise InputError(f"The size to give images on the axis '{axis}' is not known.", f"Add --dim {axis}=N.")
    return ranges[axis].opt


def _pixels(path: Path, channels: int, width: int, height: int, settings: Mapping[str, Any]) -> Array:
    pillow, operations = (require(f"PIL.{name}", "data", "Reading images") for name in ("Image", "ImageOps"))
    try:
        with pillow.open(path) as opened:
            image = operations.exif_transpose(opened)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit grey at 255.
                image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGB" if channels == 3 else "L")
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {first_line(error)}", "Replace or remove it.") from error
    resized = image.resize(_size_before_crop(image.size, width, height, settings), settings.get("resample", _BILINEAR))
    left, top = (resized.width - width) // 2, (resized.height - height) // 2
    return np.asarray(resized.crop((left, top, left + width, top + height))).reshape(height, width, channels)


def _size_before_crop(size: tuple[int, int], width: int, height: int, settings: Mapping[str, Any]) -> tuple[int, int]:
    stated = settings.get("size")
    edge = stated.get("shortest_edge") if isinstance(stated, dict) else stated
    if settings.get("crop_pct") and edge and edge < _LARGEST_CROPPED:
        edge = int(edge / settings["crop_pct"])
    elif not settings.get("do_center_crop"):
        return width, height
    elif isinstance(stated, dict) and "height" in stated:
        return max(stated["width"], width), max(stated["height"], height)
    scale = max(edge or 0, width, height) / min(size)
    return max(width, int(size[0] * scale + 1e-6)), max(height, int(size[1] * scale + 1e-6))


def _normalized(pixels: Array, settings: Mapping[str, Any]) -> Array:
    values = pixels.astype(np.float32)
    if settings.get("do_rescale", True):
        values *= settings.get("rescale_factor", 1 / 255)
    if settings.get("do_normalize", True) and "image_mean" in settings:
        mean, std = (np.array(settings[key], np.float32).ravel() for key in ("image_mean", "image_std"))
        if not {mean.size, std.size} <= {1, values.shape[-1]}:
            raise InputError(
                f"The mean and std have {mean.size} and {std.size} values for {values.shape[-1]} channels.",
                "Give --mean and --std one value, or one for each channel.",
            )
        values = (values - mean) / std
    return values
