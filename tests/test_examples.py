import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modelgym_cli.trt.cuda import find_gpu
from tests.support import ROOT, checkpoints, graphs

EXAMPLES = ROOT / "examples"


def run(script, *arguments):
    """Run a shell example through to a passing `verify`, and return its engine's manifest."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "VERIFY": "" if find_gpu() else "--no-engine"}
    result = subprocess.run(["bash", EXAMPLES / script, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Passed" in result.stdout
    return json.loads(next(Path("out").glob("*.engine.json")).read_text())


@pytest.mark.slow
@pytest.mark.hub
def test_text_model():
    assert len(run("text_model.sh")["profiles"]) == 3


@pytest.mark.slow
def test_int8_classifier():
    model = checkpoints.save("model", "resnet")
    (model / "preprocessor_config.json").write_text(json.dumps({"size": 64, "image_mean": 0.5, "image_std": 0.5}))
    rng = np.random.default_rng(0)
    for folder in (Path("calibration"), Path("test")):
        folder.mkdir()
        for index in range(16):
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{index}.png")
    assert run("int8_classifier.sh", "calibration", "test", model)["precision"]["effective"] == "int8"


def test_vision_encoder():
    manifest = run("vision_encoder.sh", graphs.convnet("encoder.onnx", "batch, 3, height, width"))
    assert manifest["profiles"][0]["image"]["max"] == [4, 3, 448, 448]
