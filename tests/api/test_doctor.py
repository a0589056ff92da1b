import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from modelgym_cli import diagnose, trt
from modelgym_cli.api import doctor
from modelgym_cli.errors import install_command
from modelgym_cli.trt.host import Host


@pytest.mark.parametrize("missing", ["tokenizers", "pillow", "soundfile", "soxr"])
def test_reading_text_and_images_does_not_depend_on_audio(monkeypatch, missing):
    monkeypatch.setattr(doctor, "_installed_version", lambda package: None if package == missing else "1.0")
    abilities = {ability.name: ability for ability in diagnose().abilities}
    reading = abilities["read text and images"]
    is_for_audio = missing in ("soundfile", "soxr")
    assert reading.available is is_for_audio
    assert missing in (reading.hint if is_for_audio else reading.detail)
    assert "[data]" in reading.hint


CUDA_13_WHEELS = {"tensorrt": "11.4", "tensorrt-cu13-libs": "11.4", "cuda-bindings": "13.0.3"}


@pytest.fixture
def diagnose_on(monkeypatch):
    """Diagnose a made-up machine. tests/installing does so in real environments, with a library for a driver."""

    def run(cuda, wheels=None, *, has_tensorrt=False, is_jetson=False):
        host = Host(cuda=cuda, is_jetson=is_jetson, has_tensorrt=has_tensorrt, wheels=wheels or {})
        for module in (doctor, trt.cuda, trt.sdk):
            monkeypatch.setattr(module, "read_host", lambda: host)
        monkeypatch.setattr(doctor, "_installed_version", host.wheels.get)
        monkeypatch.setattr(trt.cuda, "driver", trt.cuda.load_bindings)
        monkeypatch.delenv("MGYM_SDK", raising=False)
        tensorrt = SimpleNamespace(__version__="10.3.0", __spec__=ModuleSpec("tensorrt", None))
        monkeypatch.setitem(sys.modules, "tensorrt", tensorrt if has_tensorrt else None)
        for module in ("tensorrt_rtx", "cuda.bindings.driver"):
            monkeypatch.setitem(sys.modules, module, None)
        return diagnose()

    return run


@pytest.mark.parametrize(
    ("cuda", "extra"),
    [((12, 2), "tensorrt-cu12"), ((12, 8), "tensorrt-cu12"), ((13, 0), "tensorrt-cu13"), (None, "rtx")],
)
def test_the_command_fits_the_driver(diagnose_on, cuda, extra):
    diagnosis = diagnose_on(cuda)
    assert diagnosis.install == diagnosis.abilities[-1].hint == install_command(extra)
    assert ("whl/cpu" in diagnosis.abilities[0].hint) == (extra == "tensorrt-cu12")


def test_a_jetson_never_gets_pips_tensorrt(diagnose_on):
    diagnosis = diagnose_on((12, 6), is_jetson=True)
    assert diagnosis.install == install_command("system-tensorrt")
    assert "--system-site-packages" in diagnosis.abilities[-1].hint


def test_a_system_tensorrt_without_the_bindings_is_not_said_to_have_no_gpu(diagnose_on, mgym):
    assert diagnose_on((13, 0), has_tensorrt=True).install == install_command("system-tensorrt")
    text = " ".join(mgym("doctor").stdout.split())
    assert "GPU unknown without cuda-bindings Driver CUDA 13.0" in text
    assert "needs cuda-bindings" in text and "no usable GPU" not in text


@pytest.mark.parametrize("cuda", [(12, 2), (12, 8)])
def test_wheels_that_are_newer_than_the_driver_are_replaced(diagnose_on, cuda):
    diagnosis = diagnose_on(cuda, CUDA_13_WHEELS, has_tensorrt=True)
    assert "for CUDA 13, which needs driver 580" in diagnosis.abilities[-1].detail
    assert diagnosis.install == f"pip uninstall -y tensorrt tensorrt-cu13-libs && {install_command('tensorrt-cu12')}"


@pytest.mark.parametrize("wheels", [CUDA_13_WHEELS, {"tensorrt-cu12-libs": "10.3", "cuda-bindings": "12.9.0"}])
def test_wheels_that_fit_need_no_command(diagnose_on, wheels):
    assert diagnose_on((13, 0), wheels, has_tensorrt=True).install is None


def test_bindings_that_are_newer_than_the_driver_are_replaced(diagnose_on):
    assert diagnose_on((12, 6), {"cuda-bindings": "13.0.3"}, has_tensorrt=True).install == install_command(
        "system-tensorrt"
    )


def test_a_driver_for_cuda_11_is_too_old(diagnose_on):
    assert "driver 535" in diagnose_on((11, 4), has_tensorrt=True).abilities[-1].hint
