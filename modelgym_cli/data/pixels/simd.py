"""Resizes with cykooz.resizer, which has Pillow's filters in SIMD instructions, where that is installed."""

from importlib.util import find_spec
from typing import Any

IS_INSTALLED = find_spec("cykooz_resizer") is not None
# Its names for Pillow's Lanczos, bilinear and bicubic filters.
FILTERS = {1: "lanczos3", 2: "bilinear", 3: "catmull_rom"}


def resize(image: Any, size: tuple[int, int], resample: int, box: tuple[float, float, float, float]) -> Any:
    """Return `image.resize(size, resample, box)`, to within a level.

    Change one axis in a call. It takes the two in the other order from Pillow's, and so would clip other values.
    """
    if not IS_INSTALLED:
        return image.resize(size, resample, box)
    from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer
    from PIL import Image

    left, top, right, bottom = box
    options = ResizeOptions(
        resize_alg=ResizeAlg.convolution(FilterType[FILTERS[resample]]),
        crop_box=CropBox(left, top, right - left, bottom - top),
    )
    resized = Image.new(image.mode, size)
    Resizer().resize_pil(image, resized, options)
    return resized
