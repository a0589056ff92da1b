"""The files that the manual's examples take for granted, tiny and seeded, under the names that the pages use."""

import csv
import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from tests.docs.runner import run_mgym
from tests.support import answering, graphs
from tests.support.text_encoders import text_encoder

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DETECTOR = "facebook/detr-resnet-50"
IMAGENET = ("--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225")

# Models, as folders with the names of Hub ids


def text_checkpoint(name, model_class="BertForSequenceClassification"):
    from tests.support import checkpoints

    folder = checkpoints.save(name, model_class=model_class, num_hidden_layers=1, max_position_embeddings=512)
    checkpoints.add_tokenizer(folder)
    if model_class == "BertModel":
        checkpoints.add_pooling(folder, "pooling_mode_mean_tokens")


def detector_checkpoint(name):
    from tests.support import checkpoints

    checkpoints.save(name, "yolos", num_hidden_layers=1, patch_size=32)
    size = {"shortest_edge": 800, "longest_edge": 1333}
    Path(name, "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "DetrImageProcessor", "size": size})
    )


def exported(hub_id):
    """Return a maker that exports the model once for all the pages."""

    def make(name):
        store = Path(os.environ["MGYM_CACHE"]).with_name("exported") / name
        if not store.exists():
            supply(hub_id)
            run_mgym("export", hub_id, "--exporter", "torchscript", "-o", store / name)
        shutil.copytree(store, ".", dirs_exist_ok=True)

    return make


def built(name):
    model = Path(name).with_suffix(".onnx").name
    supply(model)
    run_mgym("build", model)


# ONNX files from elsewhere


def token_vectors(name):
    Path(name).parent.mkdir()
    token_lookup(name)
    for file in Path().glob("tokenizer*.json"):
        file.rename(Path(name).parent / file.name)


def token_lookup(name):
    Path(answering.lookup(graphs.normal(20, 4), "batch, sequence, 4")).rename(name)


def detector_with_nms(name):
    text = """g (float[1, 16, 4] x) => (int64[kept, 3] picked) {
        boxes = Sigmoid(x)
        sizes = ReduceMean<axes = [2]>(boxes)
        scores = Transpose<perm = [0, 2, 1]>(sizes)
        picked = NonMaxSuppression(boxes, scores, most)
    }"""
    graphs.write(name, text, most=graphs.i64([5]))


def merged_decoder(name):
    text = """g (float[batch, 8] x, bool[1] use_cache_branch) => (float[batch, 8] y) {
        y = If(use_cache_branch) <
            then_branch = cached () => (float[batch, 8] a) { a = Relu(x) },
            else_branch = first () => (float[batch, 8] b) { b = Neg(x) }
        >
    }"""
    graphs.write(name, text)


def yolo_factory(name):
    Path(name).write_text("from tests.support.detectors import yolo as make\n")


# Data


def sentences():
    rng = np.random.default_rng(0)
    words = ["the", "a", "cat", "dog", "sat", "ran", "on", "mat"]
    return [" ".join(rng.choice(words, rng.integers(2, 12))) for _ in range(16)]


def labelled_texts(name):
    with Path(name).open("w") as file:
        csv.writer(file).writerows([("text", "label"), *((text, row % 2) for row, text in enumerate(sentences()))])


def images(name):
    Path(name).mkdir()
    rng = np.random.default_rng(list(name.encode()))
    for index in range(4):
        Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).save(f"{name}/{index}.png")


def calibration_cache(name):
    """Write a cache with every tensor, as TensorRT's calibrator does."""
    supply("resnet.onnx")
    supply("images")
    flags = ("--data", "images", *IMAGENET, "--method", "entropy", "--all-tensors")
    run_mgym("calibrate", "resnet.onnx", *flags, "-o", name)


MAKERS = {
    EMBEDDER: lambda name: text_checkpoint(name, "BertModel"),
    CLASSIFIER: text_checkpoint,
    "bert-base-uncased": text_checkpoint,
    DETECTOR: detector_checkpoint,
    "model.onnx": exported(EMBEDDER),
    "sst2.onnx": exported(CLASSIFIER),
    "model.engine": built,
    "minilm.onnx": text_encoder,
    "bert.onnx": token_lookup,
    "onnx/model.onnx": token_vectors,
    "detector.onnx": detector_with_nms,
    "decoder_merged.onnx": merged_decoder,
    "resnet.onnx": graphs.convnet,
    "yolo.py": yolo_factory,
    "sentences.txt": lambda name: answering.write_lines(name, sentences()),
    "dev.csv": labelled_texts,
    "images": images,
    "photos": images,
    "samples": images,
    "calibration.cache": calibration_cache,
}


def supply(name):
    """Make the file of this name, if it is one of the examples' and the page has not made it."""
    if name in MAKERS and not Path(name).exists():
        MAKERS[name](name)


def own_module():
    import torch

    class Net(torch.nn.Module):
        """Takes the floats, the token ids and the images of the page's three calls."""

        def forward(self, images=None, input_ids=None, attention_mask=None, mode="fast"):
            return images * 2 if input_ids is None else (input_ids * attention_mask).float()

    ids = torch.arange(16).reshape(2, 8)
    return {"net": Net(), "ids": ids, "mask": torch.ones_like(ids), "images": torch.ones(2, 3, 64, 96)}


# What makes the variables that a page's Python uses and does not set.
VARIABLES = {"docs/exporting.md": own_module, "docs/building.md": lambda: {"my_logger": logging.getLogger("mine")}}
