"""How each family of image processors resizes, crops and pads.

Each function adds its steps to a plan. The rounding is that of the library it follows, since a size or an offset
that is one pixel off moves every pixel.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from modelgym_cli.data.pixels.config import BICUBIC, BILINEAR, ImageConfig, SizeRule, UnimplementedSettingError
from modelgym_cli.data.pixels.plan import Plan, Size

Geometry = Callable[[Plan, ImageConfig], Plan]

# ConvNeXt's processor, which ResNet uses too, crops below this size and stretches from it on.
_CONVNEXT_LARGEST_CROPPED = 384
_YOLOS_PATCH = 16
_LETTERBOX_GREY = (114,)


def standard(plan: Plan, config: ImageConfig) -> Plan:
    """Resize, crop the centre, and pad the right and bottom with what normalizes to zero."""
    if config.do_resize:
        plan = plan.resized(_size_by_rule(plan.size, config.size), config.resample)
    return _crop_and_pad(plan, config)


def convnext(plan: Plan, config: ImageConfig) -> Plan:
    """Keep the share `crop_pct` of the shortest edge, or for a large size stretch the whole image."""
    if config.do_resize:
        edge = _required(config.size.shortest_edge, "size")
        if edge < _CONVNEXT_LARGEST_CROPPED:
            size = _with_shortest_edge(plan.size, int(edge / _crop_pct(config)))
            plan = plan.resized(size, config.resample).centre_cropped((edge, edge))
        else:
            plan = plan.resized((edge, edge), config.resample)
    return _crop_and_pad(plan, config)


def levit(plan: Plan, config: ImageConfig) -> Plan:
    """Resize the shortest edge to 256/224 of what the settings say, and crop."""
    if edge := config.size.shortest_edge:
        config = replace(config, size=SizeRule(shortest_edge=int(256 / 224 * edge)))
    return standard(plan, config)


def poolformer(plan: Plan, config: ImageConfig) -> Plan:
    """Resize to the size over `crop_pct`, and crop."""
    width, height = (config.size.shortest_edge,) * 2 if config.size.shortest_edge else config.size.exact("size")
    return standard(plan, replace(config, size=_before_crop((width, height), config)))


def perceiver(plan: Plan, config: ImageConfig) -> Plan:
    """Crop the share of the shortest edge that `size` is of `crop_size`, and then resize."""
    if config.do_center_crop:
        (width, height), (whole_width, whole_height) = config.size.exact("size"), config.crop_size.exact("crop_size")
        edge = min(plan.size)
        plan = plan.centre_cropped((int(width / whole_width * edge) or 1, int(height / whole_height * edge) or 1))
    return standard(plan, replace(config, do_center_crop=False))


def yolos(plan: Plan, config: ImageConfig) -> Plan:
    """Resize as DETR does, rounded down to whole patches."""
    if config.do_resize and config.size.shortest_edge:
        width, height = (edge - edge % _YOLOS_PATCH for edge in _size_by_rule(plan.size, config.size))
        return _crop_and_pad(plan.resized((width, height), config.resample), config)
    return standard(plan, config)


def rounded_up(plan: Plan, config: ImageConfig) -> Plan:
    """Resize, with both edges rounded up to a multiple of `size_divisor`."""
    if config.do_resize:
        plan = plan.resized(_round_up(_size_by_rule(plan.size, config.size), config.size_divisor), config.resample)
    return _crop_and_pad(plan, config)


def rounded_down(plan: Plan, config: ImageConfig) -> Plan:
    """Shrink both edges to a multiple of `size_divisor`."""
    if not config.do_resize:
        return plan
    divisor = _required(config.size_divisor, "size_divisor")
    width, height = (max(edge // divisor, 1) * divisor for edge in plan.size)
    return plan.resized((width, height), config.resample)


def dpt(plan: Plan, config: ImageConfig) -> Plan:
    """Resize to a multiple of `ensure_multiple_of`. To keep the aspect ratio, take the scale that is nearer 1."""
    if config.do_resize:
        across, down = (new / old for new, old in zip(config.size.exact("size"), plan.size, strict=True))
        if config.keep_aspect_ratio:
            across = down = min(down, across, key=lambda scale: abs(1 - scale))
        multiple = _required(config.ensure_multiple_of, "ensure_multiple_of")
        width, height = round(across * plan.size[0] / multiple), round(down * plan.size[1] / multiple)
        plan = plan.resized((width * multiple, height * multiple), config.resample)
    return plan


def sam(plan: Plan, config: ImageConfig) -> Plan:
    """Resize the longest edge, and pad."""
    if config.do_resize:
        scale = _required(config.size.longest_edge, "size") / max(plan.size)
        plan = plan.resized((int(plan.size[0] * scale + 0.5), int(plan.size[1] * scale + 0.5)), config.resample)
    return _crop_and_pad(plan, config)


def owlv2(plan: Plan, config: ImageConfig) -> Plan:
    """Pad the right or bottom to a square, blur, and interpolate."""
    width, height = config.size.exact("size")
    if width != height:
        raise UnimplementedSettingError("size")
    if not (config.do_pad and config.do_rescale):
        raise UnimplementedSettingError("do_rescale" if config.do_pad else "do_pad")
    plan = plan.window(0, 0, (max(plan.size), max(plan.size)))
    return plan.interpolated((width, height), blurs=True) if config.do_resize else plan


def interpolated(plan: Plan, config: ImageConfig) -> Plan:
    """Resize with no antialiasing, and pad."""
    if config.resample != BILINEAR:
        raise UnimplementedSettingError("resample")
    if config.do_resize:
        plan = plan.interpolated(_size_by_rule(plan.size, config.size))
    return _crop_and_pad(plan, config)


def donut(plan: Plan, config: ImageConfig) -> Plan:
    """Resize the shortest edge, shrink the result to fit the page, and pad it with black on all sides."""
    page = config.size.exact("size")
    if config.do_resize:
        plan = plan.resized(_with_shortest_edge(plan.size, min(page)), config.resample)
    old_width, old_height = plan.size
    width, height = min(old_width, page[0]), min(old_height, page[1])
    if config.do_thumbnail and (width, height) != plan.size:
        if old_height > old_width:
            width = int(old_width * height / old_height)
        elif old_width > old_height:
            height = int(old_height * width / old_width)
        plan = plan.resized((width, height), config.resample or BICUBIC)
    return plan.centre_padded(page) if config.do_pad else plan


def swin2sr(plan: Plan, config: ImageConfig) -> Plan:
    """Mirror the right and bottom edges out to the next multiple of `size_divisor`, even from a multiple."""
    if not config.do_pad:
        return plan
    return plan.window(0, 0, _round_up((plan.size[0] + 1, plan.size[1] + 1), config.size_divisor), fill=None)


def timm(plan: Plan, config: ImageConfig) -> Plan:
    """Follow timm's evaluation transform, whose `crop_mode` is center, squash or border."""
    crop = config.crop_size.exact("crop_size")
    width, height = (math.floor(edge / _crop_pct(config)) for edge in crop)
    ratios = (plan.size[0] / width, plan.size[1] / height)
    if config.crop_mode == "squash":
        size = (width, height)
    elif config.crop_mode == "center" and width == height:
        size = _with_shortest_edge(plan.size, width)
    elif config.crop_mode in ("center", "border"):
        ratio = max(ratios) if config.crop_mode == "border" else min(ratios)
        size = (round(plan.size[0] / ratio), round(plan.size[1] / ratio))
    else:
        raise UnimplementedSettingError("crop_mode")
    plan = plan.resized(size, config.resample)
    # torchvision rounds a crop's offset to even, and puts an odd pixel of padding last.
    spare = (plan.size[0] - crop[0], plan.size[1] - crop[1])
    left, top = (round(pixels / 2) if pixels >= 0 else -(-pixels // 2) for pixels in spare)
    fill = tuple(round(255 * mean) for mean in config.image_mean) if config.crop_mode == "border" else (0,)
    return plan.window(left, top, crop, fill)


def letterbox(plan: Plan, config: ImageConfig) -> Plan:
    """Letterbox the image to `size`."""
    return letterboxed(plan, config.size.exact("size"))


def letterboxed(plan: Plan, size: Size) -> Plan:
    """Scale the whole image to fit, and centre it on grey, as YOLO's makers do."""
    scale = min(size[0] / plan.size[0], size[1] / plan.size[1])
    fitted = plan.interpolated((round(plan.size[0] * scale), round(plan.size[1] * scale)))
    return fitted.centre_padded(size, _LETTERBOX_GREY)


def fitted(original: Size, planned: Plan, size: Size, resample: int) -> Plan:
    """Plan for a model that cannot take the processor's size: crop if the processor does, and otherwise stretch."""
    plan = Plan(size=original)
    if not planned.is_cropped:
        return plan.resized(size, resample)
    edge = max(round(min(original) * min(planned.scale)), *size)
    return plan.resized(_with_shortest_edge(original, edge), resample).centre_cropped(size)


def _crop_and_pad(plan: Plan, config: ImageConfig) -> Plan:
    if config.do_center_crop:
        plan = plan.centre_cropped(config.crop_size.exact("crop_size"))
    if config.do_pad and config.pad_size:
        width, height = config.pad_size.exact("pad_size")
        # transformers refuses an image that is larger than pad_size. It stays whole here, and then fails to fit.
        size = (max(width, plan.size[0]), max(height, plan.size[1]))
        plan = replace(plan.window(0, 0, size), unpadded=plan.size)
    return plan


def _size_by_rule(size: Size, rule: SizeRule) -> Size:
    if rule.shortest_edge and rule.longest_edge:
        return _within_edges(size, rule.shortest_edge, rule.longest_edge)
    if rule.shortest_edge:
        return _with_shortest_edge(size, rule.shortest_edge)
    if rule.max_width and rule.max_height:
        scale = min(rule.max_width / size[0], rule.max_height / size[1])
        return int(size[0] * scale), int(size[1] * scale)
    return rule.exact("size")


def _with_shortest_edge(size: Size, edge: int) -> Size:
    longest = int(edge * max(size) / min(size))
    return (edge, longest) if size[0] <= size[1] else (longest, edge)


def _within_edges(size: Size, shortest: int, longest: int) -> Size:
    """Scale to the shortest edge, or less where the other edge would pass the longest."""
    short, long = sorted(size)
    edge = longest * short / long if long / short * shortest > longest else shortest
    if round(edge) == short:
        return size
    scaled = (round(edge), int(edge * long / short))
    return scaled if size[0] < size[1] else (scaled[1], scaled[0])


def _before_crop(size: Size, config: ImageConfig) -> SizeRule:
    width, height = (int(edge / _crop_pct(config)) for edge in size)
    return SizeRule(shortest_edge=width) if size[0] == size[1] else SizeRule(width=width, height=height)


def _round_up(size: Size, divisor: int) -> Size:
    divisor = divisor or 1
    return math.ceil(size[0] / divisor) * divisor, math.ceil(size[1] / divisor) * divisor


def _crop_pct(config: ImageConfig) -> float:
    if not config.crop_pct or config.crop_pct < 0:
        raise UnimplementedSettingError("crop_pct")
    return config.crop_pct


def _required(value: int | None, setting: str) -> int:
    if not value:
        raise UnimplementedSettingError(setting)
    return value
