"""A broad part of the tests, with no PyTorch, on the oldest and the newest Python."""

import pytest

from tests.installing.conftest import Environment
from tests.support import ROOT

pytestmark = pytest.mark.slow
QUICK_TESTS = [
    *("tests/files", "tests/formats", "tests/settings", "tests/tensors", "tests/metrics/test_tensor_error.py"),
    *("tests/graph/edits", "tests/graph/io", "tests/graph/repair/rules", "tests/graph/repair/test_opset.py"),
    *("tests/graph/precision/test_foreign_qdq.py", "tests/graph/speed/test_scales.py"),
    *("tests/data/test_numpy_files.py", "tests/tasks/test_detection.py", "tests/api/test_doctor.py"),
    *("tests/test_public_api.py", "tests/api/evaluate/test_gate.py", "tests/reports"),
    "tests/api/verify/test_answers.py",
]
IMPORT_EVERY_MODULE = """
import importlib, pkgutil, modelgym_cli
for module in pkgutil.walk_packages(modelgym_cli.__path__, "modelgym_cli."):
    if not module.name.startswith(("modelgym_cli.export.", "modelgym_cli.__main__")):
        importlib.import_module(module.name)
"""


@pytest.mark.parametrize(
    ("version", "resolution", "numpy"), [("3.10", "lowest-direct", "1.26"), ("3.13", "highest", "2")]
)
def test_the_core(home, version, resolution, numpy):
    environment = Environment(home, version)
    extras = ("--extra", "data", "--extra", "ray", "--extra", "rtx-cu12")
    environment.install("--resolution", resolution, "-r", ROOT / "pyproject.toml", *extras)
    environment.install("pytest", "hypothesis")
    assert environment.run("python", "-c", "import numpy; print(numpy.__version__)").startswith(numpy + ".")
    environment.run("python", "-c", IMPORT_EVERY_MODULE, cwd=ROOT)
    selection = ("-m", "not slow", "-p", "no:cacheprovider", *QUICK_TESTS)
    print(environment.run("python", "-m", "pytest", "-q", "--tb=short", *selection, cwd=ROOT, PYTHONPATH=ROOT)[-300:])
