"""Runs every check in a virtual environment of its own. Needs only Python.

python3 tests/run.py [PYTEST OPTIONS]
"""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv-test"
TESTED_TORCH = "torch==2.13.0"


def run(program, *arguments):
    print("$", program, *arguments, flush=True)
    if code := subprocess.call([ENVIRONMENT / "bin" / program, *arguments], cwd=ROOT):
        sys.exit(code)


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("mgym needs Python 3.10 or later.")
    venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
    run("pip", "install", "--quiet", "--editable", ".[export,rtx,dev]", TESTED_TORCH)
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")
    run("lint-imports")
    run("pytest", "--numprocesses=auto", "--maxprocesses=8", "-m", "not slow", *sys.argv[1:])
