"""Example inputs for a transformers model, from its signature, its config and its processor."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers

from modelgym_cli.errors import InputError, listing
from modelgym_cli.export.checkpoint import Checkpoint
from modelgym_cli.export.job import Axes, Tensors, image_limit
from modelgym_cli.export.processors import Processors
from modelgym_cli.export.request import ExportRequest
from modelgym_cli.tensors.profiles import DEFAULT_MAX_BATCH, DEFAULT_OPT_BATCH, DEFAULT_SEQ_LEN
from modelgym_cli.tensors.signature import AxisLimit, ValueRange

# Enough to show the trace a dynamic axis.
_TRACE_LENGTH = 24
_DEFAULT_IMAGE_SIZE = 224
_USUAL_SECONDS, _MOST_SECONDS = 2, 5
MAIN_INPUTS = ("input_ids", "pixel_values", "input_values", "input_features")


@dataclass(frozen=True)
class Examples:
    tensors: Tensors
    axes: Axes
    limits: Mapping[str, AxisLimit] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that are not tensors."""
    value_ranges: Mapping[str, ValueRange] = field(default_factory=dict)

    def __or__(self, other: "Examples") -> "Examples":
        return Examples(**{name: {**mine, **getattr(other, name)} for name, mine in vars(self).items()})


def arguments_of(module: Any) -> set[str]:
    return set(inspect.signature(module.forward).parameters)


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class ExampleMaker:
    request: ExportRequest
    checkpoint: Checkpoint
    processors: Processors
    trained_length: int | None = None

    def main(self, module: Any) -> Examples:
        takes = arguments_of(module)
        named = [getattr(module, "main_input_name", None), *MAIN_INPUTS]
        kind = next((name for name in named if name in MAIN_INPUTS and name in takes), None)
        if kind is None:
            raise InputError(
                f"{type(module).__name__} takes {listing(sorted(takes - {'kwargs'}))}, which mgym cannot make up.",
                "Write a function that returns the module and example inputs, and export it as file.py:function.",
            )
        makers = (self.text, self.image, self.waveform, self.spectrogram)
        return makers[MAIN_INPUTS.index(kind)](module)

    def text(self, module: Any, rows: str = "batch", config: Any = None) -> Examples:
        config = config or module.config.get_text_config()
        limit = self._sequence_limit(module, config)
        length = min(_TRACE_LENGTH, limit.max or _TRACE_LENGTH) if self.request.dynamic_seq else limit.default or 1
        ids = torch.randint(config.vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
        tensors = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
        takes, tokenizer = arguments_of(module), self.processors.tokenizer
        gives_types = tokenizer is None or "token_type_ids" in tokenizer.model_input_names
        if not gives_types or getattr(config, "type_vocab_size", 0) < 2:
            takes.discard("token_type_ids")
        tensors = {name: each for name, each in tensors.items() if name in takes or name == "input_ids"}
        counts = {} if rows == "batch" else {rows: AxisLimit(1, None, DEFAULT_OPT_BATCH, DEFAULT_MAX_BATCH)}
        return Examples(tensors, {name: {0: rows, 1: "sequence"} for name in tensors}, {"sequence": limit, **counts})

    def _sequence_limit(self, module: Any, config: Any) -> AxisLimit:
        longest = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
        for name, part in module.named_modules():
            # RoBERTa and its kin count positions from just after the padding index.
            if name.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
                longest = part.num_embeddings - part.padding_idx - 1
        longest, asked = longest if longest and longest > 0 else None, self.request.seq_len
        if asked and longest and asked > longest:
            raise InputError(f"--seq-len is {asked}, but the model has {longest} positions.", f"Use {longest} or less.")
        return AxisLimit(1, longest, asked or min(n for n in (DEFAULT_SEQ_LEN, longest, self.trained_length) if n))

    def image(self, module: Any) -> Examples:
        config, settings = getattr(module.config, "vision_config", module.config), self.processors.settings
        stated = settings.get("crop_size") if settings.get("do_center_crop") else settings.get("size")
        size = stated or getattr(config, "image_size", _DEFAULT_IMAGE_SIZE)
        if isinstance(size, dict):
            edge = size.get("shortest_edge") or size.get("longest_edge") or _DEFAULT_IMAGE_SIZE
            size = (size["height"], size["width"]) if size.get("height") else edge
        height, width = (size, size) if isinstance(size, int) else size
        channels = getattr(config, "num_channels", 3)
        if not self.request.dynamic_image_size:
            return Examples({"pixel_values": _noise(2, channels, height, width)}, {"pixel_values": {0: "batch"}})
        # Traced at its own size, a model would skip resizing its position table.
        pixels = _noise(2, channels, height + 32, width + 64)
        limits = {"height": image_limit(height), "width": image_limit(width)}
        options = dict.fromkeys({"interpolate_pos_encoding"} & arguments_of(module), True)
        return Examples(
            {"pixel_values": pixels}, {"pixel_values": {0: "batch", 2: "height", 3: "width"}}, limits, options
        )

    def waveform(self, module: Any) -> Examples:
        if hasattr(module.config, "num_mel_bins"):
            return self.spectrogram(module, "input_values")
        settings = self.processors.settings
        rate = settings.get("sampling_rate", 16000)
        tensors = {"input_values": _noise(2, rate)}
        if settings.get("return_attention_mask"):
            tensors["attention_mask"] = torch.ones(2, rate, dtype=torch.long)
        limit = AxisLimit(1, None, _USUAL_SECONDS * rate, _MOST_SECONDS * rate)
        return Examples(tensors, {name: {0: "batch", 1: "samples"} for name in tensors}, {"samples": limit})

    def spectrogram(self, module: Any, name: str = "input_features") -> Examples:
        """The extractor shows the layout, and which axis grows with the recording."""
        extractor = self.checkpoint.load(transformers.AutoFeatureExtractor)
        rate, rng = extractor.sampling_rate, np.random.default_rng(0)
        short, long = (
            extractor([0.1 * rng.standard_normal(seconds * rate)] * 2, sampling_rate=rate, return_tensors="pt")
            for seconds in (_USUAL_SECONDS, _MOST_SECONDS)
        )
        features, longer = short[name].float(), long[name]
        growing = {axis: "frames" for axis in range(1, features.ndim) if features.shape[axis] != longer.shape[axis]}
        limits = {title: AxisLimit(1, None, features.shape[i], longer.shape[i]) for i, title in growing.items()}
        return Examples({name: features}, {name: {0: "batch", **growing}}, limits)
