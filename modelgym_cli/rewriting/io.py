"""Works out what --uint8-images and --io-dtype mean for one model, and refuses a model that they do not suit."""

from collections.abc import Mapping
from dataclasses import replace

from modelgym_cli.data.image_settings import read_image_settings, stated_image_settings
from modelgym_cli.errors import InputError, listing
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.io import IoSettings
from modelgym_cli.tensors.engine_io import FP16_MAX, EngineIo, ImageInput
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.signature import Signature, TensorSpec

_GREY, _RGB = 1, 3


def resolve_io(settings: IoSettings, source: Source, options: DataOptions, profile: Profile) -> EngineIo:
    """Return how the engine's tensors will relate to the source's. `options` name the image's normalization."""
    image = None
    if settings.uint8_images:
        spec = _image_input(source.signature, profile)
        axis, channels = _channels(spec, profile) or (0, 0)
        unscaled = ImageInput(
            name=spec.name, is_channels_first=axis == 1, is_bgr=False, scale=(1.0,) * channels, offset=(0.0,) * channels
        )
        if not states_normalization(source, options):
            raise InputError(
                "--uint8-images needs to know how pixels are normalized, and the model has no image processor.",
                "Add --processor with the model's Hub id or folder, or --mean and --std. "
                "For pixels from 0 to 1 they are --mean 0 --std 1.",
            )
        image = with_normalization(unscaled, source, options)
    return EngineIo(image=image, fp16=settings.io_dtype is not None)


def states_normalization(source: Source, options: DataOptions) -> bool:
    """Return whether --mean or a processor says how the source's images are normalized."""
    return options.mean is not None or bool(stated_image_settings(source.processor(options)))


def with_normalization(image: ImageInput, source: Source, options: DataOptions) -> ImageInput:
    """Return the image with the normalization that --mean and --std give, or else the source's processor."""
    stated = read_image_settings(source.processor(options), options).normalization
    channels = len(image.scale)
    if not {len(stated.scale), len(stated.offset)} <= {1, channels} or not all(stated.scale):
        raise InputError(
            f"The normalization has the scales {listing(f'{scale:.4g}' for scale in stated.scale)}, "
            f"and the channels of '{image.name}' number {channels}.",
            "Give --mean and --std one value, or one for each channel.",
        )
    scale, offset = (tuple(map(float, each)) * (channels // len(each)) for each in (stated.scale, stated.offset))
    return replace(image, scale=scale, offset=offset, is_bgr=stated.is_bgr and channels == _RGB)


def _image_input(signature: Signature, profile: Profile) -> TensorSpec:
    """Return the one input that is an image. Beside a colour image, one with a single channel is taken for a mask."""
    channels = {spec: found[1] for spec in signature.inputs if (found := _channels(spec, profile))}
    floats = [spec for spec in channels if spec.is_float]
    images = [spec for spec in floats if channels[spec] == _RGB] or floats
    images = [spec for spec in images if spec.name == "pixel_values"] or images
    if len(images) == 1:
        return images[0]
    if images:
        raise InputError(
            f"--uint8-images cannot tell which input is the image: {_described(images)}.", "Drop --uint8-images."
        )
    if already := [spec for spec in channels if spec.dtype == "uint8"]:
        raise InputError(f"The input '{already[0].name}' is uint8 already.", "Drop --uint8-images.")
    raise InputError(
        f"--uint8-images needs an image input, and the model takes {_described(list(signature.inputs))}.",
        "An image is a float NCHW or NHWC tensor with 1 or 3 channels. Drop the flag, or fix the channels with --dim.",
    )


def _channels(spec: TensorSpec, profile: Profile) -> tuple[int, int] | None:
    """Return the channel axis and its size, if the input is shaped as an image. The profile may be what fixes it."""
    if len(spec.axes) != 4:
        return None
    bounds = profile[spec.name]
    for axis in (1, 3):
        if bounds.min[axis] == bounds.max[axis] and bounds.max[axis] in (_GREY, _RGB):
            return axis, bounds.max[axis]
    return None


def _described(specs: list[TensorSpec]) -> str:
    return listing(f"{spec.name} {spec.dtype} {spec.shape_text()}" for spec in specs)


def refuse_measured_overflow(signature: Signature, amax: Mapping[str, float]) -> None:
    """Refuse an fp16 input or output that the calibration data took past fp16's range."""
    for spec in (*signature.inputs, *signature.outputs):
        if spec.dtype == "float16" and amax.get(spec.name, 0) > FP16_MAX:
            raise InputError(
                f"'{spec.name}' reaches {amax[spec.name]:.6g} on the calibration data, and fp16 ends at {FP16_MAX}.",
                "Drop --io-dtype.",
            )
