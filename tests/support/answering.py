"""Small models with a processor beside them, as a foreign file has it, for the tests of `run` and `Pipeline`."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support import graphs
from tests.support.text_encoders import HEADS, text_encoder

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijklmnop"]


def write_json(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(content))


def write_tokenizer(limit=24):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(WORDS[:4])
    tokenizer.save("tokenizer.json")
    write_json("tokenizer_config.json", {"pad_token": "[PAD]", "model_max_length": limit})


def encoder(head="mean", **options):
    """Save m.onnx, whose output is `y`, and its tokenizer."""
    write_tokenizer()
    return text_encoder(head=HEADS[head], **options)


def lookup(table, shape, last="logits = Identity(rows)", batch="batch"):
    """Save m.onnx, which has no mask and gives each token its row of the table."""
    write_tokenizer()
    text = f"""lookup (int64[{batch}, sequence] input_ids) => (float[{shape}] logits) {{
        rows = Gather(table, input_ids)
        {last}
    }}"""
    return graphs.write("m.onnx", text, table=np.asarray(table, np.float32), axis1=graphs.i64([1]))


def sentences(count, longest=20):
    rng = np.random.default_rng(count)
    return [" ".join(rng.choice(WORDS[4:], rng.integers(1, longest + 1))) for _ in range(count)]


def token_ids(text, limit=24):
    return [2, *[WORDS.index(word) for word in text.split()][: limit - 2], 3]


def each_alone(texts, output="y", limit=24):
    """Return the model's output for each text, run by itself with no padding."""
    from modelgym_cli.cpu.session import CpuSession

    session = CpuSession(Path("m.onnx"))
    feeds = [np.array([token_ids(text, limit)]) for text in texts]
    return [session.run({"input_ids": ids, "attention_mask": np.ones_like(ids)})[output][0] for ids in feeds]


def write_lines(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name
