"""Plans an image's resizing, cropping and padding from its size alone, and then carries the plan out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modelgym_cli.data.pixels import simd
from modelgym_cli.errors import require
from modelgym_cli.tensors.feeds import Array

# A width and a height, in Pillow's order.
Size = tuple[int, int]
# Left, top, right and bottom.
_Box = tuple[int, int, int, int]


@dataclass(frozen=True, kw_only=True)
class _Resize:
    """Pillow's antialiased resize, of which only the box is kept."""

    size: Size
    resample: int
    box: _Box
    crops_first: bool = False
    """Whether to leave the crop to Pillow. That is faster, but its rounded box moves a few pixels by a level."""

    def __call__(self, image: Any) -> Any:
        if isinstance(image, np.ndarray):
            image = require("PIL.Image", "data", "Reading images").fromarray(image)
        left, top, right, bottom = self.box
        width, height = self.size
        # Pillow resizes across and then down, and rounds after each. Only a tall image may go the other way round.
        is_tall = image.height - height > max(0, 2 * (image.width - width))
        kept = right - left
        # With the other filters, a rounded box could pick another pixel altogether.
        if self.crops_first and self.resample in simd.FILTERS and not is_tall:
            across = (left * image.width / width, 0, right * image.width / width, image.height)
            down = (0, top * image.height / height, kept, bottom * image.height / height)
            columns = simd.resize(image, (kept, image.height), self.resample, across)
            return np.asarray(simd.resize(columns, (kept, bottom - top), self.resample, down))
        if is_tall or self.box == (0, 0, width, height):
            return np.asarray(image.resize(self.size, self.resample))[top:bottom, left:right]
        # The second pass can skip the columns that are cropped.
        columns = image.resize((width, image.height), self.resample).crop((left, 0, right, image.height))
        return np.asarray(columns.resize((kept, height), self.resample))[top:bottom]


@dataclass(frozen=True, kw_only=True)
class _Interpolate:
    """A bilinear resize in floating point with no antialiasing, as OpenCV and torch's `interpolate` do it."""

    size: Size
    blurs: bool

    def __call__(self, image: Any) -> Array:
        pixels = np.asarray(image)
        for axis, length in enumerate(reversed(self.size)):
            factor = pixels.shape[axis] / length
            if self.blurs and factor > 1:
                pixels = _gaussian_blur(pixels, axis, sigma=(factor - 1) / 2)
            if factor != 1:
                pixels = _interpolate(pixels, axis, length)
        return pixels


@dataclass(frozen=True, kw_only=True)
class _Window:
    """A crop that may reach past the image's edges."""

    box: _Box
    fill: tuple[int, ...] | None
    """The colour past the edges. None mirrors the image there."""

    def __call__(self, image: Any) -> Array:
        pixels = np.asarray(image)
        left, top, right, bottom = self.box
        inside = pixels[max(top, 0) : bottom, max(left, 0) : right]
        x, y = max(-left, 0), max(-top, 0)
        height, width = inside.shape[:2]
        if self.fill is None:
            margins = [(y, bottom - top - height - y), (x, right - left - width - x), (0, 0)]
            return np.pad(inside, margins[: pixels.ndim], mode="symmetric")
        window = np.empty((bottom - top, right - left, *pixels.shape[2:]), pixels.dtype)
        window[:] = self.fill if pixels.ndim == 3 else self.fill[0]
        window[y : y + height, x : x + width] = inside
        return window


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The steps for an image of one size. A point of the original lands at `point * scale + shift`."""

    size: Size
    """The size after the steps."""
    steps: tuple[Callable[[Any], Any], ...] = ()
    scale: tuple[float, float] = (1.0, 1.0)
    shift: tuple[float, float] = (0.0, 0.0)
    is_cropped: bool = False
    unpadded: Size | None = None
    """The part at the top left that holds the image, where the rest is to be zero after normalization."""
    largest_area: int = 0
    """The most pixels that any resize gives."""

    def resized(self, size: Size, resample: int) -> "Plan":
        """Add a resize with one of Pillow's filters."""
        size = (max(size[0], 1), max(size[1], 1))
        return self._scaled(size, _Resize(size=size, resample=resample, box=(0, 0, *size)))

    def interpolated(self, size: Size, *, blurs: bool = False) -> "Plan":
        """Add a bilinear resize with no antialiasing, or with a Gaussian blur before it shrinks the image."""
        size = (max(size[0], 1), max(size[1], 1))
        return self._scaled(size, _Interpolate(size=size, blurs=blurs))

    def window(self, left: int, top: int, size: Size, fill: tuple[int, ...] | None = (0,)) -> "Plan":
        """Add a crop, or padding where the window reaches past the edges. A `fill` of None mirrors the image."""
        box = (left, top, left + size[0], top + size[1])
        if box == (0, 0, *self.size):
            return self
        is_inside = min(left, top) >= 0 and box[2] <= self.size[0] and box[3] <= self.size[1]
        last = self.steps[-1] if self.steps else None
        if is_inside and isinstance(last, _Resize) and last.size == self.size:
            plan = replace(self, steps=(*self.steps[:-1], replace(last, box=box)))
        else:
            plan = replace(self, steps=(*self.steps, _Window(box=box, fill=fill)))
        shift = (self.shift[0] - left, self.shift[1] - top)
        is_cropped = self.is_cropped or size[0] < self.size[0] or size[1] < self.size[1]
        return replace(plan, size=size, shift=shift, is_cropped=is_cropped)

    def centre_cropped(self, size: Size) -> "Plan":
        """Add transformers' centre crop, which pads with black where the image is smaller."""
        return self.window((self.size[0] - size[0]) // 2, (self.size[1] - size[1]) // 2, size)

    def centre_padded(self, size: Size, fill: tuple[int, ...] = (0,)) -> "Plan":
        """Add padding on all sides. An odd pixel goes to the right or the bottom."""
        return self.window(-((size[0] - self.size[0]) // 2), -((size[1] - self.size[1]) // 2), size, fill)

    def cropping_first(self) -> "Plan":
        """Return the plan with resizes that compute only what is kept, at the cost of a rounding in a few pixels."""
        steps = (replace(step, crops_first=True) if isinstance(step, _Resize) else step for step in self.steps)
        return replace(self, steps=tuple(steps))

    def apply(self, image: Any) -> Array:
        """Return a Pillow image's pixels after the steps: uint8, or float32 from 0 to 255 after an interpolation."""
        for step in self.steps:
            image = step(image)
        return np.asarray(image).reshape(self.size[1], self.size[0], -1)

    def _scaled(self, size: Size, step: Callable[[Any], Any]) -> "Plan":
        if size == self.size:
            return self
        across, down = size[0] / self.size[0], size[1] / self.size[1]
        return replace(
            self,
            size=size,
            steps=(*self.steps, step),
            scale=(self.scale[0] * across, self.scale[1] * down),
            shift=(self.shift[0] * across, self.shift[1] * down),
            largest_area=max(self.largest_area, size[0] * size[1]),
        )


def _interpolate(pixels: Array, axis: int, length: int) -> Array:
    count = pixels.shape[axis]
    centres = np.clip((np.arange(length) + 0.5) * count / length - 0.5, 0, count - 1)
    before = centres.astype(np.intp)
    weights = (centres - before).astype(np.float32).reshape(-1, *[1] * (pixels.ndim - axis - 1))
    first = pixels.take(before, axis).astype(np.float32, copy=False)
    second = pixels.take(before + 1, axis, mode="clip")
    blended: Array = first + (second - first) * weights
    return blended


def _gaussian_blur(pixels: Array, axis: int, sigma: float) -> Array:
    radius = math.ceil(3 * sigma)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    count = pixels.shape[axis]
    reflected = np.pad(np.arange(count), radius, mode="reflect")
    blurred = np.zeros(pixels.shape, np.float32)
    for start, weight in enumerate((kernel / kernel.sum()).astype(np.float32)):
        blurred += weight * pixels.take(reflected[start : start + count], axis)
    return blurred
