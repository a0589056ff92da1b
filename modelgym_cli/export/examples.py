"""Makes example inputs for a transformers model, from its signature, its config and its processor."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers

from modelgym_cli.errors import InputError, listing
from modelgym_cli.export.checkpoint import Checkpoint
from modelgym_cli.export.job import Axes, Call, Tensors, image_limit
from modelgym_cli.export.processors import Processors
from modelgym_cli.export.request import ExportRequest
from modelgym_cli.tensors.resolving import DEFAULT_MAX_BATCH, DEFAULT_OPT_BATCH, DEFAULT_SEQ_LEN
from modelgym_cli.tensors.signature import AxisLimit, ValueRange

# transformers' names for a model's text, image, waveform and spectrogram input.
MAIN_INPUTS = ("input_ids", "pixel_values", "input_values", "input_features")

# These are enough to show the trace a dynamic axis.
_TRACED_BATCH = 2
_TRACED_LENGTH = 24
_DEFAULT_IMAGE_SIZE = 224
_DEFAULT_SAMPLING_RATE = 16000
# The lengths of the recordings that `build` tunes for and covers, unless flags say otherwise.
_USUAL_SECONDS = 2
_MAX_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Examples:
    """Inputs to trace a model on, with what is known of their axes and values."""

    tensors: Tensors
    axes: Axes
    limits: Mapping[str, AxisLimit] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that are not tensors."""
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)

    def __or__(self, other: "Examples") -> "Examples":
        """Join the examples of two kinds of input, such as images and texts."""
        return Examples(**{name: {**mine, **getattr(other, name)} for name, mine in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class Part:
    """The part of a model that goes into one ONNX file: how to call it, and on what."""

    examples: Examples
    call: Call
    component: str | None = None
    """None for the whole model."""


def arguments_of(module: Any) -> set[str]:
    """Return the names of the arguments of the module's `forward`."""
    return set(inspect.signature(module.forward).parameters)


def without_cache(module: Any) -> dict[str, bool]:
    """Return the arguments that turn off the module's key and value cache, if it has one."""
    return {"use_cache": False} if "use_cache" in arguments_of(module) else {}


@dataclass(frozen=True, kw_only=True)
class ExampleMaker:
    """Makes seeded examples for a checkpoint's model, or for any of its towers."""

    request: ExportRequest
    checkpoint: Checkpoint
    processors: Processors
    trained_length: int | None = None
    """The length to which a sentence encoder's texts are cut."""

    def main_input(self, module: Any) -> Examples:
        """Make examples of whichever kind of input the module takes."""
        makers: dict[str, Callable[[Any], Examples]] = {
            "input_ids": self.text,
            "pixel_values": self.image,
            "input_values": self.waveform,
            "input_features": self.spectrogram,
        }
        arguments = arguments_of(module)
        for name in (getattr(module, "main_input_name", ""), *MAIN_INPUTS):
            if name in MAIN_INPUTS and name in arguments:
                return makers[name](module)
        raise InputError(
            f"{type(module).__name__} takes {listing(sorted(arguments - {'kwargs'}))}, which mgym cannot make up.",
            "Write a function that returns the module and example inputs, and export it as file.py:function.",
        )

    def text(self, module: Any, batch_axis: str = "batch", config: Any = None) -> Examples:
        """Make token ids, with a mask and token types where the module uses them."""
        config = config or module.config.get_text_config()
        limit = self._sequence_limit(module, config)
        length = limit.default or 1
        if self.request.dynamic_seq:
            length = min(_TRACED_LENGTH, limit.max or _TRACED_LENGTH)
        ids = torch.randint(config.vocab_size, (_TRACED_BATCH, length), generator=_seeded())
        tensors = {"input_ids": ids}
        arguments = arguments_of(module)
        if "attention_mask" in arguments:
            tensors["attention_mask"] = torch.ones_like(ids)
        if self._has_token_types(config) and "token_type_ids" in arguments:
            tensors["token_type_ids"] = torch.zeros_like(ids)
        limits = {"sequence": limit}
        if batch_axis != "batch":
            limits[batch_axis] = AxisLimit(default=DEFAULT_OPT_BATCH, default_max=DEFAULT_MAX_BATCH)
        axes = {name: {0: batch_axis, 1: "sequence"} for name in tensors}
        return Examples(tensors=tensors, axes=axes, limits=limits)

    def image(self, module: Any) -> Examples:
        """Make images of the size that the processor gives."""
        config = getattr(module.config, "vision_config", module.config)
        height, width = _image_size(self.processors.settings, config)
        channels = getattr(config, "num_channels", 3)
        if not self.request.dynamic_image_size:
            pixels = _random_batch(channels, height, width)
            return Examples(tensors={"pixel_values": pixels}, axes={"pixel_values": {0: "batch"}})
        # Traced at its own size, a model would skip resizing its position embeddings.
        pixels = _random_batch(channels, height + 32, width + 64)
        can_interpolate = "interpolate_pos_encoding" in arguments_of(module)
        return Examples(
            tensors={"pixel_values": pixels},
            axes={"pixel_values": {0: "batch", 2: "height", 3: "width"}},
            limits={"height": image_limit(height), "width": image_limit(width)},
            options={"interpolate_pos_encoding": True} if can_interpolate else {},
        )

    def waveform(self, module: Any) -> Examples:
        """Make one second of audio samples, or a spectrogram for a model that takes one under that name."""
        if hasattr(module.config, "num_mel_bins"):
            return self.spectrogram(module, "input_values")
        settings = self.processors.settings
        rate = settings.get("sampling_rate", _DEFAULT_SAMPLING_RATE)
        tensors = {"input_values": _random_batch(rate)}
        if settings.get("return_attention_mask"):
            tensors["attention_mask"] = torch.ones(_TRACED_BATCH, rate, dtype=torch.long)
        return Examples(
            tensors=tensors,
            axes={name: {0: "batch", 1: "samples"} for name in tensors},
            limits={"samples": AxisLimit(default=_USUAL_SECONDS * rate, default_max=_MAX_SECONDS * rate)},
        )

    def spectrogram(self, module: Any, name: str = "input_features") -> Examples:
        """Make spectrograms with the model's feature extractor. Two lengths show which axis counts frames."""
        extractor = self.checkpoint.load(transformers.AutoFeatureExtractor)
        rate = extractor.sampling_rate
        rng = np.random.default_rng(0)

        def extract(seconds: int) -> Any:
            recording = 0.1 * rng.standard_normal(seconds * rate)
            return extractor([recording] * _TRACED_BATCH, sampling_rate=rate, return_tensors="pt")[name]

        usual = extract(_USUAL_SECONDS).float()
        longest = extract(_MAX_SECONDS)
        axes = {0: "batch"}
        limits = {}
        for index in range(1, usual.ndim):
            if usual.shape[index] != longest.shape[index]:
                axes[index] = "frames"
                limits["frames"] = AxisLimit(default=usual.shape[index], default_max=longest.shape[index])
        return Examples(tensors={name: usual}, axes={name: axes}, limits=limits)

    def _has_token_types(self, config: Any) -> bool:
        tokenizer = self.processors.tokenizer
        if tokenizer is not None and "token_type_ids" not in tokenizer.model_input_names:
            return False
        return getattr(config, "type_vocab_size", 0) >= 2

    def _sequence_limit(self, module: Any, config: Any) -> AxisLimit:
        positions = _max_positions(module, config)
        asked = self.request.seq_len
        if asked and positions and asked > positions:
            raise InputError(
                f"--seq-len is {asked}, but the model has {positions} positions.", f"Use {positions} or less."
            )
        default = min(length for length in (DEFAULT_SEQ_LEN, positions, self.trained_length) if length)
        return AxisLimit(max=positions, default=asked or default)


def _max_positions(module: Any, config: Any) -> int | None:
    """Return the longest sequence that the model has positions for, or None if it has no limit."""
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    for name, layer in module.named_modules():
        # RoBERTa and related models count positions from just after the padding index.
        if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
            positions = layer.num_embeddings - layer.padding_idx - 1
    return positions if positions and positions > 0 else None


def _image_size(settings: Mapping[str, Any], config: Any) -> tuple[int, int]:
    """Return the height and width that the processor's settings give, or else the model's config."""
    stated = settings.get("crop_size") if settings.get("do_center_crop") else settings.get("size")
    size: Any = stated or getattr(config, "image_size", _DEFAULT_IMAGE_SIZE)
    if isinstance(size, dict):
        if size.get("height"):
            return size["height"], size["width"]
        size = size.get("shortest_edge") or size.get("longest_edge") or _DEFAULT_IMAGE_SIZE
    if isinstance(size, int):
        return size, size
    height, width = size
    return height, width


def _random_batch(*sample_shape: int) -> torch.Tensor:
    return torch.randn((_TRACED_BATCH, *sample_shape), generator=_seeded())


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)
