"""Texts that are tokenized several to a string get the tokens that they get alone."""

import pytest
from hypothesis import given, settings, strategies
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from modelgym_cli.data.joined_texts import JoiningTokenizer

SPECIAL = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PIECES = [
    "a",
    "b",
    "É",
    "\u0301",
    "東",
    "Σ",
    " ",
    "\n",
    "\0",
    "[",
    "]",
    "SEP",
    "[SEP",
    "[CLS]",
    "[MASK]",
    "😀",
    "a b a b",
]
LIMIT = 8


def bert():
    words = [*SPECIAL, "a", "b", "e", "##a", "##b", "##e", "東", "[", "]", "sep"]
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.enable_truncation(LIMIT)
    return tokenizer


@settings(deadline=None, database=None)
@given(strategies.lists(strategies.lists(strategies.sampled_from(PIECES), max_size=7).map("".join), min_size=1))
def test_the_tokens_are_the_tokenizers_own(texts):
    tokenizer = bert()
    texts = [text for text in texts * 5 if "[SEP]" not in text] + ["a b " * LIMIT, ""]
    split = JoiningTokenizer.of(tokenizer, LIMIT).encode(texts)
    alone = tokenizer.encode_batch(texts)
    assert split.ids.tolist() == [token for encoding in alone for token in encoding.ids]
    assert split.lengths.tolist() == [len(encoding) for encoding in alone]
    assert split.is_cut.tolist() == [bool(encoding.overflowing) for encoding in alone]


@pytest.mark.parametrize("text", ["a [SEP] b", "a " * 1000])
def test_some_texts_are_left_to_the_tokenizer(text):
    assert JoiningTokenizer.of(bert(), LIMIT).encode(["a", text]) is None


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.Metaspace()),
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Prepend("b")),
        lambda tokenizer: setattr(tokenizer, "post_processor", processors.TemplateProcessing("$A")),
        lambda tokenizer: tokenizer.enable_truncation(LIMIT, direction="left"),
        lambda tokenizer: tokenizer.add_tokens(["a "]),
    ],
)
def test_other_tokenizers_are_declined(change):
    tokenizer = bert()
    change(tokenizer)
    assert JoiningTokenizer.of(tokenizer, LIMIT) is None
