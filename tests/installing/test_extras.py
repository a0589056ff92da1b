"""Each extra, alone in a fresh environment. Those of several gigabytes are resolved, and not installed."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from tests.installing.conftest import Environment, uv
from tests.run import TESTED_TORCH
from tests.support import graphs
from tests.support.mock_driver import build_driver
from tests.support.ray_cluster import NO_CONTACT, OWN_TOKEN

pytestmark = pytest.mark.slow
TIME_A_RUN = "from modelgym_cli.trt.cuda import Device; print(len(Device(0).time(lambda: None, 3)))"


def installed(home, url, extra="", *others, **options):
    environment = Environment(home, **options)
    environment.install(f"modelgym-cli[{extra}] @ {url}", *others)
    return environment


def on_driver(environment, release, *, system_tensorrt=False, jetson=False):
    folder = Path("machine").resolve()
    folder.mkdir(exist_ok=True)
    build_driver(release, folder)
    if system_tensorrt:
        (folder / "tensorrt.py").write_text("__version__ = '10.3.0'")
    if jetson:
        (folder / "sitecustomize.py").write_text("import platform; platform.release = lambda: '5.15.148-tegra'")
    environment.variables |= {"LD_LIBRARY_PATH": folder, "PYTHONPATH": folder}


def test_no_extra_checks_a_graph_and_names_the_command_for_each_driver(home, url):
    environment = installed(home, url)
    environment.mgym("verify", graphs.mlp("m.onnx"), "--no-engine")
    for release, extra in ((535, "tensorrt-cu12"), (570, "tensorrt-cu12"), (580, "tensorrt-cu13")):
        on_driver(environment, release)
        command = environment.mgym("doctor")["install"]
        assert command.startswith(f"pip install 'modelgym-cli[{extra}] @ {url}")
        assert f"\n{command}\n" in environment.run("mgym", "doctor")


def test_data_reads_text_images_audio_and_parquet(home, url):
    import soundfile
    from PIL import Image

    from tests.support import checkpoints

    checkpoints.add_tokenizer(Path("tokenizer"))
    embed = "g (int64[n, t] input_ids) => (float[n, t, 4] y) { y = Gather(table, input_ids) }"
    graphs.write("text.onnx", embed, table=graphs.normal(1000, 4))
    Path("texts.txt").write_text("the first\nthe second one\n")
    Image.fromarray(np.full((40, 40, 3), 99, np.uint8)).save("image.png")
    soundfile.write("sound.wav", np.zeros(800), 8000)
    environment = installed(home, url, "data")
    environment.mgym("run", "text.onnx", "--data", "texts.txt", "--processor", "tokenizer", "-o", "out.parquet")
    environment.mgym(
        "verify", graphs.convnet("c.onnx"), "--no-engine", "--data", "image.png", "--mean", "0.5", "--std", "0.5"
    )
    resample = "from pathlib import Path\n"
    resample += "from modelgym_cli.data.audio import read_audio; print(len(read_audio(Path('sound.wav'), 16000)))"
    assert environment.run("python", "-c", resample) == "1600\n"
    assert Path("out.parquet").read_bytes().startswith(b"PAR1")


def test_export_exports_a_checkpoint(home, url):
    from tests.support import checkpoints

    checkpoints.save(Path("bert"))
    installed(home, url, "export", TESTED_TORCH).mgym("export", "bert", "-o", "bert.onnx")
    assert Path("bert.onnx").exists()


@pytest.mark.parametrize("extra", ["rtx", "rtx-cu12", "rtx-cu13"])
def test_rtx_builds_an_engine(home, url, extra):
    installed(home, url, extra).mgym("build", graphs.mlp("m.onnx"))
    assert Path("m.engine").stat().st_size > 1000


def test_ray_lets_a_driver_with_no_sdk_build_on_a_cluster(home, url, ray_cluster):
    graphs.mlp("m.onnx")
    Path("mgym.toml").write_text('[models.m]\nsource = "m.onnx"\ngpus = "L4"')
    # A driver must have its cluster's very release of Ray.
    environment = installed(home, url, "ray", f"ray=={version('ray')}")
    environment.variables |= NO_CONTACT | OWN_TOKEN
    environment.run("python", "-c", "import ray.data")
    assert environment.mgym("make", "--ray", ray_cluster.address)["targets"][0]["status"] == "built"


@pytest.mark.parametrize(("release", "jetson"), [(540, True), (580, False)])
def test_doctors_command_gives_a_system_tensorrt_its_gpu(home, url, release, jetson):
    environment = installed(home, url, version="3.10" if jetson else None, with_pip=True)
    on_driver(environment, release, system_tensorrt=True, jetson=jetson)
    command = environment.mgym("doctor")["install"]
    assert "[system-tensorrt]" in command
    refusal = environment.run("mgym", "build", graphs.mlp("m.onnx"), code=3)
    assert "needs cuda-bindings" in refusal and command in refusal
    environment.run("sh", "-c", command)
    diagnosis = environment.mgym("doctor")
    assert (diagnosis["gpu"]["name"], diagnosis["install"], diagnosis["is_jetson"]) == ("Mock GPU", None, jetson)
    assert environment.run("python", "-c", TIME_A_RUN) == "3\n"


def test_doctors_command_replaces_wheels_that_are_newer_than_the_driver(home, wheel):
    environment = installed(home, wheel.as_uri(), "rtx", with_pip=True)
    on_driver(environment, 535)
    assert environment.run("python", "-c", TIME_A_RUN) == "3\n"
    diagnosis = environment.mgym("doctor")
    assert "wheels are for CUDA 13" in diagnosis["abilities"][-1]["detail"]
    environment.run("sh", "-c", diagnosis["install"])
    diagnosis = environment.mgym("doctor")
    assert diagnosis["abilities"][-1]["available"] and diagnosis["install"] is None
    assert environment.run("python", "-c", TIME_A_RUN) == "3\n"


def test_the_command_works_after_the_wheel_is_deleted(home, wheel):
    copy = Path(wheel.name).resolve()
    copy.write_bytes(wheel.read_bytes())
    environment = installed(home, copy.as_uri(), with_pip=True)
    copy.unlink()
    on_driver(environment, 570, system_tensorrt=True)
    environment.run("sh", "-c", environment.mgym("doctor")["install"])
    assert environment.mgym("doctor")["gpu"]["name"] == "Mock GPU"


def resolved(requirements, *options):
    pins = uv("pip", "compile", "--no-header", "--no-annotate", "-", *options, stdin=requirements)
    return dict(line.split("==") for line in pins.split() if "==" in line)


@pytest.mark.parametrize(
    ("extra", "library", "bindings"),
    [
        ("tensorrt", "tensorrt-cu13-libs", "13."),
        ("tensorrt-cu12", "tensorrt-cu12-libs", "12."),
        ("tensorrt-cu13", "tensorrt-cu13-libs", "13."),
        ("timm", "torchvision", ""),
        ("simd", "cykooz-resizer", ""),
    ],
)
def test_a_large_extra_resolves(url, extra, library, bindings):
    pins = resolved(f"modelgym-cli[{extra}] @ {url}", "--python-version", "3.10")
    assert library in pins
    assert pins.get("cuda-bindings", "").startswith(bindings)


@pytest.mark.parametrize("machine", ["aarch64", "x86_64"])
def test_wheels_exist_for_ubuntu_22_04_with_numpy_1(wheel, machine):
    target = ("--python-version", "3.10", "--python-platform", f"{machine}-manylinux_2_35", "--only-binary", ":all:")
    pins = resolved(f"modelgym-cli[data,system-tensorrt] @ {wheel.as_uri()}\nnumpy<2", *target)
    assert pins["numpy"].startswith("1.26.") and pins["cuda-bindings"].startswith("12.")
