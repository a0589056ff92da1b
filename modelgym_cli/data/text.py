"""Tokenizes text into a model's inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from modelgym_cli.data.processor import Processor, read_settings
from modelgym_cli.data.text_records import Record
from modelgym_cli.errors import InputError, first_line, listing, require
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.axes import AxisRole, axis_roles
from modelgym_cli.tensors.batching import chunks, fill_batch
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature, TensorSpec, ValueRange


class _Content(StrEnum):
    """What an input holds. Except for positions, each value is an attribute of a tokenizer's Encoding."""

    IDS = "ids"
    MASK = "attention_mask"
    TYPE_IDS = "type_ids"
    POSITIONS = "positions"


@dataclass(kw_only=True)
class Truncation:
    """Which texts were too long. It is filled in as they are tokenized."""

    is_cut: list[bool] = field(default_factory=list)
    """For each text so far, whether it lost tokens. Rows that only fill a batch are not listed."""
    max_tokens: int = 0
    hint: str = ""
    """How to make room for longer texts."""


def tokenized(
    records: Iterable[Record],
    signature: Signature,
    processor: Processor,
    batch: AxisRange,
    ranges: Mapping[str, AxisRange],
    truncation: Truncation,
) -> Iterator[Feed]:
    """Yield batches of tokens, cut to the longest sequence allowed and padded to the longest in each batch."""
    caches = _kv_cache_inputs(signature)
    contents = _contents_of_inputs(signature, caches)
    ids_input = next(name for name, content in contents.items() if content is _Content.IDS)
    lengths = _sequence_lengths(signature.inputs[0], ranges)
    tokenizer, pad_id = _load_tokenizer(processor)
    tokenizer.no_padding()
    tokenizer.enable_truncation(lengths.max)
    truncation.max_tokens = lengths.max
    truncation.hint = _truncation_hint(signature, lengths.max)
    for group in chunks(records, batch.opt):
        encodings = [tokenizer.encode(*record) for record in group]
        truncation.is_cut += [bool(encoding.overflowing) for encoding in encodings]
        length = max(lengths.min, *(len(encoding.ids) for encoding in encodings))
        for encoding in encodings:
            encoding.pad(length, pad_id=pad_id)
        feed = {name: _stack(encodings, content) for name, content in contents.items()}
        _check_vocabulary(feed[ids_input], signature.value_ranges.get(ids_input))
        for cache in caches:
            feed[cache.name] = _empty_cache(cache, len(group))
        yield fill_batch(feed, batch)


def _kv_cache_inputs(signature: Signature) -> list[TensorSpec]:
    past_axes = {axis for axis, role in axis_roles(signature.inputs).items() if role == AxisRole.PAST}
    return [spec for spec in signature.inputs if past_axes.intersection(spec.dynamic_axes().values())]


def _contents_of_inputs(signature: Signature, caches: Sequence[TensorSpec]) -> dict[str, _Content]:
    """Return what to put in each input that is not a cache. Exactly one must take the token ids."""
    specs = [spec for spec in signature.inputs if spec not in caches]
    contents = {}
    for spec in specs:
        if content := _content_of(spec):
            contents[spec.name] = content
    if len(contents) < len(specs) or list(contents.values()).count(_Content.IDS) != 1:
        shapes = listing(f"{spec.name} {spec.dtype} {spec.shape_text()}" for spec in signature.inputs)
        raise InputError(f"A tokenizer cannot fill this model's inputs: {shapes}.", "Give the samples as a .npz file.")
    return contents


def _content_of(spec: TensorSpec) -> _Content | None:
    name = spec.name.lower()
    if len(spec.axes) != 2:
        return None
    if "mask" in name:
        return _Content.MASK
    if "type" in name or "segment" in name:
        return _Content.TYPE_IDS
    if spec.is_float:
        return None
    return _Content.POSITIONS if "position" in name else _Content.IDS


def _sequence_lengths(spec: TensorSpec, ranges: Mapping[str, AxisRange]) -> AxisRange:
    axis = spec.axes[1]
    if isinstance(axis, int):
        return AxisRange(axis, axis, axis)
    return ranges[spec.axis_name(1)]


def _truncation_hint(signature: Signature, length: int) -> str:
    spec = signature.inputs[0]
    if isinstance(spec.axes[1], int):
        return "The model's length is fixed. To keep more, export it with a larger --seq-len."
    axis = spec.axis_name(1)
    limit = signature.axis_limits.get(axis)
    if limit and limit.max == length:
        return "The model takes no more."
    if axis_roles(signature.inputs)[axis] == AxisRole.SEQUENCE:
        return "A larger --seq-len keeps more."
    return f"A larger --dim {axis}=N keeps more."


def _stack(encodings: Sequence[Any], content: _Content) -> Array:
    if content is _Content.POSITIONS:
        return np.array([range(len(encoding.ids)) for encoding in encodings])
    return np.array([getattr(encoding, content) for encoding in encodings])


def _check_vocabulary(ids: Array, valid: ValueRange | None) -> None:
    if valid and ids.max() > valid.high:
        raise InputError(
            f"The tokenizer gives token {ids.max()}, but the model's table ends at {valid.high}.",
            "It belongs to another model. Give the right one with --processor.",
        )


def _empty_cache(spec: TensorSpec, rows: int) -> Array:
    sizes = [axis if isinstance(axis, int) else 0 for axis in spec.axes[1:]]
    return np.zeros([rows, *sizes])


def _load_tokenizer(processor: Processor) -> tuple[Any, int]:
    """Return the tokenizer, and the id of its padding token, which is 0 if it names none."""
    tokenizers = require("tokenizers", "data", "Reading text")
    path = processor.required("tokenizer.json", "Text")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises plain Exception.
        raise InputError(f"{path} is damaged: {first_line(error)}", "Export or download it again.") from error
    pad_token = read_settings(processor.file("tokenizer_config.json")).get("pad_token")
    if isinstance(pad_token, dict):
        pad_token = pad_token.get("content")
    pad_id = tokenizer.token_to_id(pad_token) if pad_token else None
    return tokenizer, pad_id or 0
