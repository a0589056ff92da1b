"""Turns images into a model's input, by its processor's settings or by --mean and --std."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from modelgym_cli.data.image_settings import (
    ImageSettings,
    Normalization,
    parse_image_settings,
    read_image_settings,
    stated_image_settings,
)
from modelgym_cli.data.pixels import geometry
from modelgym_cli.data.pixels.decoding import decode_image, image_name
from modelgym_cli.data.pixels.plan import Plan, Size
from modelgym_cli.data.processor import Processor
from modelgym_cli.errors import InputError, listing
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import chunks, fill_batch
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature, TensorSpec

_log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_MASK = "pixel_mask"
_LETTERBOX = {"image_processor_type": "Letterbox"}
# Resizing the short edge of a thin strip can ask for gigabytes.
_MOST_PIXELS = 100_000_000


@dataclass(frozen=True, kw_only=True, slots=True)
class PreparedImage:
    """An image that has been resized, cropped and padded for the model, but not yet normalized."""

    pixels: Array
    """RGB or grey values from 0 to 255, as [height, width, channels]."""
    original_size: Size
    """The width and height of the image as it was given, once turned upright by its EXIF orientation."""
    scale: tuple[float, float] = (1.0, 1.0)
    shift: tuple[float, float] = (0.0, 0.0)
    """A point x, y of the original is at `point * scale + shift` in the pixels."""
    unpadded: Size | None = None
    """The part at the top left that holds the image, where the rest is to be zero after normalization."""
    processor_size: Size | None = None
    """The size that the processor gives this image, if the model cannot take that size."""

    def original_boxes(self, boxes: Array) -> Array:
        """Map rows of x1, y1, x2, y2 from these pixels to the original image's."""
        mapped: Array = (boxes - np.tile(self.shift, 2)) / np.tile(self.scale, 2)
        return mapped


def image_batches(
    paths: Iterable[Path],
    signature: Signature,
    options: DataOptions,
    processor: Processor,
    batch: AxisRange,
    ranges: Mapping[str, AxisRange],
) -> Iterator[Feed]:
    """Yield batches of images, resized, cropped and normalized."""
    reader = ImageReader(signature, options, processor, ranges)
    for group in chunks(paths, batch.opt):
        images = [reader.prepare(path) for path in group]
        for rows in same_size_batches(images, batch.opt):
            yield fill_batch(reader.stack([images[row] for row in rows]), batch)


def same_size_batches(images: Sequence[PreparedImage], most: int) -> Iterator[list[int]]:
    """Yield the indices of each batch. Sizes are kept apart, since padding would change a model's answers."""
    by_shape: dict[tuple[int, ...], list[int]] = {}
    for index, image in enumerate(images):
        by_shape.setdefault(image.pixels.shape, []).append(index)
    for indices in by_shape.values():
        yield from chunks(indices, most)


class ImageReader:
    """Prepares images for a model with one NCHW or NHWC input, and perhaps a pixel_mask.

    An integer input gets RGB pixels that are not normalized. With `letterbox`, a model that has no processor gets
    YOLO's preprocessing. `crops_first` trades the last bit of a few pixels for speed.
    """

    def __init__(
        self,
        signature: Signature,
        options: DataOptions,
        processor: Processor,
        ranges: Mapping[str, AxisRange],
        *,
        letterbox: bool = False,
        crops_first: bool = False,
    ) -> None:
        self._crops_first = crops_first
        self._spec, channel_axis = _image_input(signature)
        self._mask = next((spec for spec in signature.inputs if spec is not self._spec), None)
        self._channels = 1 if self._spec.axes[channel_axis] == 1 else 3
        self._is_channels_first = channel_axis == 1
        self._size_axes = (3, 2) if self._is_channels_first else (2, 1)
        self._ranges = [_axis_range(self._spec, axis, ranges) for axis in self._size_axes]
        self._limits = [signature.limit_of(self._spec.axis_name(axis)) for axis in self._size_axes]
        self._settings = _settings_for(self._spec, options, processor, letterbox)
        self._has_warned = False
        normalization = self._settings.normalization
        self._scale = np.array(normalization.scale, np.float32)
        self._offset = np.array(normalization.offset, np.float32)
        self._channel_order = slice(None, None, -1 if normalization.is_bgr else 1)
        if self._spec.is_float and len(self._scale) > self._channels:
            raise InputError(
                "The mean and std have 3 values for a model with 1 channel.", "Give --mean and --std one value."
            )
        self._plan((640, 480))  # This finds an axis whose size nothing gives.

    def prepare(self, image: Any) -> PreparedImage:
        """Decode, resize and crop a path, a file's bytes, a Pillow image or an array. Threads may call it at once."""
        decoded = decode_image(image, self._channels)
        plan, processor_size = self._plan(decoded.size)
        if plan.largest_area > _MOST_PIXELS:
            raise InputError(
                f"Resizing {image_name(image)}, which is {decoded.width}x{decoded.height}, "
                f"would give over {_MOST_PIXELS:,} pixels.",
                "Crop it or remove it.",
            )
        pixels = (plan.cropping_first() if self._crops_first else plan).apply(decoded)
        if not self._spec.is_float and pixels.dtype != np.uint8:
            pixels = np.rint(pixels).astype(np.uint8)
        return PreparedImage(
            pixels=pixels,
            original_size=decoded.size,
            scale=plan.scale,
            shift=plan.shift,
            unpadded=plan.unpadded,
            processor_size=processor_size,
        )

    def stack(self, prepared: Sequence[PreparedImage]) -> Feed:
        """Return images of one size as a batch, in the model's layout and type."""
        self._warn_of_other_size(prepared)
        height, width, channels = prepared[0].pixels.shape
        shape = (channels, height, width) if self._is_channels_first else (height, width, channels)
        batch = np.empty((len(prepared), *shape), np.float32 if self._spec.is_float else np.uint8)
        rows = batch.transpose(0, 2, 3, 1) if self._is_channels_first else batch
        for row, image in zip(rows, prepared, strict=True):
            self._write(image, row)
        feed: Feed = {self._spec.name: batch.astype(self._spec.dtype, copy=False)}
        if self._mask:
            feed[self._mask.name] = np.stack([_pixel_mask(image, self._mask) for image in prepared])
        return feed

    def _write(self, image: PreparedImage, row: Array) -> None:
        if self._spec.is_float:
            row[:] = image.pixels[..., self._channel_order]
            row *= self._scale
            row += self._offset
        else:
            row[:] = image.pixels
        if image.unpadded:
            width, height = image.unpadded
            # Where the graph normalizes, the padding is the pixel value that comes nearest to zero.
            nearest = np.rint(-self._offset / self._scale).clip(0, 255)[self._channel_order]
            row[height:] = row[:, width:] = 0 if self._spec.is_float else nearest

    def _plan(self, original: Size) -> tuple[Plan, Size | None]:
        """Return the steps for an image, and the processor's size if the model cannot take it."""
        plan = self._settings.plan(original)
        if plan is None:
            return Plan(size=original).resized(self._usual_size(), self._settings.config.resample), None
        edges = zip(plan.size, self._ranges, strict=True)
        is_in_range = all(sizes is None or sizes.min <= edge <= sizes.max for edge, sizes in edges)
        wanted = plan.size if is_in_range else self._usual_size(plan.size)
        width, height = (limit.nearest(edge) for limit, edge in zip(self._limits, wanted, strict=True))
        size = (width, height)
        if size == plan.size:
            return plan, None
        if self._settings.geometry is geometry.letterbox:
            return geometry.letterboxed(Plan(size=original), size), None
        return geometry.fitted(original, plan, size, self._settings.config.resample), plan.size

    def _usual_size(self, planned: Size | None = None) -> Size:
        """Return the size that the model is built for. An axis that takes any size keeps the planned one."""
        edges = []
        for index, sizes in enumerate(self._ranges):
            if sizes:
                edges.append(sizes.opt)
            elif planned:
                edges.append(planned[index])
            else:
                name = self._spec.axis_name(self._size_axes[index])
                raise InputError(f"The size to give images on the axis '{name}' is not known.", f"Add --dim {name}=N.")
        return edges[0], edges[1]

    def _warn_of_other_size(self, prepared: Sequence[PreparedImage]) -> None:
        image = next((image for image in prepared if image.processor_size), None)
        if self._has_warned or image is None or image.processor_size is None:
            return
        self._has_warned = True
        is_fixed = all(isinstance(self._spec.axes[axis], int) for axis in self._size_axes)
        remedy = "export with --dynamic-image-size" if is_fixed else "give --dim ranges that hold the processor's sizes"
        for limit, edge in zip(self._limits, image.processor_size, strict=True):
            if edge % limit.multiple:
                remedy = f"have the processor give multiples of {limit.multiple}, such as {limit.nearest_text(edge)}"
        _log.warning(
            "The processor makes a %dx%d image %dx%d, which the model does not take, so it gets %dx%d. "
            "Results can differ from the original model's. To make them equal, %s.",
            *image.original_size,
            *image.processor_size,
            *image.pixels.shape[1::-1],
            remedy,
        )


def _image_input(signature: Signature) -> tuple[TensorSpec, int]:
    """Return the input that takes the pixels, and the index of its channel axis."""
    inputs = [spec for spec in signature.inputs if not (spec.name == _MASK and len(spec.axes) == 3)]
    if len(inputs) == 1 and len(inputs[0].axes) == 4:
        for index in (1, 3):
            if inputs[0].axes[index] in (1, 3):  # Grey or RGB.
                return inputs[0], index
        # Optimum leaves the channels dynamic.
        if inputs[0].axes[1] == "num_channels":
            return inputs[0], 1
    shapes = listing(f"{spec.name} {spec.shape_text()}" for spec in signature.inputs)
    raise InputError(f"Images cannot fill this model's inputs: {shapes}.", "Give the samples as a .npz file.")


def _settings_for(spec: TensorSpec, options: DataOptions, processor: Processor, letterbox: bool) -> ImageSettings:
    if options.mean is not None:
        given = read_image_settings(processor, options)
        return replace(parse_image_settings(_LETTERBOX), normalization=given.normalization) if letterbox else given
    if stated_image_settings(processor) or (spec.is_float and not letterbox):
        return read_image_settings(processor, options)
    return parse_image_settings(_LETTERBOX) if letterbox else ImageSettings(normalization=Normalization())


def _axis_range(spec: TensorSpec, index: int, ranges: Mapping[str, AxisRange]) -> AxisRange | None:
    axis = spec.axes[index]
    return AxisRange(axis, axis, axis) if isinstance(axis, int) else ranges.get(spec.axis_name(index))


def _pixel_mask(image: PreparedImage, spec: TensorSpec) -> Array:
    """Return 1 over the image and 0 over its padding, sampled at the mask's own size where that is fixed."""
    shape = image.pixels.shape[:2]
    is_inside = []
    for axis, length, real in zip(spec.axes[1:], shape, image.unpadded[::-1] if image.unpadded else shape, strict=True):
        count = axis if isinstance(axis, int) else length
        is_inside.append(np.arange(count) * length // count < real)
    mask: Array = np.outer(*is_inside).astype(spec.dtype)
    return mask
