"""Tokenizes short texts several to a string, which gives the same tokens for less of the GIL's time.

Each string that a tokenizer is given costs a Python object to make, read and free, all under the GIL, and with many
cores that is what limits the rate. A tokenizer of BERT's kind never looks across a space. So texts can be joined with
its own separator token between spaces, and their tokens split at that token afterwards.
"""

import array
import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from modelgym_cli.compat.python import Self
from modelgym_cli.tensors.feeds import Array

_TEXTS_IN_A_STRING = 16
# Texts that are far past the limit are better left to the tokenizer's own truncation.
_MOST_CHARACTERS_A_TOKEN = 8
_WORD_SPLITTERS = ("BertPreTokenizer", "Whitespace")
_CHARACTER_NORMALIZERS = ("BertNormalizer", "NoneType")


class SplitTokens(NamedTuple):
    """The tokens of several texts end to end, each text's number of them, and whether it was cut."""

    ids: Array
    lengths: Array
    is_cut: Array


class JoiningTokenizer:
    """Gives each text a first token, its own tokens cut on the right, and a separator."""

    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self._first, self._separator = tokenizer.encode("").ids
        self._joint = f" {tokenizer.id_to_token(self._separator)} "
        self._max_tokens = max_tokens
        self._tokenizer = copy.copy(tokenizer)
        self._tokenizer.no_truncation()

    @classmethod
    def of(cls, tokenizer: Any, max_tokens: int) -> Self | None:
        """Return one that stands for this tokenizer, or None unless it is sure to give the same tokens."""
        added = tokenizer.get_added_tokens_decoder()
        sample = tokenizer.encode("a")
        is_of_berts_kind = (
            type(tokenizer.pre_tokenizer).__name__ in _WORD_SPLITTERS
            and type(tokenizer.normalizer).__name__ in _CHARACTER_NORMALIZERS
            and tokenizer.truncation["direction"] == "right"
            and sample.special_tokens_mask == [1, 0, 1]
            and sample.ids[-1] in added
            and not any(" " in token.content for token in added.values())
        )
        return cls(tokenizer, max_tokens) if is_of_berts_kind else None

    def encode(self, texts: Sequence[str]) -> SplitTokens | None:
        """Return the tokens, or None if these texts must be tokenized one by one."""
        starts = range(0, len(texts), _TEXTS_IN_A_STRING)
        strings = [self._joint.join(texts[start : start + _TEXTS_IN_A_STRING]) + self._joint for start in starts]
        if sum(map(len, strings)) > len(texts) * self._max_tokens * _MOST_CHARACTERS_A_TOKEN:
            return None
        encodings = self._tokenizer.encode_batch_fast(strings, add_special_tokens=False)
        ids = concatenated(encoding.ids for encoding in encodings)
        ends = np.flatnonzero(ids == self._separator) + 1
        if len(ends) != len(texts):  # A text holds the separator itself.
            return None
        lengths = np.diff(ends, prepend=0)
        ids = np.insert(ids, ends - lengths, self._first)
        lengths += 1
        is_cut = lengths > self._max_tokens
        if is_cut.any():
            places = np.arange(len(ids)) - (lengths.cumsum() - lengths).repeat(lengths)
            ids = ids[(places < self._max_tokens - 1) | (places == lengths.repeat(lengths) - 1)]
        return SplitTokens(ids, np.minimum(lengths, self._max_tokens), is_cut)


def concatenated(lists: Iterable[list[int]]) -> Array:
    """Return lists of tokens as one array. The standard library converts them faster than NumPy does."""
    joined = array.array("I")
    for values in lists:
        joined.fromlist(values)
    return np.frombuffer(joined, np.uintc)
