"""Plans with no manifest, with a prefix, cut short, and in another runtime."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from modelgym_cli import TensorRTBuilder, verify
from tests.support import graphs
from tests.support.graphs import relative_l2, run_exact

pytestmark = pytest.mark.gpu


def test_an_engine_without_its_manifest(mgym):
    built = mgym("build", graphs.encoder("m.onnx"), "--json").json
    Path("m.engine.json").unlink()
    assert mgym("inspect", "m.engine", "--json").json["profiles"] == built["profiles"]
    assert verify("m.onnx", "m.engine").passed
    front = b'{"task": "detect"}'.ljust(264)
    Path("yolo.engine").write_bytes(len(front).to_bytes(4, "little") + front + Path("m.engine").read_bytes())
    assert mgym("inspect", "yolo.engine", "--json").json["prefix"] == {"task": "detect"}
    assert verify("m.onnx", "yolo.engine").engine_ran
    Path("m.engine").write_bytes(Path("m.engine").read_bytes()[:5000])
    assert "cut short" in mgym("verify", "m.onnx", "m.engine", code=2).stderr


@pytest.mark.real_gpu
def test_polygraphy_loads_and_runs_an_engine():
    engine = TensorRTBuilder().build(graphs.mlp("m.onnx"))
    script = """import numpy, sys
from polygraphy.backend.trt import EngineFromBytes, TrtRunner
with TrtRunner(EngineFromBytes(open("m.engine", "rb").read())) as runner:
    numpy.save("y.npy", runner.infer({"x": numpy.ones((2, 64), "float32")})["logits"])"""
    environment = {**os.environ, "POLYGRAPHY_USE_TENSORRT_RTX": str(int(engine.manifest.sdk["name"] == "rtx"))}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert relative_l2(np.load("y.npy"), run_exact("m.onnx", x=np.ones((2, 64), np.float32))["logits"]) < 5e-3
