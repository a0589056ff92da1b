"""The examples of docs/extending.md, registered where the page says, pass their own tests and work in the commands."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from modelgym_cli.compat.python import StrEnum
from modelgym_cli.graph.repair import registry
from modelgym_cli.graph.speed import pipeline
from modelgym_cli.settings import tasks
from modelgym_cli.tasks.registry import TASKS
from modelgym_cli.trt import sdk
from tests.docs.runner import Reader
from tests.support import ROOT, graphs, repairs

PAGE = ROOT / "docs" / "extending.md"


class NewTaskName(StrEnum):
    """An enum takes no new member, so this stands for the line that the page adds to TaskName."""

    SEGMENTATION = "segmentation"


@pytest.fixture
def examples(monkeypatch):
    """Return the page's variables, with its pass, its rule and its task registered."""
    reader = Reader()
    reader.follow(PAGE)
    found = reader.variables
    speed_pass = pipeline.SpeedPass(name="reciprocals", run=found["multiply_by_reciprocals"])
    monkeypatch.setattr(pipeline, "ANY_MODEL", (*pipeline.ANY_MODEL, speed_pass))
    rules = (*registry.RULES, found["RULE"])
    for module in ("modelgym_cli.graph.repair.registry", "modelgym_cli.rewriting.repairs", repairs.__name__):
        monkeypatch.setattr(f"{module}.RULES", rules)
    # ANY_SDK is made from _REPAIRS on import.
    monkeypatch.setattr(sdk, "ANY_SDK", replace(sdk.ANY_SDK, repairs=(*sdk._REPAIRS, "scaler")))
    monkeypatch.setitem(tasks._TASKS, "segmentation", NewTaskName.SEGMENTATION)
    monkeypatch.setitem(TASKS, NewTaskName.SEGMENTATION, found["Segmentation"])
    return found


@pytest.mark.parametrize("name", re.findall(r"^def (test_\w+)", PAGE.read_text(), re.M))
def test_a_test_on_the_page_passes(examples, name):
    examples[name]()


def test_a_build_applies_the_pass(examples, mgym):
    graphs.write("m.onnx", examples["DIVISION"], c=graphs.f32(8))
    built = mgym("build", "m.onnx", "--verify", "--no-engine", "--json").json
    assert [(each["name"], each["applied"]) for each in built["precision_report"]["rewrites"]] == [("reciprocals", 1)]


def test_a_build_applies_the_rule(examples, mgym):
    built = mgym("build", examples["scaler"]("m.onnx"), "--verify", "--no-engine", "--json").json
    assert [each["name"] for each in built["precision_report"]["repairs"]] == ["scaler"]


def test_run_writes_the_tasks_records(examples, mgym):
    np.savez("x.npz", x=graphs.f32([[[[0, 5]], [[1, 2]]]]))
    printed = mgym("run", graphs.write("m.onnx", examples["PIXELS"]), "--data", "x.npz", "--task", "segmentation")
    assert json.loads(printed.stdout)["classes"] == [[1, 0]]


def test_the_places_that_the_page_names_exist():
    examples_own = re.compile(r"reciprocals|scaler|segmentation")
    for path in re.findall(r"`([\w/]+/(?:\w+\.py)?)`", PAGE.read_text()):
        root = ROOT if path.startswith("tests/") else ROOT / "modelgym_cli"
        assert ((root / path).parent if examples_own.search(path) else root / path).exists(), path
