"""Tiny models whose answers can be worked out by hand, each with a processor beside it."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import graphs
from tests.support.graphs import f32, i64

WORDS = ["[UNK]", "good", "bad", "film", "ann", "lee", "rome", "##s"]
_TEXT_INPUTS = "int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask"
_SUMMED = """rows = Gather(table, input_ids)\n mask = Cast<to = 1>(attention_mask)\n wide = Unsqueeze(mask, last)
    kept = Mul(rows, wide)\n {output} = ReduceSum<keepdims = 0>(kept, second)"""


def save_config(head, labels, **more):
    config = {"architectures": [f"Tiny{head}"], "id2label": dict(enumerate(labels)), **more}
    Path("config.json").write_text(json.dumps(config))


def _table(width, values):
    tokenizer = Tokenizer(models.WordPiece({word: number for number, word in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    return f32([values.get(word, [0] * width) for word in WORDS])


def bag_of_words(path, output="logits", **values):
    """Write a model that adds up a vector for each word."""
    width = len(next(iter(values.values())))
    text = f"g ({_TEXT_INPUTS}) => (float[batch, {width}] {output}) {{ {_SUMMED.format(output=output)} }}"
    return graphs.write(path, text, table=_table(width, values), last=i64([2]), second=i64([1]))


def sentiment(path, **values):
    save_config("ForSequenceClassification", ["NEGATIVE", "POSITIVE"])
    return bag_of_words(path, **{"good": [0, 1], "bad": [1, 0], **values})


def tagger(path, **tags):
    """Write a model that gives each word piece the tag that is named for it."""
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    save_config("ForTokenClassification", names)
    text = f"g ({_TEXT_INPUTS}) => (float[batch, sequence, 4] logits) {{ logits = Gather(table, input_ids) }}"
    return graphs.write(path, text, table=_table(4, {word: np.eye(4)[names.index(tag)] for word, tag in tags.items()}))


def colours(path, order=(0, 1, 2)):
    """Write a model whose classes are an image's mean red, green and blue."""
    save_config("ForImageClassification", ["Red", "dark green", "blue, azure"])
    text = """g (float[batch, 3, 8, 8] pixel_values) => (float[batch, 3] logits) {
        means = ReduceMean<axes = [2, 3], keepdims = 0>(pixel_values)\n logits = MatMul(means, w) }"""
    return graphs.write(path, text, w=f32(np.eye(3)[list(order)]))


def write_rows(path, *rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def reviews(path="rows.csv", labels=("negative", "positive")):
    """Write 40 reviews. Ten of the 20 bad ones also say "film"."""
    rows = [f"good,{labels[1]}"] * 20 + [f"bad,{labels[0]}"] * 10 + [f"bad film,{labels[0]}"] * 10
    return write_rows(path, "text,label", *rows)


def labelled_vectors(model, path="data.npz", rows=200):
    """Save inputs for `graphs.mlp`, labelled with its own answers."""
    x = graphs.normal(rows, 64, seed=9)
    np.savez(path, x=x, label=graphs.run_exact(model, x=x)["logits"].argmax(axis=1))
    return path
