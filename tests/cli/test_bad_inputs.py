"""Every bad input ends in a message with a next step, exit code 2, and no file written."""

import os
import random
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.support import fuzz, graphs

BAD_MODELS = ("gone", "empty", "cut", "lfs", "page", "zipped", "noise", "folder", "pipe", "bare", "escaping", "nested")
COMMANDS = ("build {}", "inspect {}", "verify {} --no-engine", "calibrate {} --data d.npz", "bench {}", "tune {}")
OTHERS = """
build future.onnx
build m.onnx -o m.onnx
build m.onnx -o folder.onnx
build m.onnx -o m.onnx/inside.engine
build m.onnx -o new/
build m.onnx --precision fp12
build m.onnx --int8
build m.onnx --int8 --calib-table noise.onnx
build m.onnx --int8 --calib-table huge.cache
build m.onnx --min-batch 9 --max-batch 2
build m.onnx --max-batch 99999999999999999999
build m.onnx --dim btch=3
build m.onnx --shapes x:1x3x3
build m.onnx --pin batch
build m.onnx --keep-fp32 nothing*
build m.onnx --workspace-gb nan
build m.onnx --sdk cuda
build m.onnx --calib-data pickled.npy
verify m.onnx
verify m.onnx empty.onnx
verify m.onnx page.onnx
verify m.onnx --no-engine --atol -1
verify m.onnx --no-engine --data wide.npz
verify m.onnx --no-engine --data folder.onnx
verify m.onnx --no-engine --data words.txt
verify m.onnx --no-engine --batch-size 2000000000
verify m.onnx --no-engine --report m.onnx
calibrate m.onnx --data d.npz --method best
calibrate m.onnx --data d.npz -o d.npz
calibrate m.onnx --data cut.npz
bench m.onnx m.onnx
bench m.onnx --batch-sizes 2000000000
package m.onnx --triton repo
package gone.engine --triton repo
package empty.onnx --triton repo
export m.onnx
export ./gone
export folder.onnx
export gone.pt2
export words.txt --opset x
frobnicate
"""


def nested(depth):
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
    os.mkfifo("pipe.onnx")
    np.save("pickled.npy", np.array([{}], object))
    np.savez("wide.npz", x=graphs.normal(2, 65))
    model = onnx.load("m.onnx")
    model.opset_import[0].version = 99
    onnx.save(model, "future.onnx")
    onnx.save(onnx.load("m.onnx"), "bare.onnx", save_as_external_data=True, location="ww.weights")
    Path("escaping.onnx").write_bytes(Path("bare.onnx").read_bytes().replace(b"ww.weights", b"../weights"))
    Path("ww.weights").unlink()


@pytest.mark.parametrize(
    "line", [command.format(f"{name}.onnx") for name in BAD_MODELS for command in COMMANDS] + OTHERS.split("\n")[1:-1]
)
def test_refused(mgym, files, line):
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    error = mgym(*shlex.split(line), "--json", code=2).json["error"]
    assert error["message"] and error["hint"]
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_read_or_refused():
    for name, (content, read) in fuzz.parsers().items():
        assert fuzz.crashes(name, content, read, random.Random(0), lambda count: count < 150) == ({}, 150), name
