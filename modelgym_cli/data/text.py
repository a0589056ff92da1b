"""Tokenizes text into a model's inputs."""

import copy
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.data.joined_texts import JoiningTokenizer, concatenated
from modelgym_cli.data.processor import TOKENIZER, Processor, read_settings
from modelgym_cli.errors import InputError, first_line, listing, require
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.axes import AxisRole, axis_roles
from modelgym_cli.tensors.batching import chunks, fill_batch
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature, TensorSpec, ValueRange

_log = logging.getLogger(__name__)

_MAKE_TOKENIZER = (
    ". If that has only a vocabulary, save a tokenizer.json in a copy of its folder, with transformers' "
    "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
)


class _Content(StrEnum):
    """What an input holds."""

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


class SpannedText(NamedTuple):
    """A text, with the start and end character of each of its tokens. Special tokens have none."""

    text: str
    spans: dict[int, tuple[int, int]]


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """The tokens of many texts, end to end and without padding."""

    ids: Array
    type_ids: Array | None
    """None where they are all 0."""
    lengths: Array
    is_cut: Array
    """For each text, whether it lost tokens."""
    spanned: Sequence[SpannedText]
    """It is empty unless spans were asked for."""

    @functools.cached_property
    def starts(self) -> Array:
        """Where each text begins in `ids`."""
        starts: Array = self.lengths.cumsum() - self.lengths
        return starts


class TextEncoder:
    """Tokenizes texts and pairs of texts for one model. Threads may share one."""

    def __init__(self, signature: Signature, processor: Processor, max_tokens: int) -> None:
        self._specs = {spec.name: spec for spec in signature.inputs}
        self._caches = _kv_cache_inputs(signature)
        self._contents = _contents_of_inputs(signature, self._caches)
        ids_input = next(name for name, content in self._contents.items() if content is _Content.IDS)
        self._valid_ids = signature.value_ranges.get(ids_input)
        self.has_mask = _Content.MASK in self._contents.values()
        settings = read_settings(processor.file("tokenizer_config.json"))
        self._tokenizer = _load_tokenizer(processor)
        self._pad_id = _pad_id(self._tokenizer, settings)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(max_tokens, direction=settings.get("truncation_side", "right"))
        self._max_tokens = max_tokens
        self._single_has_types = any(self._tokenizer.encode("a").type_ids)
        self._joining = JoiningTokenizer.of(self._tokenizer, max_tokens)

    def special_tokens(self, *, is_pair: bool) -> int:
        """Return how many tokens the tokenizer adds to every sample."""
        return int(self._tokenizer.num_special_tokens_to_add(is_pair))

    def encode(self, texts: Sequence[Any], *, with_spans: bool = False) -> Tokens:
        """Tokenize strings and pairs of strings, on every core."""
        has_types = self._single_has_types or set(map(type, texts)) != {str}
        if self._joining and not (has_types or with_spans) and (split := self._joining.encode(texts)):
            tokens = Tokens(ids=split.ids, type_ids=None, lengths=split.lengths, is_cut=split.is_cut, spanned=[])
        else:
            tokens = self._encode_each(texts, has_types, with_spans)
        _check_vocabulary(tokens.ids, self._valid_ids)
        return tokens

    def _encode_each(self, texts: Sequence[Any], has_types: bool, with_spans: bool) -> Tokens:
        encode = self._tokenizer.encode_batch if with_spans else self._tokenizer.encode_batch_fast
        encodings = encode(texts)
        lengths = np.fromiter(map(len, encodings), np.int64, len(encodings))
        ids = concatenated(encoding.ids for encoding in encodings)
        type_ids = concatenated(encoding.type_ids for encoding in encodings) if has_types else None
        is_cut = lengths >= self._max_tokens
        is_cut[is_cut] = [self._was_cut(texts[index], encodings[index]) for index in np.flatnonzero(is_cut).tolist()]
        spanned = list(map(_spanned, texts, encodings)) if with_spans else []
        return Tokens(ids=ids, type_ids=type_ids, lengths=lengths, is_cut=is_cut, spanned=spanned)

    def _was_cut(self, text: Any, encoding: Any) -> bool:
        # tokenizers 0.23.2 may stop at the limit and report no overflow, so then the text is tokenized whole.
        return bool(encoding.overflowing) or len(self._unlimited.encode_batch_fast([text])[0]) > self._max_tokens

    @functools.cached_property
    def _unlimited(self) -> Any:
        tokenizer = copy.copy(self._tokenizer)
        tokenizer.no_truncation()
        return tokenizer

    def feed(self, tokens: Tokens, rows: Array, length: int) -> Feed:
        """Return the model's inputs for the texts with these numbers, padded on the right to `length`."""
        lengths = tokens.lengths[rows]
        is_real = np.arange(length) < lengths[:, None]
        ends = lengths.cumsum()
        places = np.arange(ends[-1]) + (tokens.starts[rows] - (ends - lengths)).repeat(lengths)
        feed = {}
        for name, content in self._contents.items():
            padded = feed[name] = np.zeros(is_real.shape, self._specs[name].dtype)
            if content is _Content.IDS:
                padded.fill(self._pad_id)
                padded[is_real] = tokens.ids[places]
            elif content is _Content.MASK:
                padded[:] = is_real
            elif content is _Content.POSITIONS:
                padded[:] = np.arange(length)
            elif tokens.type_ids is not None:
                padded[is_real] = tokens.type_ids[places]
        for cache in self._caches:
            feed[cache.name] = _empty_cache(cache, len(rows))
        return feed


def tokenized(
    records: Iterable[tuple[str, ...]],
    signature: Signature,
    processor: Processor,
    batch: AxisRange,
    ranges: Mapping[str, AxisRange],
    truncation: Truncation,
) -> Iterator[Feed]:
    """Yield batches of tokens, cut to the longest sequence allowed and padded to the longest in each batch."""
    lengths = _sequence_lengths(token_input(signature), ranges)
    multiple = signature.limit_of(token_input(signature).axis_name(1)).multiple
    encoder = TextEncoder(signature, processor, lengths.max)
    truncation.max_tokens = lengths.max
    truncation.hint = _truncation_hint(signature, lengths.max)
    for group in chunks(records, batch.opt):
        tokens = encoder.encode([record[0] if len(record) == 1 else record for record in group])
        truncation.is_cut += tokens.is_cut.tolist()
        length = max(lengths.min, int(tokens.lengths.max()))
        length += -length % multiple
        yield fill_batch(encoder.feed(tokens, np.arange(len(group)), length), batch)


def token_input(signature: Signature) -> TensorSpec:
    """Return the input that takes the token ids, or raise an error if a tokenizer cannot fill the model's inputs."""
    contents = _contents_of_inputs(signature, _kv_cache_inputs(signature))
    return next(spec for spec in signature.inputs if contents.get(spec.name) is _Content.IDS)


def takes_tokens(signature: Signature) -> bool:
    """Return whether any input looks like token ids."""
    return any(_content_of(spec) is _Content.IDS for spec in signature.inputs)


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


def _spanned(text: str, encoding: Any) -> SpannedText:
    is_special = encoding.special_tokens_mask
    return SpannedText(text, {token: span for token, span in enumerate(encoding.offsets) if not is_special[token]})


def _check_vocabulary(ids: Array, valid: ValueRange | None) -> None:
    if valid and ids.max(initial=0) > valid.high:
        raise InputError(
            f"The tokenizer gives token {ids.max()}, but the model's table ends at {valid.high}.",
            "It belongs to another model. Give the right one with --processor.",
        )


def _empty_cache(spec: TensorSpec, rows: int) -> Array:
    sizes = [axis if isinstance(axis, int) else 0 for axis in spec.axes[1:]]
    return np.zeros([rows, *sizes], spec.dtype)


def _load_tokenizer(processor: Processor) -> Any:
    path = processor.required(TOKENIZER, "Text", _MAKE_TOKENIZER)
    tokenizer = _read_tokenizer(path)
    own = processor.own_tokenizer
    if own and own != path:
        with suppress(InputError):  # --processor may be there to replace a damaged file.
            if _read_tokenizer(own).get_vocab() != tokenizer.get_vocab():
                _log.warning("--processor has another vocabulary than %s, so answers may be wrong.", own)
    return tokenizer


def _read_tokenizer(path: Path) -> Any:
    tokenizers = require("tokenizers", "data", "Reading text")
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises plain Exception.
        raise InputError(f"{path} is damaged: {first_line(error)}", "Export or download it again.") from error


def _pad_id(tokenizer: Any, settings: Mapping[str, Any]) -> int:
    """Return the id of the padding token, which is 0 if the tokenizer names none."""
    pad_token = settings.get("pad_token")
    if isinstance(pad_token, dict):
        pad_token = pad_token.get("content")
    pad_id = tokenizer.token_to_id(pad_token) if pad_token else None
    return pad_id or 0
