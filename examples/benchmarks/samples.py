"""Writes the samples on which the docs measure accuracy, from three public sources.

    python examples/benchmarks/samples.py SST2_FOLDER CRANFIELD_FOLDER OUTPUT_FOLDER

SST2_FOLDER is `data/SST2` of github.com/clairett/pytorch-sentiment-classification, and CRANFIELD_FOLDER is a clone of
github.com/oussbenk/cranfield-trec-dataset. The pictures come with scikit-image, which must be installed.
"""

import json
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path

import numpy as np
from PIL import Image

CALIBRATION_PICTURES = "astronaut.png brick.png camera.png coffee.png coins.png ihc.png rocket.jpg"
TEST_PICTURES = "chelsea.png clock_motion.png grass.png hubble_deep_field.jpg moon.png motorcycle_left.png retina.jpg"
QUERY_COUNT = 75


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write a text file, and make its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def write_sst2(source: Path, output: Path) -> None:
    """Write training sentences to calibrate on, test sentences, and the labelled development split."""
    train, test = (
        [row.split("\t")[0] for row in (source / name).read_text().splitlines()] for name in ("train.tsv", "test.tsv")
    )
    write_lines(output / "train-64.txt", train[:64])
    write_lines(output / "train-128.txt", train[:128])
    write_lines(output / "test-500.txt", test[-500:])
    shutil.copy(source / "dev.tsv", output / "sst2_dev.tsv")


def texts_by_position(path: Path, tag: str) -> dict[str, str]:
    """Return the text of each such element. Cranfield's judgements count queries and abstracts from 1."""
    texts = re.findall(f"<{tag}>(.*?)</{tag}>", path.read_text(), re.DOTALL)
    return {str(position): " ".join(text.split()) for position, text in enumerate(texts, start=1)}


def write_beir_texts(path: Path, texts: Mapping[str, str], wanted: set[str]) -> None:
    """Write the wanted texts as BEIR's corpus or queries."""
    write_lines(path, (json.dumps({"_id": key, "text": text}) for key, text in texts.items() if key in wanted))


def write_cranfield(source: Path, output: Path) -> None:
    """Write the first queries and their judged abstracts as a BEIR folder, and other abstracts to calibrate on."""
    abstracts = texts_by_position(source / "cran.all.1400.xml", "text")
    queries = texts_by_position(source / "cran.qry.xml", "title")
    rows = [row.split() for row in (source / "cranqrel.trec.txt").read_text().splitlines()]
    judgements = [(query, abstract, grade) for query, _, abstract, grade in rows if int(query) <= QUERY_COUNT]
    judged = {abstract for _, abstract, _ in judgements}

    write_beir_texts(output / "cranfield/corpus.jsonl", abstracts, judged)
    write_beir_texts(output / "cranfield/queries.jsonl", queries, {query for query, _, _ in judgements})
    write_lines(output / "cranfield/qrels/test.tsv", ["query-id\tcorpus-id\tscore", *map("\t".join, judgements)])
    others = [text for key, text in abstracts.items() if key not in judged]
    write_lines(output / "other-abstracts-64.txt", others[:64])


def write_crops(pictures: Sequence[str], count: int, output: Path) -> None:
    """Write seeded square crops of the pictures in turn, each at least half as wide as the shorter side."""
    output.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    images = [Image.open(str(resources.files("skimage.data") / name)).convert("RGB") for name in pictures]
    for number in range(count):
        image = images[number % len(images)]
        side = int(min(image.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(size - side + 1)) for size in image.size)
        image.crop((left, top, left + side, top + side)).save(output / f"{number:03}.png")


def main(sst2: Path, cranfield: Path, output: Path) -> None:
    """Write every set."""
    write_sst2(sst2, output)
    write_cranfield(cranfield, output)
    write_crops(CALIBRATION_PICTURES.split(), 64, output / "crops-64")
    write_crops(TEST_PICTURES.split(), 200, output / "other-crops-200")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
