"""Tokenizes text into a model's inputs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from modelgym_cli.data.processor import Processor, read_settings
from modelgym_cli.data.text_records import Record
from modelgym_cli.errors import InputError, first_line, listing, require
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import chunks, fill_batch
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import axis_roles
from modelgym_cli.tensors.signature import Signature, TensorSpec


def tokenized(
    records: Iterable[Record],
    signature: Signature,
    processor: Processor,
    batch: AxisRange,
    ranges: Mapping[str, AxisRange],
) -> Iterator[Feed]:
    """Cut to the longest sequence allowed, and padded to the longest in each batch."""
    roles = axis_roles(signature.inputs)
    caches = [spec for spec in signature.inputs if "past" in map(roles.get, spec.dynamic_axes().values())]
    fields = {spec.name: _field_for(spec) for spec in signature.inputs if spec not in caches}
    if list(fields.values()).count("ids") != 1 or None in fields.values():
        shapes = listing(f"{spec.name} {spec.dtype} {spec.shape_text()}" for spec in signature.inputs)
        raise InputError(f"A tokenizer cannot fill this model's inputs: {shapes}.", "Give the samples as a .npz file.")
    spec = signature.inputs[0]
    axis = spec.axes[1]
    lengths = AxisRange(axis, axis, axis) if isinstance(axis, int) else ranges[spec.axis_name(1)]
    tokenizer, pad_id = _load_tokenizer(processor)
    tokenizer.no_padding()
    tokenizer.enable_truncation(lengths.max)
    valid = signature.value_ranges.get(next(name for name, field in fields.items() if field == "ids"))
    for group in chunks(records, batch.opt):
        encodings = [tokenizer.encode(*record) for record in group]
        length = max(lengths.min, *(len(encoding.ids) for encoding in encodings))
        for encoding in encodings:
            encoding.pad(length, pad_id=pad_id)
        if valid and (largest := max(max(encoding.ids) for encoding in encodings)) > valid.high:
            raise InputError(
                f"The tokenizer gives token {largest}, but the model's table ends at {valid.high}.",
                "It belongs to another model. Give the right one with --processor.",
            )
        feed = {
            name: np.array([range(length) if field == "positions" else getattr(e, field or "") for e in encodings])
            for name, field in fields.items()
        }
        for cache in caches:
            feed[cache.name] = np.zeros([len(group), *(a if isinstance(a, int) else 0 for a in cache.axes[1:])])
        yield fill_batch(feed, batch)


def _field_for(spec: TensorSpec) -> str | None:
    name = spec.name.lower()
    if len(spec.axes) != 2:
        return None
    for word, field in (("mask", "attention_mask"), ("type", "type_ids"), ("segment", "type_ids")):
        if word in name:
            return field
    return None if spec.is_float else "positions" if "position" in name else "ids"


def _load_tokenizer(processor: Processor) -> tuple[Any, int]:
    tokenizers = require("tokenizers", "data", "Reading text")
    path = processor.required("tokenizer.json", "Text")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises plain Exception.
        raise InputError(f"{path} is damaged: {first_line(error)}", "Export or download it again.") from error
    pad = read_settings(processor.file("tokenizer_config.json")).get("pad_token")
    pad = pad.get("content") if isinstance(pad, dict) else pad
    return tokenizer, (tokenizer.token_to_id(pad) if pad else None) or 0
