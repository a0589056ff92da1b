"""Every bad input ends in a message that names its cause, a next step, exit code 2, and no file written."""

import itertools
import os
import random
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.support import fuzz, graphs

MODEL_COMMANDS = (
    "build {}",
    "inspect {}",
    "verify {} --no-engine",
    "eval {} --no-engine --data d.npz",
    "calibrate {} --data d.npz",
    "bench {}",
    "tune {}",
)
# Each file or command line, with a part of the message that no other cause would give.
BAD_MODELS = {
    "gone.onnx": "gone.onnx does not exist",
    "empty.onnx": "empty.onnx is empty",
    "cut.onnx": "cut.onnx is cut short",
    "lfs.onnx": "lfs.onnx is a Git LFS pointer",
    "page.onnx": "page.onnx is an HTML page",
    "zipped.onnx": "zipped.onnx is a zip archive",
    "noise.onnx": "noise.onnx is not an ONNX model",
    "folder.onnx": "folder.onnx is a folder",
    "pipe.onnx": "pipe.onnx is a pipe",
    "bare.onnx": "ww.weights is missing",
    "escaping.onnx": "'../weights', which is outside",
    "nested.onnx": "over 16 deep",
}
BAD_COMMANDS = {
    "build future.onnx": "opset 99",
    "build m.onnx -o m.onnx": "m.onnx is also an input",
    "build m.onnx -o future.onnx": "would replace the model future.onnx",
    "build m.onnx -o folder.engine": "folder.engine is a folder",
    "build m.onnx -o m.onnx/inside.engine": "m.onnx is not a writable folder",
    "build m.onnx -o new/": "new/ is a folder. Give a file name",
    "build m.onnx --precision fp12": "'fp12' is not a precision",
    "build m.onnx --int8": "activations' ranges",
    "build m.onnx --int8 --calib-table noise.onnx": "table noise.onnx: it is a binary file",
    "build m.onnx --int8 --calib-table huge.cache": "over 256 MiB",
    "build m.onnx --min-batch 9 --max-batch 2": "min 9, max 2",
    "build m.onnx --max-batch 99999999999999999999": "--max-batch is 99999999999999999999",
    "build m.onnx --dim btch=3": "'btch', which is not a dynamic axis",
    "build m.onnx --shapes x:1x3x3": "'x' has 2 axes, but its range has 3",
    "build m.onnx --pin batch": "Cannot read --pin batch",
    "build m.onnx --keep-fp32 nothing*": "nothing* matches no node",
    "build m.onnx --workspace-gb nan": "--workspace-gb is nan",
    "build m.onnx --sdk cuda": "'cuda' is not an SDK",
    "build m.onnx --calib-data pickled.npy": "pickled objects",
    "verify m.onnx": "there is no m.engine",
    "verify m.onnx empty.onnx": "empty.onnx is empty",
    "verify m.onnx page.onnx": "page.onnx is an HTML page",
    "verify m.onnx --no-engine --atol -1": "not negative",
    "verify m.onnx --no-engine --data wide.npz": "'x' has shape [2, 65]",
    "verify m.onnx --no-engine --data folder.onnx": "folder.onnx holds no samples",
    "verify m.onnx --no-engine --data words.txt": "tokenizer cannot fill",
    "verify m.onnx --no-engine --batch-size 2000000000": "2000000000x64 is over",
    "verify m.onnx --no-engine --report m.onnx": "m.onnx is also an input",
    "eval m.onnx --data d.npz": "there is no m.engine",
    "eval m.onnx --no-engine --data d.npz": "d.npz has no array 'label'",
    "eval m.onnx --no-engine --data cut.npz": "cut.npz is not a whole .npz file",
    "calibrate m.onnx --data d.npz --method best": "'best' is not a calibration method",
    "calibrate m.onnx --data d.npz -o d.npz": "d.npz is also an input",
    "calibrate m.onnx --data cut.npz": "Cannot read cut.npz as NumPy data",
    "bench m.onnx m.onnx": "an ONNX model, not an engine",
    "bench m.onnx --batch-sizes 2000000000": "2000000000x64 is over",
    "package m.onnx --triton repo": "an ONNX model, not an engine",
    "package gone.engine --triton repo": "gone.engine does not exist",
    "package empty.onnx --triton repo": "empty.onnx is empty",
    "export m.onnx": "m.onnx is a file",
    "export ./gone": "gone does not exist",
    "export folder.onnx": "folder.onnx has no config.json",
    "export gone.pt2": "gone.pt2 does not exist",
    "export words.txt --opset x": "Invalid value for '--opset'",
    "frobnicate": "No such command 'frobnicate'",
}
CAUSES = {
    command.format(model): cause for (model, cause), command in itertools.product(BAD_MODELS.items(), MODEL_COMMANDS)
} | BAD_COMMANDS


def nested(depth):
    """Return a graph with this many If nodes, one inside another."""
    result = helper.make_tensor_value_info("y", 1, [1])
    if not depth:
        return helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "leaf", [], [result])
    branch = helper.make_node("If", ["flag"], ["y"], then_branch=nested(depth - 1), else_branch=nested(0))
    return helper.make_graph([branch], "branch", [], [result])


@pytest.fixture
def files():
    graphs.write_samples("d.npz", graphs.mlp("m.onnx"))
    whole = Path("m.onnx").read_bytes()
    contents = {
        "empty.onnx": b"",
        "cut.onnx": whole[: len(whole) // 2],
        "lfs.onnx": b"version https://git-lfs.github.com/spec/v1\n",
        "page.onnx": b"<!DOCTYPE html><title>404</title>",
        "zipped.onnx": Path("d.npz").read_bytes(),
        "noise.onnx": random.Random(0).randbytes(4000),
        "cut.npz": Path("d.npz").read_bytes()[:300],
        "words.txt": b"a cat\n",
        "huge.cache": b"TRT-100300-MinMaxCalibration\n" + b"x: 3c010204\n" * 9,
        "nested.onnx": helper.make_model(nested(20)).SerializeToString(),
    }
    for name, content in contents.items():
        Path(name).write_bytes(content)
    os.truncate("huge.cache", 2**30)
    Path("folder.onnx").mkdir()
    Path("folder.engine").mkdir()
    os.mkfifo("pipe.onnx")
    np.save("pickled.npy", np.array([{}], object))
    np.savez("wide.npz", x=graphs.normal(2, 65))
    model = onnx.load("m.onnx")
    model.opset_import[0].version = 99
    onnx.save(model, "future.onnx")
    onnx.save(onnx.load("m.onnx"), "bare.onnx", save_as_external_data=True, location="ww.weights")
    Path("escaping.onnx").write_bytes(Path("bare.onnx").read_bytes().replace(b"ww.weights", b"../weights"))
    Path("ww.weights").unlink()


def modification_times():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


@pytest.mark.parametrize("line", CAUSES)
def test_refused(mgym, files, line):
    before = modification_times()
    error = mgym(*shlex.split(line), "--json", code=2).json["error"]
    assert CAUSES[line] in error["message"]
    assert error["hint"]
    assert modification_times() == before


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_read_or_refused():
    for name, (content, read) in fuzz.parsers().items():
        crashes, tried = fuzz.crashes(name, content, read, random.Random(0), lambda count: count < 150)
        assert crashes == {}, name
        assert tried == 150, name
