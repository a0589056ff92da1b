import inspect
from dataclasses import asdict

from modelgym_cli import OnnxExporter
from modelgym_cli.settings.export import ExportSettings


def test_the_settings_and_their_defaults_are_those_of_the_exporter():
    parameters = inspect.signature(OnnxExporter.from_huggingface).parameters
    not_settings = ("model_id", "output_path", "skip_unchanged")
    defaults = {name: each.default for name, each in parameters.items() if name not in not_settings}
    assert asdict(ExportSettings()) == defaults


def test_only_what_differs_from_the_default_has_a_flag():
    assert ExportSettings().to_flags() == []
    assert ExportSettings(task="ner", dynamic_seq=False).to_flags() == ["--task=ner", "--no-dynamic-seq"]
