import faulthandler
import json
import os
from dataclasses import dataclass

import pytest
from typer.testing import CliRunner

from modelgym_cli.cli.app import app
from modelgym_cli.trt.cuda import find_gpu
from tests.support.ray_cluster import running_cluster

TIME_LIMIT = 300
LONG_TIME_LIMIT = 3600
REAL_STDERR = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="Fail, not skip, where there is no GPU.")


def pytest_configure(config):
    config.stash[REAL_STDERR] = os.dup(2)


def pytest_collection_modifyitems(items):
    # These take minutes each. Left to the end, they would keep one worker busy while the others had nothing to do.
    items.sort(key=lambda item: not runs_a_suite(item))


def runs_a_suite(item):
    return item.path.name == "test_sdk_releases.py"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """End the process, with every thread's traceback, if a test or its fixtures hang."""
    may_be_long = item.get_closest_marker("slow") or item.get_closest_marker("hub") or runs_a_suite(item)
    # Unlike a signal or a Python thread, faulthandler also stops native code that holds the GIL.
    faulthandler.dump_traceback_later(
        LONG_TIME_LIMIT if may_be_long else TIME_LIMIT, file=item.config.stash[REAL_STDERR], exit=True
    )
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and find_gpu() is None:
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)("there is no GPU")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MGYM_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    # Explaining a refusal starts a process and makes trial builds. The tests of that ask for it.
    monkeypatch.setenv("MGYM_EXPLAIN_SECONDS", "0")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_gpu():
    if find_gpu() is not None:
        pytest.skip("this checks a machine with no GPU")


@pytest.fixture(scope="session")
def ray_cluster(tmp_path_factory):
    """Two nodes, an L4 and an H100 by their labels, that see no test's folder."""
    with running_cluster(tmp_path_factory.getbasetemp()) as cluster:
        yield cluster


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.fixture
def mgym():
    """Run the CLI and insist on an exit code, 0 unless one is given."""

    def run(*words, code=0):
        result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert "Unexpected" not in result.stderr
        return Outcome(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    """Put the Hub out of reach, and return a function that makes a model's empty snapshot in a new cache."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def snapshot(hub_id, revision="main"):
        repository = tmp_path / "hub" / f"models--{hub_id.replace('/', '--')}"
        commit = revision.encode().hex().ljust(40, "0")
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        return repository / "snapshots" / commit

    return snapshot
