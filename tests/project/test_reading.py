from pathlib import Path

import pytest

from modelgym_cli import Budget
from modelgym_cli.cli.project_keys import commands
from modelgym_cli.project.reading import read_project
from tests.support import ROOT

MODEL = '[models.a]\nsource = "a.onnx"\n'


@pytest.fixture(autouse=True)
def files():
    for name in ("a.onnx", "c.npz"):
        Path(name).touch()


def read(text, encoding="utf-8", **budget):
    Path("mgym.toml").write_text(text, encoding)
    return read_project(Path("mgym.toml"), commands(), Budget(**budget))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MODEL + "max_bacth = 4", ["models.a.max_bacth", "Did you mean 'max_batch'"]),
        (MODEL + "verify = { min_cosin = 0.9 }", ["models.a.verify.min_cosin", "'min_cosine'"]),
        (MODEL + "verify = { seed = 1, min_cosine = 2 }", ["models.a.verify.min_cosine", "up to 1"]),
        (MODEL + 'precision = ["fp16", "in8"]', ["models.a.precision", "'int8'"]),
        ("[defaults]\nworkspace_gb = -1\n" + MODEL, ["defaults.workspace_gb"]),
        (MODEL + "max_batch = true", ["models.a.max_batch", "whole number"]),
        (MODEL + 'calib_data = "gone.npz"', ["models.a.calib_data", "does not exist"]),
        (MODEL + 'sdk = "rtz"', ["models.a.sdk", "'rtx'"]),
        (MODEL + "opset = 17", ["models.a.opset", "ONNX file"]),
        (MODEL + "eval = true", ["models.a.eval", "no samples"]),
        (MODEL + "delete_onnx = true", ["models.a.delete_onnx"]),
        (MODEL + "allowance = { error = -1 }", ["models.a.allowance.error"]),
        (MODEL + "max_batch = ", ["not valid TOML"]),
        (MODEL.replace("models", "model"), ["'models'"]),
        (MODEL.replace(".a]", '."../a"]'), ["cannot name a folder"]),
        ("[models.a]", ["no source"]),
    ],
)
def test_a_mistake_is_refused_with_its_place_before_any_work(mgym, text, words):
    Path("mgym.toml").write_text(text)
    stderr = mgym("make", "--junit", "j.xml", code=2).stderr
    assert [word for word in ["mgym.toml", *words] if word not in stderr] == []
    assert not Path("out").exists()
    assert 'errors="1"' in Path("j.xml").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_reach_the_steps_that_they_are_for(encoding):
    text = """[defaults]\r
        verify = { samples = 8 }\r
        [models.a]
        source = "org/model"
        precision = ["FP16", "int8"]
        weights_only = true
        dynamic_batch = false
        mean = [0.5, 0.4, 0.3]
        std = 0.2
        dim = { height = 224 }
        verify_data = "c.npz"
        min_cosine = 0.9
    """
    half, int8 = read(text, encoding, max_error=0.1)
    words = {name: commands()[name].words(settings) for name, settings in half.steps.items()}
    reading = ["--mean=0.5,0.4,0.3", "--std=0.2"]
    assert words == {
        "export": ["--no-dynamic-batch"],
        "build": ["--precision=fp16", *reading, "--dim=height=224"],
        "verify": [*reading, f"--data={Path.cwd()}/c.npz", "--min-cosine=0.9", "--samples=8", "--max-error=0.1"],
    }
    assert int8.steps["build"]["weights_only"]


def test_the_example_is_a_valid_project():
    targets = read_project(ROOT / "examples/project/mgym.toml", commands(), Budget())
    assert [set(target.steps) for target in targets] == [{"export", "build", "verify", "bench"}] * 3
