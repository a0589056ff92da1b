import errno
import shutil
from pathlib import Path

import pytest
import torch

from modelgym_cli import OnnxExporter
from modelgym_cli.export.processors import Processors
from modelgym_cli.graph.io import saving
from tests.support import checkpoints


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_model_and_its_processor_are_replaced_together(mgym, monkeypatch):
    checkpoints.save("bare")
    checkpoints.add_tokenizer(shutil.copytree("bare", "with_tokenizer"))
    mgym("export", "with_tokenizer", "-o", "out/m.onnx")
    Path("out/m.processor/notes.txt").write_text("mine")
    before = contents("out")
    assert "out/m.processor/tokenizer.json" in before

    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Processors, "write", lambda _, folder: (folder / "tokenizer.json").write_text("another"))
        patch.setattr(saving, "_write_single_file", fill_the_disk)
        assert "no room" in mgym("export", "bare", "-o", "out/m.onnx", code=3).stderr
    assert contents("out") == before

    # A checkpoint with no tokenizer still has a config, which names its labels.
    mgym("export", "bare", "-o", "out/m.onnx")
    assert set(contents("out")) == {"out/m.onnx", "out/m.processor/config.json", "out/m.processor/notes.txt"}

    OnnxExporter().export(torch.nn.Linear(4, 2), "out/m.onnx", input_shape=(2, 4))
    assert mgym("inspect", "out/m.onnx", "--json").json["export"]["processor"] is None
    assert set(contents("out")) == {"out/m.onnx", "out/m.processor/notes.txt"}
