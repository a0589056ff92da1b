"""Reads how a model's images are to be prepared, from its processor or from --mean and --std.

A processor of an unknown type, or with an active setting that mgym does not implement, is refused.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any

import msgspec
import numpy as np

from modelgym_cli.data.pixels.config import HAMMING, ImageConfig, SizeRule, UnimplementedSettingError
from modelgym_cli.data.pixels.foreign import timm_settings
from modelgym_cli.data.pixels.geometry import Geometry
from modelgym_cli.data.pixels.plan import Plan, Size
from modelgym_cli.data.pixels.processor_types import PROCESSOR_TYPES, UNTYPED, WITHOUT_EFFECT, ProcessorType
from modelgym_cli.data.processor import Processor
from modelgym_cli.errors import InputError
from modelgym_cli.settings.data import DataOptions

_CLASS_SUFFIX = re.compile(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$")
# Unlike a switch, a parameter does nothing where the type's steps do not read it.
_PARAMETERS = {setting.name for setting in fields(ImageConfig) if setting.type is not bool}
_SIZE_KEYS = {setting.name for setting in fields(SizeRule)}
_OTHER_WAYS = "Prepare the images yourself and give them as a .npz file, or use --mean and --std for a plain resize."


@dataclass(frozen=True, kw_only=True)
class Normalization:
    """The model's value is `pixel * scale + offset`. Both have one value, or one for each of the model's channels."""

    scale: tuple[float, ...] = (1.0,)
    offset: tuple[float, ...] = (0.0,)
    is_bgr: bool = False


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """Every step from a decoded image to a model's input."""

    normalization: Normalization
    config: ImageConfig = field(default_factory=ImageConfig)
    geometry: Geometry | None = None
    """None where nothing states a size, so that images are stretched to the model's."""

    def plan(self, size: Size) -> Plan | None:
        """Return the processor's steps for an image of this width and height, if it has any."""
        return self.geometry(Plan(size=size), self.config) if self.geometry else None


def read_image_settings(processor: Processor, options: DataOptions) -> ImageSettings:
    """Return the settings that --mean and --std give, or else the processor's."""
    if options.mean is not None and options.std is not None:
        # A mean above 1 is in the pixels' own units.
        rescale = max(options.mean) <= 1 and max(options.std) <= 1
        config = ImageConfig(do_rescale=rescale, image_mean=options.mean, image_std=options.std)
        return ImageSettings(normalization=_normalization(config))
    stated = stated_image_settings(processor)
    if not stated:
        processor.required("preprocessor_config.json", "An image", ", or --mean and --std")
    return parse_image_settings(stated)


def stated_image_settings(processor: Processor) -> dict[str, Any]:
    """Return the processor's settings under transformers' names. They are empty if it has none."""
    stated = processor.feature_settings()
    if _class_name(stated) and "data_config" not in stated:
        return stated
    config = processor.config()
    if timm := stated.get("data_config") or config.get("pretrained_cfg"):
        return timm_settings(timm)
    # transformers takes the type of a file that names none from the model's.
    model_type = re.sub("[_-]", "", str(config.get("model_type")))
    names = [name for name in PROCESSOR_TYPES if name.lower() == model_type]
    return {**stated, "image_processor_type": names[0]} if stated and names else stated


def parse_image_settings(stated: Mapping[str, Any]) -> ImageSettings:
    """Check and return the settings that the contents of a preprocessor_config.json give."""
    stated = {name: value for name, value in stated.items() if value is not None}
    kind = _processor_type(stated)
    try:
        values = {**kind.defaults, **_with_current_names(stated, kind)}
        _check_implemented(values, kind)
        config = _typed(values)
        has_size = kind is not UNTYPED or config.size != SizeRule() or config.do_center_crop
        settings = ImageSettings(
            normalization=_normalization(config), config=config, geometry=kind.geometry if has_size else None
        )
        settings.plan((640, 480))  # This finds a size that the type's steps cannot use.
    except UnimplementedSettingError as error:
        name = str(error)
        raise InputError(
            f"mgym does not implement the setting {name}={json.dumps(stated.get(name))[:80]} "
            f"of {_class_name(stated) or 'an image processor'}.",
            f"If the model does not need it, remove it from a copy of the folder for --processor. {_OTHER_WAYS}",
        ) from None
    except msgspec.ValidationError as error:
        raise InputError(f"The image processor's settings are not valid: {error}", _OTHER_WAYS) from error
    return settings


def processor_name(stated: Mapping[str, Any]) -> str:
    """Return the type that a processor's settings name, without its suffix, such as Detr. It may be empty."""
    return _CLASS_SUFFIX.sub("", _class_name(stated))


def _class_name(stated: Mapping[str, Any]) -> str:
    return str(stated.get("image_processor_type") or stated.get("feature_extractor_type") or "")


def _processor_type(stated: Mapping[str, Any]) -> ProcessorType:
    name = _class_name(stated)
    if not name:
        return PROCESSOR_TYPES["ConvNext"] if "crop_pct" in stated and "crop_size" not in stated else UNTYPED
    if kind := PROCESSOR_TYPES.get(processor_name(stated)):
        return kind
    raise InputError(f"mgym does not implement the setting image_processor_type={json.dumps(name)}.", _OTHER_WAYS)


def _with_current_names(stated: Mapping[str, Any], kind: ProcessorType) -> dict[str, Any]:
    """Rewrite what earlier releases of transformers saved, as the classes of today do when they load it."""
    values = dict(stated)
    if "pad_and_return_pixel_mask" in values:
        values.setdefault("do_pad", values.pop("pad_and_return_pixel_mask"))
    if "do_flip_channels" in values and kind is PROCESSOR_TYPES["MobileViT"]:
        del values["do_flip_channels"]
    if kind is PROCESSOR_TYPES["Swin2SR"] and "pad_size" in values:
        values.setdefault("size_divisor", values.pop("pad_size"))
    if kind is PROCESSOR_TYPES["Donut"] and isinstance(values.get("size"), list):
        values["size"] = values["size"][::-1]
    if kind is PROCESSOR_TYPES["Idefics"] and "image_size" in values:
        values["size"] = values.pop("image_size")
    if kind is UNTYPED and values.get("do_center_crop"):
        values.setdefault("default_to_square", False)
        values.setdefault("crop_size", values.get("size", {}))
        values.setdefault("size", values["crop_size"])
    if "max_size" not in kind.defaults:
        values.pop("max_size", None)
    return values


def _check_implemented(values: Mapping[str, Any], kind: ProcessorType) -> None:
    for name, value in values.items():
        is_known = name in kind.defaults or name in _PARAMETERS
        if value and not is_known and not any(fnmatchcase(name, pattern) for pattern in WITHOUT_EFFECT):
            raise UnimplementedSettingError(name)
    if values["resample"] not in range(HAMMING + 1):
        raise UnimplementedSettingError("resample")
    # Some of the classes that have no statistics ignore those that they are given.
    if values["do_normalize"] and kind is not UNTYPED and "image_mean" not in kind.defaults:
        raise UnimplementedSettingError("do_normalize")


def _typed(values: Mapping[str, Any]) -> ImageConfig:
    values = dict(values)
    if isinstance(values["size"], int) and not values["default_to_square"]:
        values["size"] = {"shortest_edge": values["size"], "longest_edge": values.get("max_size")}
    for name in ("size", "crop_size", "pad_size"):
        if name in values:
            values[name] = _size_rule(name, values[name])
    for name in ("image_mean", "image_std"):
        if isinstance(values.get(name), int | float):
            values[name] = [values[name]]
    return msgspec.convert(values, ImageConfig, strict=False)


def _size_rule(name: str, size: Any) -> dict[str, Any]:
    if isinstance(size, int):
        size = [size, size]
    if isinstance(size, list) and len(size) == 2:
        size = {"height": size[0], "width": size[1]}
    if not isinstance(size, dict):
        raise UnimplementedSettingError(name)
    edges = {key: edge for key, edge in size.items() if edge is not None}
    if not all(key in _SIZE_KEYS and isinstance(edge, int | float) and edge > 0 for key, edge in edges.items()):
        raise UnimplementedSettingError(name)
    return edges


def _normalization(config: ImageConfig) -> Normalization:
    counts = (len(config.image_mean), len(config.image_std))
    if not set(counts) <= {1, 3} or 0 in config.image_std:
        raise InputError(
            f"The mean and std have {counts[0]} and {counts[1]} values, or a std is 0.",
            "Give --mean and --std one value, or one for each channel.",
        )
    mean, std = np.broadcast_arrays(np.array(config.image_mean), np.array(config.image_std))
    scale = np.full(mean.shape, config.rescale_factor if config.do_rescale else 1.0)
    offset = np.full(mean.shape, -1.0 if config.do_rescale and config.rescale_offset else 0.0)
    if config.do_normalize:
        scale, offset = scale / std, (offset - mean) / std
    if config.include_top:  # EfficientNet's classifier divides by the std once more.
        scale, offset = scale / std, offset / std
    if config.do_flip_channel_order:
        scale, offset = scale[::-1], offset[::-1]
    return Normalization(
        scale=tuple(scale.tolist()), offset=tuple(offset.tolist()), is_bgr=config.do_flip_channel_order
    )
