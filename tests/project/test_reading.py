from pathlib import Path

import pytest

from modelgym_cli import Budget, InputError
from modelgym_cli.cli.project_keys import commands
from modelgym_cli.project.reading import read_project
from modelgym_cli.settings.builder import check_known_choice
from modelgym_cli.trt.sdk import load_sdk
from tests.support import ROOT

MODEL = '[models.a]\nsource = "a.onnx"\n'
HUB = '[models.a]\nsource = "org/model"\n'
# Only the model, the data, the Hub or the installed SDK can tell whether these are right.
OPEN_ENDED = {"component", "revision", "processor", "against", "torch_model", "column", "label_column", "output_name"}
OPEN_ENDED |= {"keep_fp32", "ignore_output", "cut_at", "preview_features", "compute_capability"}


@pytest.fixture(autouse=True)
def files():
    for name in ("a.onnx", "c.npz", "f.py"):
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
        (HUB + 'task = "text-clasification"', ["models.a.task", "Did you mean 'text-classification'"]),
        (HUB + 'precision = "int8"', ["models.a", "calib_data"]),
        (HUB + 'task = "no"\nexporter = "neither"', ["models.a.task"]),
        (MODEL + 'eval = { data = "c.npz", metric = "acuracy" }', ["models.a.eval.metric", "mean 'accuracy'"]),
        (MODEL + 'eval = { data = "c.npz", metric = "f.py" }', ["models.a.eval.metric", "f.py:NAME"]),
        (MODEL + 'bench = { backends = ["trt", "onx"] }', ["models.a.bench.backends", "mean 'onnx'"]),
        (MODEL + 'bench = { backends = "onnx" }', ["models.a.bench.backends", "leaves out trt"]),
        (MODEL + "bench = { batch_sizes = [0, 1] }", ["models.a.bench.batch_sizes"]),
        (MODEL + 'profiling_verbosity = "detaled"', ["models.a.profiling_verbosity", "mean 'detailed'"]),
        (MODEL + 'precision = "int8"\ncalib_method = "mse"', ["models.a.calib_method"]),
        (MODEL + "max_drop = 0.1", ["models.a.max_drop", "eval = { max_drop"]),
        (MODEL + '[models.a.verify]\nprecision = "int8"', ["models.a.verify.precision", "belongs to the model"]),
        (MODEL + 'calib_data = "~nobody-here/c.npz"', ["models.a.calib_data", "does not exist"]),
        (MODEL + f'calib_data = "{"x" * 300}"', ["models.a.calib_data"]),
        ('[models.a]\nsource = "f.py:f"\nrevision = "v2"', ["models.a.revision", "a program"]),
        (MODEL + "max_batch = ", ["not valid TOML"]),
        (MODEL.replace("models", "model"), ["'models'"]),
        (MODEL.replace(".a]", '."../a"]'), ["cannot name a folder"]),
        (MODEL.replace(".a]", ".bge-v1.5]"), ['[models."bge-v1.5"]']),
        (HUB.replace("org/", "modles/org/"), ["models.a.source", "does not exist"]),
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
        "verify": [*reading, "--samples=8", f"--data={Path.cwd()}/c.npz", "--min-cosine=0.9", "--max-error=0.1"],
    }
    assert int8.steps["build"]["weights_only"]


def test_a_checkpoints_folder_is_an_input_of_its_timing_in_pytorch():
    Path("bert").mkdir()
    text = """[defaults]
        bench = { backends = "trt,torch" }
        [models]
        local = { source = "bert" }
        given = { source = "bert", bench = { torch_model = "org/other" } }
        engine = { source = "bert", bench = { backends = "trt" } }
        hub = { source = "org/model" }
    """
    models = [target.steps["bench"].get("torch_model") for target in read(text)]
    assert models == [str(Path("bert").absolute()), "org/other", None, None]


def test_every_key_with_known_choices_refuses_a_wrong_value():
    accepted = set()
    for command, declared in commands().items():
        for name, key in declared.keys.items():
            if key.kind is bool or name == "timing_cache":
                continue
            line = f"{name} = " + ("-7" if key.kind in (int, float) else '"wrong"')
            data = "" if name == "data" else 'data = "c.npz"\n'
            table = "" if command in ("export", "build") else f"[models.a.{command}]\n{data}"
            precision = "" if name == "precision" else 'precision = "int8"\n'
            calibration = "" if name == "calib_data" else 'calib_data = "c.npz"\n'
            try:
                read(HUB + precision + calibration + table + line)
                accepted.add(name)
            except InputError as error:
                assert f".{name}: " in error.message
    assert accepted == OPEN_ENDED


def test_no_name_of_the_installed_sdk_is_refused():
    for setting, enum in {
        "tiling_optimization_level": "TilingOptimizationLevel",
        "profiling_verbosity": "ProfilingVerbosity",
        "hardware_compatibility_level": "HardwareCompatibilityLevel",
        "tactic_sources": "TacticSource",
    }.items():
        check_known_choice(setting, list(load_sdk().members(enum)))
    (target,) = read(MODEL + 'hardware_compatibility_level = "ampere+"\ntactic_sources = "-kCUDNN,+cublas_lt"')
    assert target.steps["build"]["hardware_compatibility_level"] == "ampere+"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("pin = { batch = 1, sequence = 32 }", ["--pin=batch=1,sequence=32"]),
        ("pin = [{ batch = 1, sequence = 32 }, { batch = 8 }]", ["--pin=batch=1,sequence=32", "--pin=batch=8"]),
        ("freeze = { use_cache = true, size = [2, 3] }", ["--freeze=use_cache=true", "--freeze=size=2,3"]),
    ],
)
def test_a_table_gives_the_flags_that_it_means(line, words):
    (target,) = read(MODEL + line)
    assert commands()["build"].words(target.steps["build"]) == [*words, "--precision=fp16"]


@pytest.mark.parametrize("default", ["verify = { min_cosine = 0.5 }", "min_cosine = 0.5", "verify = false"])
@pytest.mark.parametrize("own", ["verify = { min_cosine = 0.99 }", "min_cosine = 0.99"])
def test_a_models_limit_replaces_the_default_however_each_is_written(default, own):
    (target,) = read(f"[defaults]\n{default}\n{MODEL}{own}")
    assert target.steps["verify"] == {"min_cosine": 0.99}


def test_a_default_limit_waits_for_a_model_that_is_verified():
    text = f'[defaults]\nverify = false\nmin_cosine = 0.9\n{MODEL}verify = true\n[models.b]\nsource = "a.onnx"'
    build = {"build": {"precision": "fp16"}}
    assert [target.steps for target in read(text)] == [{"verify": {"min_cosine": 0.9}, **build}, build]


def test_a_default_goes_only_to_the_models_that_can_use_it():
    (target,) = read('[defaults]\nweights_only = true\nrevision = "v2"\nopset = 18\n[models.a]\nsource = "f.py:f"')
    assert target.steps == {"export": {"opset": 18}, "build": {"precision": "fp16"}}


def test_the_example_is_a_valid_project():
    targets = read_project(ROOT / "examples/project/mgym.toml", commands(), Budget())
    assert [set(target.steps) for target in targets] == [{"export", "build", "verify", "bench"}] * 3
