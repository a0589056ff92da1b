"""Runs mgym's build and run code against the real bindings of TensorRT 10.3, 10.16 and 11.4."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

BINDINGS = [
    "tensorrt-cu12-bindings==10.3.0",
    "tensorrt-cu13-bindings==10.16.1.11",
    "tensorrt-cu13-bindings==11.4.0.106",
]
# The bindings import once empty libraries define these.
SYMBOLS = [
    *(f"create{name}_INTERNAL" for name in ("InferBuilder", "InferRefitter", "InferRuntime", "NvOnnxParser")),
    *("createNvOnnxParserRefitter_INTERNAL", "getNvOnnxParserVersion", "getBuilderPluginRegistry"),
    *("getPluginRegistry", "initLibNvInferPlugins"),
]


@pytest.mark.parametrize("requirement", BINDINGS)
def test_release(tmp_path, requirement):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path]
    subprocess.run([*pip, requirement], check=True)
    major = requirement.partition("==")[2][:2]
    source = "".join(f"void *{symbol}(void) {{ return 0; }}" for symbol in SYMBOLS).encode()
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        name = f"lib{library}.so.{major}"
        subprocess.run(["cc", "-shared", "-xc", "-", f"-Wl,-soname,{name}", "-o", name], input=source, check=True)
    (tmp_path / "sitecustomize.py").write_text("from tests.support.stand_in import install\ninstall()\n")
    paths = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "LD_LIBRARY_PATH": str(tmp_path)}
    tests = ["tests/support/stand_in/scenarios.py", "tests/trt/runtime/test_engine.py"]
    tests += ["-m", "not real_gpu", "--require-gpu"]
    tests += ["tests/tuning/test_tune.py"] if major == "11" else []
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests],
        cwd=ROOT,
        env={**os.environ, **paths, "MGYM_SDK": "tensorrt"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
