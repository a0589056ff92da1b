"""The files that the manual's examples take for granted, tiny and seeded, under the names that the pages use."""

from pathlib import Path

from tests.support import answering, graphs


def text_model(name):
    answering.write_tokenizer()
    Path(answering.encoder()).rename(name)


def texts(name):
    answering.write_lines(name, answering.sentences(16))


# What makes each file, given its name. A folder with the name of a Hub id stands in for that model.
MAKERS = {
    "model.onnx": text_model,
    "m.onnx": graphs.mlp,
    "sentences.txt": texts,
}

# What makes the variables that a page's Python uses and does not set.
VARIABLES = {}


def supply(name):
    """Make the file of this name, if it is one of the examples' and the page has not made it."""
    name = name.rstrip("/")
    if name in MAKERS and not Path(name).exists():
        MAKERS[name](name)
