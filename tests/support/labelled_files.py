"""Labelled data that names other files. Each function returns the data's path, and one of the files that it names."""

import json
from pathlib import Path


def coco():
    box = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1]}
    images, categories = [{"id": 1, "file_name": "1.png"}], [{"id": 1, "name": "cat"}]
    Path("coco.json").write_text(json.dumps({"images": images, "categories": categories, "annotations": [box]}))
    Path("1.png").write_text("pixels")
    return "coco.json", Path("1.png")


def table_of_images():
    Path("images.csv").write_text("file_name,label\n1.png,cat\n")
    Path("1.png").write_text("pixels")
    return "images.csv", Path("1.png")


def beir_judgements():
    Path("qrels").mkdir()
    Path("qrels/dev.tsv").write_text("query-id\tcorpus-id\tscore\nq\td\t1\n")
    Path("corpus.jsonl").write_text('{"_id": "d", "text": "a cat"}\n')
    return "qrels/dev.tsv", Path("corpus.jsonl")


NAMING_OTHERS = (coco, table_of_images, beir_judgements)
