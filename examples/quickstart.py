"""Takes a small trained model from the Hub to a checked fp16 engine, and asks it questions. Needs only Python.

    python3 examples/quickstart.py

It installs mgym into .venv, with the TensorRT that suits this machine, and writes to out/.
"""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TESTED_TORCH = "torch==2.13.0"


def run(program: str, *arguments: str) -> None:
    """Show and run a program from the virtual environment, and exit if it fails."""
    print("\n$", program, *arguments, flush=True)
    if code := subprocess.call([ENVIRONMENT / "bin" / program, *arguments], cwd=ROOT):
        sys.exit(code)


def gpu_name() -> str:
    """Return the first GPU's name, which is empty if there is none."""
    try:
        query = ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("mgym needs Python 3.10 or later.")
    gpu = gpu_name()
    # TensorRT-RTX is small and builds with no GPU. Data-centre cards need the full SDK.
    sdk = "tensorrt" if gpu and "RTX" not in gpu else "rtx"
    print(f"GPU: {gpu or 'none'}. Installing mgym with the '{sdk}' SDK, which takes a few minutes.")
    venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
    run("pip", "install", "--quiet", "--editable", f".[export,{sdk}]", TESTED_TORCH)
    run("mgym", "export", MODEL, "-o", "out/model.onnx")
    run("mgym", "build", "out/model.onnx")
    run("mgym", "inspect", "out/model.engine")
    if gpu:
        run("mgym", "verify", "out/model.onnx", "out/model.engine")
    else:
        run("mgym", "verify", "out/model.onnx", "out/model.engine", "--no-engine")
        print("\nThe engine was built but NOT run, since this machine has no GPU. Only its graph was checked.")
        print("On a GPU machine, run: mgym verify out/model.onnx out/model.engine")
        print("The answers below come from the ONNX file, on the CPU.")
    run("python", "examples/search.py", "out/model.engine" if gpu else "out/model.onnx")
