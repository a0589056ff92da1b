"""How the tensors of an engine that was built with --uint8-images or --io-dtype relate to its source's.

An engine's own `inputs` say what it takes. `manifest.io.to_engine(feed)` makes those from the source's inputs, and
`AsSource(runner, manifest.io, signature)` is a runner with the source's tensors throughout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from modelgym_cli.errors import InputError
from modelgym_cli.settings.shapes import ShapeProfile
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.packing import packing_of
from modelgym_cli.tensors.profiles import Profile
from modelgym_cli.tensors.runner import Runner
from modelgym_cli.tensors.signature import Signature, TensorSpec

T = TypeVar("T")

# A word in the name of a plan that was built with --io-dtype fp16, which so needs no manifest to be run as one.
FP16_IO_PLAN_NAME = "mgym.fp16-io"
FP16_MAX = 65504
TO_CHANNELS_FIRST = (0, 3, 1, 2)
_TO_CHANNELS_LAST = (0, 2, 3, 1)
_UNCHANGED = (0, 1, 2, 3)
# The mean and the standard deviation of the pixels of photographs, roughly.
_PHOTO_MEAN, _PHOTO_STD = 120, 60


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """An image that the engine takes as uint8 NHWC in RGB, and that the source takes as `pixel * scale + offset`."""

    name: str
    """The input's name."""
    is_channels_first: bool
    """Whether the source takes NCHW."""
    is_bgr: bool
    """Whether the source takes the channels in reverse."""
    scale: tuple[float, ...]
    """The scale of each of the source's channels, in the source's order."""
    offset: tuple[float, ...]
    """The offset of each channel, in the same order."""

    def __post_init__(self) -> None:
        if len(self.scale) not in (1, 3) or len(self.offset) != len(self.scale) or not all(self.scale):
            raise ValueError("An image needs an offset and a scale other than 0 for each of 1 or 3 channels.")

    def engine_shape(self, shape: Sequence[T]) -> tuple[T, ...]:
        """Put the source's axes in the engine's order."""
        return tuple(shape[axis] for axis in (_TO_CHANNELS_LAST if self.is_channels_first else _UNCHANGED))

    def source_shape(self, shape: Sequence[T]) -> tuple[T, ...]:
        """Put the engine's axes in the source's order."""
        return tuple(shape[axis] for axis in (TO_CHANNELS_FIRST if self.is_channels_first else _UNCHANGED))

    def normalized(self, pixels: Array) -> Array:
        """Return the source's input for the engine's pixels."""
        ordered = pixels[..., ::-1] if self.is_bgr else pixels
        values = ordered * np.array(self.scale, np.float32) + np.array(self.offset, np.float32)
        return np.ascontiguousarray(values.transpose(self.source_shape(_UNCHANGED)))

    def pixels(self, values: Array) -> Array:
        """Return the engine's pixels that are nearest to the source's input."""
        channels_last = values.transpose(self.engine_shape(_UNCHANGED)).astype(np.float32)
        ordered = (channels_last - np.array(self.offset, np.float32)) / np.array(self.scale, np.float32)
        return _as_uint8(ordered[..., ::-1] if self.is_bgr else ordered)

    def like_a_photograph(self, noise: Array) -> Array:
        """Return the source's input for an image that has this noise's pattern and fills the range of pixels."""
        channels_last = noise.transpose(self.engine_shape(_UNCHANGED)).astype(np.float32)
        standard = (channels_last - channels_last.mean()) / (channels_last.std() or 1)
        return self.normalized(_as_uint8(_PHOTO_MEAN + _PHOTO_STD * standard)).astype(noise.dtype)

    def is_pixels(self, array: Array) -> bool:
        """Return whether an array is in the engine's form."""
        return array.dtype == np.uint8 and array.ndim == 4 and array.shape[-1] == len(self.scale)


def _as_uint8(values: Array) -> Array:
    return np.ascontiguousarray(np.clip(np.rint(np.nan_to_num(values)), 0, 255), np.uint8)


@dataclass(frozen=True, kw_only=True)
class EngineIo:
    """How an engine's tensors differ from its source's.

    It translates between the two. The default changes nothing, and is false.
    """

    image: ImageInput | None = None
    """The input that takes uint8 pixels, if there is one."""
    fp16: bool = False
    """Whether every other float input, and every float output, is fp16."""

    def __bool__(self) -> bool:
        return self.image is not None or self.fp16

    def check_source(self, source: Signature) -> None:
        """Refuse a model that lacks the engine's image."""
        if self.image and not any(spec.name == self.image.name and len(spec.axes) == 4 for spec in source.inputs):
            raise InputError(
                f"The engine takes the image '{self.image.name}', and the model has no such input.",
                "Give the ONNX file that it was built from.",
            )

    def engine_signature(self, source: Signature) -> Signature:
        """Return the source's signature with the engine's inputs and outputs."""
        inputs = tuple(map(self._engine_input, source.inputs))
        return replace(source, inputs=inputs, outputs=tuple(map(self._retyped, source.outputs)))

    def _engine_input(self, spec: TensorSpec) -> TensorSpec:
        if self.image is None or spec.name != self.image.name:
            return self._retyped(spec)
        return replace(spec, dtype="uint8", shape=(*self.image.engine_shape(spec.axes)[:3], len(self.image.scale)))

    def _retyped(self, spec: TensorSpec) -> TensorSpec:
        return replace(spec, dtype="float16") if self.fp16 and spec.is_float else spec

    def engine_profiles(self, profiles: Sequence[Profile]) -> tuple[Profile, ...]:
        """Return the source's profiles with the engine's axes."""
        return self._reordered(profiles, _TO_CHANNELS_LAST)

    def source_profiles(self, profiles: Sequence[Profile]) -> tuple[Profile, ...]:
        """Return the engine's profiles with the source's axes."""
        return self._reordered(profiles, TO_CHANNELS_FIRST)

    def _reordered(self, profiles: Sequence[Profile], order: Sequence[int]) -> tuple[Profile, ...]:
        if self.image is None or not self.image.is_channels_first:
            return tuple(profiles)
        name = self.image.name
        reordered = []
        for profile in profiles:
            bounds = profile[name]
            shapes = [tuple(shape[axis] for axis in order) for shape in (bounds.min, bounds.opt, bounds.max)]
            reordered.append({**profile, name: ShapeProfile(name, *shapes)})
        return tuple(reordered)

    def to_engine(self, feed: Mapping[str, Any]) -> Feed:
        """Return the engine's inputs for the source's. An image that is in the engine's form already stays as it is."""
        converted = {}
        for name, given in feed.items():
            array = np.asarray(given)
            if self.image and name == self.image.name:
                array = array if self.image.is_pixels(array) else self.image.pixels(array)
            elif self.fp16 and "float" in array.dtype.name:
                array = to_fp16(name, array)
            converted[name] = array
        return converted

    def to_source(self, feed: Mapping[str, Any]) -> Feed:
        """Return a feed with an image that is in the engine's form normalized for the source."""
        arrays = {name: np.asarray(array) for name, array in feed.items()}
        if self.image and self.image.name in arrays and self.image.is_pixels(arrays[self.image.name]):
            arrays[self.image.name] = self.image.normalized(arrays[self.image.name])
        return arrays

    def with_whole_pixels(self, feed: Feed) -> Feed:
        """Return the source's inputs with the image moved to the nearest one that the engine can be given."""
        if self.image is None:
            return feed
        values = feed[self.image.name]
        return feed | {self.image.name: self.image.normalized(self.image.pixels(values)).astype(values.dtype)}

    def with_photographs(self, generated: Feed) -> Feed:
        """Return generated inputs whose image is one that the engine can be given."""
        if self.image is None:
            return generated
        return generated | {self.image.name: self.image.like_a_photograph(generated[self.image.name])}


def to_fp16(name: str, array: Array) -> Array:
    """Round an input to fp16, and refuse a value that is too large for it."""
    try:
        with np.errstate(over="raise", under="ignore"):
            return array.astype(np.float16, copy=False)
    except FloatingPointError:
        largest = np.abs(array[np.isfinite(array)]).max()
        raise InputError(
            f"The input '{name}' is float16, which ends at {FP16_MAX}, and these values reach {largest:.6g}.",
            "Scale them down, or build the engine without --io-dtype.",
        ) from None


class AsSource:
    """A `Runner` with the source's tensors, around an engine or a rewritten graph that has its own."""

    def __init__(self, inner: Runner, io: EngineIo, source: Signature) -> None:
        self._inner = inner
        self._io = io
        self.inputs = source.inputs
        self.outputs = source.outputs
        self.profiles = io.source_profiles(inner.profiles)
        self.packing = packing_of(inner)

    def run(self, inputs: Mapping[str, Any], *, poison_outputs: bool = False) -> Feed:
        """Run on the source's inputs, or on uint8 pixels in the image's place. fp16 outputs come back as float32."""
        outputs = self._inner.run(self._io.to_engine(inputs), poison_outputs=poison_outputs)
        return widened(outputs) if self._io.fp16 else outputs


def widened(outputs: Feed) -> Feed:
    """Return the outputs with fp16 ones as float32, in which sums over them neither round nor overflow."""
    return {name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in outputs.items()}
