"""Reads how a model's images are to be prepared, from its processor or from --mean and --std."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelgym_cli.data.processor import Processor
from modelgym_cli.errors import InputError
from modelgym_cli.settings.data import DataOptions


@dataclass(frozen=True, kw_only=True)
class Normalization:
    """The model's value is `pixel * scale + offset`. Both have one value, or one for each of the model's channels."""

    scale: tuple[float, ...] = (1.0,)
    offset: tuple[float, ...] = (0.0,)
    is_bgr: bool = False


@dataclass(frozen=True, kw_only=True)
class ImageSettings:
    """Every step from a decoded image to a model's input."""

    stated: Mapping[str, Any]
    normalization: Normalization


def read_image_settings(processor: Processor, options: DataOptions) -> ImageSettings:
    """Return the settings that --mean and --std give, or else the processor's."""
    if options.mean is not None:
        # A mean above 1 is in the pixels' own units.
        rescale = max(options.mean) <= 1 and max(options.std or ()) <= 1
        stated = {"do_rescale": rescale, "image_mean": options.mean, "image_std": options.std}
    else:
        stated = processor.feature_settings()
        if not stated:
            processor.required("preprocessor_config.json", "An image", ", or --mean and --std")
    return ImageSettings(stated=stated, normalization=_normalization(stated))


def _normalization(stated: Mapping[str, Any]) -> Normalization:
    factor = stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1.0
    if not (stated.get("do_normalize", True) and "image_mean" in stated):
        return Normalization(scale=(factor,))
    mean, std = np.ravel(stated["image_mean"]), np.ravel(stated["image_std"])
    if len({mean.size, std.size} - {1}) > 1:
        raise InputError(
            f"The mean and std have {mean.size} and {std.size} values.",
            "Give --mean and --std one value, or one for each channel.",
        )
    mean, std = np.broadcast_arrays(mean, std)
    return Normalization(scale=tuple((factor / std).tolist()), offset=tuple((-mean / std).tolist()))
