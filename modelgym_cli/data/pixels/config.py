"""The settings of an image processor that mgym implements, under transformers' names."""

from dataclasses import dataclass

from modelgym_cli.data.pixels.plan import Size

# Pillow's codes for its resampling filters.
NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING = range(6)


class UnimplementedSettingError(Exception):
    """A setting has a value that mgym cannot follow. The argument is the setting's name."""


@dataclass(frozen=True, kw_only=True)
class SizeRule:
    """An exact size, or limits on the edges."""

    height: int | None = None
    width: int | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None
    max_height: int | None = None
    max_width: int | None = None

    def exact(self, setting: str) -> Size:
        """Return the width and height, which the setting of this name must give."""
        if not (self.width and self.height):
            raise UnimplementedSettingError(setting)
        return self.width, self.height


@dataclass(frozen=True, kw_only=True)
class ImageConfig:
    """A preprocessor_config.json, with the defaults of its type filled in."""

    do_resize: bool = True
    size: SizeRule = SizeRule()
    resample: int = BILINEAR
    size_divisor: int = 0
    keep_aspect_ratio: bool = False
    ensure_multiple_of: int = 1
    do_thumbnail: bool = False

    do_center_crop: bool = False
    crop_size: SizeRule = SizeRule()
    crop_pct: float | None = None
    crop_mode: str = "center"

    do_pad: bool = False
    pad_size: SizeRule | None = None

    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool = True
    image_mean: tuple[float, ...] = (0.0,)
    image_std: tuple[float, ...] = (1.0,)
    include_top: bool = False
    do_flip_channel_order: bool = False
