"""Translates what timm and Ultralytics record about a model into the files that transformers would save."""

import ast
from collections.abc import Mapping
from typing import Any

from modelgym_cli.data.pixels.config import BICUBIC, BILINEAR, BOX, HAMMING, LANCZOS, NEAREST
from modelgym_cli.errors import InputError, first_line

_TIMM_FILTERS = {
    "nearest": NEAREST,
    "lanczos": LANCZOS,
    "bilinear": BILINEAR,
    "bicubic": BICUBIC,
    "box": BOX,
    "hamming": HAMMING,
}


def timm_settings(pretrained: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings for a timm model's `pretrained_cfg`."""
    height, width = pretrained.get("input_size", (224, 224))[-2:]
    crop_pct = pretrained.get("crop_pct") or 0.875
    interpolation = pretrained.get("interpolation") or "bicubic"
    return {
        "image_processor_type": "TimmWrapperImageProcessor",
        "do_resize": True,
        "size": {"shortest_edge": int(min(height, width) / crop_pct)},
        "resample": _TIMM_FILTERS.get(interpolation, interpolation),
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "crop_pct": crop_pct,
        "crop_mode": pretrained.get("crop_mode") or "center",
        "do_normalize": True,
        "image_mean": pretrained.get("mean"),
        "image_std": pretrained.get("std"),
    }


def ultralytics_files(metadata: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the config and the processor of an Ultralytics detector, by file name, from its metadata.

    Any other model has none.
    """
    # YOLOv5 records no task.
    if not {"names", "stride"} <= metadata.keys() or metadata.get("task", "detect") != "detect":
        return {}
    try:
        names = ast.literal_eval(str(metadata["names"]))
        labels = dict(enumerate(names)) if isinstance(names, list) else dict(names)
        size = ast.literal_eval(str(metadata.get("imgsz")))
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise InputError(
            f"The names or imgsz in the model's metadata cannot be read: {first_line(error)}",
            "Export it again, or add --processor with a folder whose config.json has id2label.",
        ) from error
    return {
        "config.json": {"model_type": "yolo", "id2label": labels},
        "preprocessor_config.json": {"image_processor_type": "Letterbox", "size": size},
    }
