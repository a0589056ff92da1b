"""The types of image processor that mgym implements, with the defaults that a saved file may leave out.

tests/data/pixels/test_processor_types.py holds every row to transformers' own class.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelgym_cli.data.pixels import geometry
from modelgym_cli.data.pixels.config import BICUBIC, BILINEAR, LANCZOS
from modelgym_cli.data.pixels.geometry import Geometry


@dataclass(frozen=True, kw_only=True)
class ProcessorType:
    """What one class of image processor does."""

    geometry: Geometry
    defaults: Mapping[str, Any]
    """A switch, such as do_center_crop, is implemented for this type only if it has a default here."""


def _type(steps: Geometry, size: Any, resample: int, statistics: Mapping[str, Any], **more: Any) -> ProcessorType:
    """Make a row. A `size` that is one number is a square, unless `default_to_square` is off."""
    always = {"do_resize": True, "do_rescale": True, "do_normalize": True, "default_to_square": True}
    return ProcessorType(geometry=steps, defaults={**always, "size": size, "resample": resample, **statistics, **more})


def _crop(size: int, *, is_on: bool = True) -> dict[str, Any]:
    return {"do_center_crop": is_on, "crop_size": size}


_HALF = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_OPENAI = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_UNNORMALIZED = {"do_normalize": False}

_BY_EDGE: dict[str, Any] = {"default_to_square": False}
_MAY_CROP: dict[str, Any] = {"do_center_crop": False}
_DETR_SIZE = {"shortest_edge": 800, "longest_edge": 1333}
_DETR: dict[str, Any] = {"do_pad": True, "max_size": 1333, **_BY_EDGE}
_DPT: dict[str, Any] = {"keep_aspect_ratio": False}
_SQUARE_224, _SQUARE_640 = {"height": 224, "width": 224}, {"height": 640, "width": 640}

_CLIP = _type(geometry.standard, 224, BICUBIC, _OPENAI, **_crop(224), **_BY_EDGE)
_DETECTOR = _type(geometry.standard, _DETR_SIZE, BILINEAR, _IMAGENET, **_DETR)
_MASKFORMER = _type(geometry.rounded_up, _DETR_SIZE, BILINEAR, _IMAGENET, size_divisor=32, **_DETR)
_MOBILENET = _type(geometry.standard, 256, BILINEAR, _HALF, **_crop(224), **_BY_EDGE)
_TIPS = _type(geometry.standard, 448, BILINEAR, _UNNORMALIZED, **_MAY_CROP)

# Each key is a class's name without ImageProcessor.
PROCESSOR_TYPES = {
    "Beit": _type(geometry.standard, 224, BICUBIC, _HALF, **_crop(224, is_on=False)),
    "Bit": _CLIP,
    "Blip": _type(geometry.standard, 384, BICUBIC, _OPENAI, **_MAY_CROP),
    "Chameleon": _type(
        geometry.standard, 512, LANCZOS, {"image_mean": 1}, rescale_factor=0.0078, **_crop(512), **_BY_EDGE
    ),
    "ChineseCLIP": _CLIP,
    "CLIP": _CLIP,
    "ConditionalDetr": _DETECTOR,
    "ConvNext": _type(geometry.convnext, 384, BICUBIC, _HALF, crop_pct=0.875, **_MAY_CROP, **_BY_EDGE),
    "DeformableDetr": _DETECTOR,
    "DeiT": _type(geometry.standard, 256, BICUBIC, _HALF, **_crop(224)),
    "DepthPro": _type(geometry.interpolated, 1536, BILINEAR, _HALF),
    "Detr": _DETECTOR,
    "DINOv3ViT": _type(geometry.standard, 224, BILINEAR, _IMAGENET),
    "Donut": _type(geometry.donut, {"height": 2560, "width": 1920}, BILINEAR, _HALF, do_thumbnail=True, do_pad=True),
    "DPT": _type(geometry.dpt, 384, BICUBIC, _HALF, **_DPT),
    "EfficientNet": _type(
        geometry.standard, 346, BICUBIC, _HALF, rescale_offset=False, include_top=True, **_crop(289, is_on=False)
    ),
    "Flava": _type(geometry.standard, 224, BICUBIC, _OPENAI, **_crop(224)),
    "Gemma3": _type(geometry.standard, 224, BILINEAR, _HALF),
    "GLPN": _type(geometry.rounded_down, {}, BILINEAR, _UNNORMALIZED, size_divisor=32),
    "GotOcr2": _type(geometry.standard, 384, BICUBIC, _OPENAI),
    "GroundingDino": _DETECTOR,
    "Idefics": _type(geometry.standard, 224, BICUBIC, _OPENAI),
    "LayoutLMv3": _type(geometry.standard, 224, BILINEAR, _HALF),
    "Levit": _type(geometry.levit, 224, BICUBIC, _IMAGENET, **_crop(224), **_BY_EDGE),
    "Llava": _CLIP,
    "Mask2Former": _MASKFORMER,
    "MaskFormer": _MASKFORMER,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _type(
        geometry.standard, 224, BICUBIC, _UNNORMALIZED, do_flip_channel_order=True, **_crop(256), **_BY_EDGE
    ),
    "OneFormer": _type(geometry.standard, _DETR_SIZE, BILINEAR, _IMAGENET, max_size=1333, **_BY_EDGE),
    "Ovis2": _type(geometry.standard, 384, BICUBIC, _OPENAI),
    "Owlv2": _type(geometry.owlv2, 960, BILINEAR, _OPENAI, do_pad=True),
    "OwlViT": _type(geometry.standard, 768, BICUBIC, _OPENAI, **_crop(768, is_on=False)),
    "Perceiver": _type(geometry.perceiver, 224, BICUBIC, _IMAGENET, **_crop(256)),
    "PI0": _type(
        geometry.standard, {"max_height": 224, "max_width": 224}, BICUBIC, _HALF, do_pad=True, pad_size=224, **_BY_EDGE
    ),
    "PoolFormer": _type(geometry.poolformer, 224, BICUBIC, _IMAGENET, crop_pct=0.9, **_crop(224), **_BY_EDGE),
    "PPChart2Table": _type(geometry.standard, 1024, BICUBIC, _OPENAI, **_MAY_CROP),
    "PromptDepthAnything": _type(geometry.dpt, 384, BICUBIC, _HALF, **_DPT),
    "Pvt": _type(geometry.standard, 224, BICUBIC, _IMAGENET, **_MAY_CROP),
    "RfDetr": _type(geometry.interpolated, _DETR_SIZE, BILINEAR, _IMAGENET, **_DETR),
    "RTDetr": _type(geometry.standard, _SQUARE_640, BILINEAR, _IMAGENET, do_normalize=False, do_pad=False, **_BY_EDGE),
    "Sam": _type(geometry.sam, {"longest_edge": 1024}, BILINEAR, _IMAGENET, do_pad=True, pad_size=1024),
    "Sam2": _type(geometry.standard, 1024, BILINEAR, _IMAGENET),
    "Sam3": _type(geometry.standard, 1008, BILINEAR, _HALF),
    "Sapiens2": _type(geometry.standard, {"height": 1024, "width": 768}, BILINEAR, _IMAGENET),
    "Segformer": _type(geometry.standard, 512, BILINEAR, _IMAGENET),
    "SegGpt": _type(geometry.standard, 448, BICUBIC, _IMAGENET),
    "Siglip": _type(geometry.standard, _SQUARE_224, BICUBIC, _HALF, **_MAY_CROP, **_BY_EDGE),
    "SuperPoint": _type(geometry.standard, {"height": 480, "width": 640}, BILINEAR, _UNNORMALIZED, **_BY_EDGE),
    "Swin2SR": _type(geometry.swin2sr, {}, BILINEAR, _UNNORMALIZED, do_pad=True, size_divisor=8),
    "TextNet": _type(geometry.rounded_up, 640, BILINEAR, _IMAGENET, size_divisor=32, **_BY_EDGE),
    "TimmWrapper": _type(geometry.timm, {}, BICUBIC, _IMAGENET, crop_pct=0.875, **_crop(224)),
    "Tipsv2": _TIPS,
    "Tipsv2Dpt": _TIPS,
    "ViT": _type(geometry.standard, 224, BILINEAR, _HALF, **_MAY_CROP),
    "Yolos": _type(geometry.yolos, _DETR_SIZE, BILINEAR, _IMAGENET, **_DETR),
    # Ultralytics' models come with no processor, so this type is mgym's own.
    "Letterbox": _type(geometry.letterbox, 640, BILINEAR, _UNNORMALIZED),
}

# The steps of a file that names no type, such as one written by hand.
UNTYPED = _type(geometry.standard, {}, BILINEAR, {}, do_pad=False, do_flip_channel_order=False, **_MAY_CROP)

# Settings that leave the model's pixel_values as they are: they are about labels, masks, text or a second image,
# or are parameters of a step that has a switch of its own.
WITHOUT_EFFECT = """
    image_processor_type feature_extractor_type processor_class transformers_version _* architecture data_config
    data_format device disable_grouping return_* do_convert_rgb image_num_channels feature_size padding_side max_size
    format do_convert_annotations *reduce_labels num_labels ignore_index segmentation_* mask_* class_info_file
    metadata num_text repo_path keypoint_* prompt_scale_to_meter apply_ocr ocr_lang tesseract_config *seq_length
    codebook_* input_size_patches total_mask_patches min_patches max_patches pan_and_scan_* use_covering_area_grid
""".split()  # noqa: SIM905
