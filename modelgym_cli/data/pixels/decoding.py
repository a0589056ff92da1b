"""Decodes an image, in any form that a caller may have it."""

import io
import os
from typing import Any

import numpy as np

from modelgym_cli.errors import InputError, first_line, require

_EXIF_ORIENTATION = 0x0112


def decode_image(image: Any, channels: int) -> Any:
    """Return a path, a file's bytes, an array or a Pillow image as an upright Pillow image, in 8-bit RGB or grey."""
    pillow = require("PIL.Image", "data", "Reading images")
    try:
        if isinstance(image, pillow.Image):
            return _upright_8_bit(image, channels)
        if isinstance(image, str | os.PathLike | bytes):
            with pillow.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
                return _upright_8_bit(opened, channels)
        return _upright_8_bit(pillow.fromarray(_as_pixels(image)), channels)
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        is_unknown_format = isinstance(error, pillow.UnidentifiedImageError)
        cause = "it is in no format that Pillow knows" if is_unknown_format else first_line(error)
        raise InputError(f"Cannot read {image_name(image)}: {cause}", "Replace or remove it.") from error


def image_name(image: Any) -> str:
    """Return what a message calls this image."""
    return f"the image {image}" if isinstance(image, str | os.PathLike) else "an image"


def _as_pixels(image: Any) -> Any:
    array = np.asarray(image)
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.dtype != np.uint8 or not is_image:
        raise InputError(
            f"A sample of type {array.dtype} and shape {list(array.shape)} is not an image.",
            "Give a path, a file's bytes, a Pillow image, or uint8 RGB pixels as [height, width, 3].",
        )
    return array[..., 0] if array.shape[2:] == (1,) else array


def _upright_8_bit(image: Any, channels: int) -> Any:
    # Each of these steps copies the pixels, and a usual photo needs none of them.
    image.load()
    if 0 in image.size:
        raise ValueError("it has no pixels")
    if image.getexif().get(_EXIF_ORIENTATION, 1) != 1:
        image = require("PIL.ImageOps", "data", "Reading images").exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255.
        image = require("PIL.Image", "data", "Reading images").fromarray((np.asarray(image) >> 8).astype(np.uint8))
    mode = "RGB" if channels == 3 else "L"
    return image if image.mode == mode else image.convert(mode)
