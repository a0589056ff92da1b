"""Fresh environments, made with uv. It finds each Python on PATH, or where MGYM_PYTHON310 and its like say."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT


def call(*command, code=0, cwd=None, stdin=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MGYM_SDK")}
    variables = inherited | {"UV_PYTHON_DOWNLOADS": "never"} | {name: str(each) for name, each in variables.items()}
    result = subprocess.run(command, cwd=cwd, env=variables, input=stdin, capture_output=True, text=True)
    assert result.returncode == code, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout + result.stderr * bool(code)


def uv(*words, **options):
    return call(sys.executable, "-m", "uv", *words, **options)


class Environment:
    def __init__(self, folder, version=None, *, with_pip=False):
        python = os.environ.get(f"MGYM_PYTHON{version.replace('.', '')}", version) if version else sys.executable
        self.folder = folder / "environment"
        uv("venv", "--clear", "--python", python, *["--seed"] * with_pip, self.folder)
        # Each environment has the same path, so Python compiles a package once for all of them.
        self.variables = {"PYTHONPYCACHEPREFIX": folder / "bytecode", "PATH": f"{self.folder}/bin:{os.environ['PATH']}"}

    def install(self, *requirements):
        uv("pip", "install", "--python", self.folder, *requirements)

    def run(self, *command, **options):
        return call(*command, **self.variables | options)

    def mgym(self, *words, **options):
        return json.loads(self.run(self.folder / "bin" / "mgym", *words, "--json", "--quiet", **options))


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("installing")


@pytest.fixture(scope="session")
def wheel(home):
    uv("build", "--wheel", "--out-dir", home, ROOT)
    return next(home.glob("*.whl"))


@pytest.fixture(params=["wheel", "git"])
def url(request, wheel):
    """The working tree's wheel, and the last commit."""
    return wheel.as_uri() if request.param == "wheel" else f"git+file://localhost{ROOT}"
