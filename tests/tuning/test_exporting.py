import math
import shutil
from pathlib import Path

import pytest

from modelgym_cli import InputError
from modelgym_cli.graph.source import Source
from modelgym_cli.jobs.job import Outcome
from modelgym_cli.settings.export import ExportSettings
from modelgym_cli.tuning.exporting import export_once
from modelgym_cli.tuning.schedule import Schedule
from tests.support import FIXTURES

# The source that the fixture records.
MODEL = "torch.nn.modules.container.Sequential"
FACTORY = """import torch

def make():
    print("A factory may print.")
    return torch.nn.Linear(4, 2), (torch.ones(2, 4),)
"""


class FakeRunner:
    folder = Path()

    def __init__(self):
        self.jobs = []

    def run(self, title, jobs, **limits):
        self.jobs += jobs
        shutil.copy(FIXTURES / "export_v1.model", "m.onnx")
        return [Outcome(result={"parts": []})]

    def export(self, model=MODEL, flags=(), **settings):
        export_once(Schedule(runner=self, deadline=math.inf), model, Path("m.onnx"), ExportSettings(**settings), flags)


def test_an_export_is_reused_only_while_its_settings_are_the_same():
    runner = FakeRunner()
    runner.export()
    runner.export()
    assert [job.step for job in runner.jobs] == ["export"]
    runner.export(task="ner")
    runner.export(flags=["--task=ner"])
    runner.export()
    assert [job.step for job in runner.jobs] == ["export", "export", "command", "export"]


def test_the_export_of_another_model_is_not_replaced():
    runner = FakeRunner()
    runner.export()
    with pytest.raises(InputError, match="another model"):
        runner.export("other.py:make")


@pytest.mark.parametrize(
    ("settings", "flags"),
    [(ExportSettings(dynamic_batch=False), []), (ExportSettings(), ["--no-dynamic-batch", "--opset", "18"])],
    ids=["settings", "flags"],
)
def test_a_real_export_follows_what_was_asked(settings, flags):
    pytest.importorskip("torch")
    Path("factory.py").write_text(FACTORY)
    schedule = Schedule.in_folder(Path("jobs"), trial_timeout=600, deadline=math.inf)
    export_once(schedule, "factory.py:make", Path("m.onnx"), settings, flags)
    (given,) = Source.open("m.onnx").signature.inputs
    assert given.dynamic_axes() == {}
