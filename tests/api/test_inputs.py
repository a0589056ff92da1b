"""Which files travel to a cluster. Each set of data must read as well from a copy of those files alone."""

import json
import shutil
from pathlib import Path

import pytest

from modelgym_cli.api import inputs
from modelgym_cli.data.labelled.reading import read_labelled
from modelgym_cli.files.mirror import MIRROR_VARIABLE
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.tasks import TaskName
from tests.support import graphs

COCO = {
    "images": [{"id": 1, "file_name": "a.png"}],
    "categories": [{"id": 1, "name": "cat"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1]}],
}
TEXT = '{"_id": "1", "text": "a"}'
# The first file of each is the one that the user names.
LAYOUTS = {
    "coco": {"annotations/instances_val.json": json.dumps(COCO), "val/a.png": ""},
    "beir": {"qrels/test.tsv": "1\t1\t1", "corpus.jsonl": TEXT, "queries.jsonl": TEXT},
    "table": {"rows.csv": "file,label\nb/a.png,0\nFOLDER/c.png,1\n", "b/a.png": "", "c.png": ""},
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("FOLDER", str(folder)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_labelled_data_reads_from_the_files_that_are_sent(layout, tmp_path, monkeypatch):
    folder, mirror = tmp_path / "data", tmp_path / "mirror"
    write(folder, {**LAYOUTS[layout], "unused.png": ""})
    given = folder / next(iter(LAYOUTS[layout]))
    sent = inputs.of_labelled(str(given), None)
    assert set(sent) == {folder / name for name in LAYOUTS[layout]}
    write(Path(f"{mirror}{folder}"), {file.relative_to(folder): file.read_text() for file in sent})
    shutil.rmtree(folder)
    monkeypatch.setenv(MIRROR_VARIABLE, str(mirror))
    task = TaskName.DETECTION if layout == "coco" else TaskName.IMAGE_CLASSIFICATION
    assert read_labelled(Path(f"{mirror}{given}"), task, Source.open(graphs.convnet("m.onnx")).signature, None, None)


def test_a_factory_brings_its_modules_and_the_files_beside_it():
    wanted = ["f.py", "weights.pt", "layers/one.py", "layers/table.txt"]
    unwanted = [".env", "m.onnx", "out/m/model.engine.json", "venv/lib/site.py", "layers/__pycache__/one.pyc"]
    write(Path(), dict.fromkeys(wanted + unwanted, ""))
    assert set(inputs.of_model("f.py:make")) == set(map(Path, wanted))
    assert inputs.of_model("owner/name") == inputs.of_metric("accuracy") == []
