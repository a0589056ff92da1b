import json
from pathlib import Path

import pytest


def test_a_missing_folder(mgym):
    assert "does not exist" in mgym("export", "./absent", code=2).stderr


def test_a_folder_with_no_config(mgym):
    Path("folder").mkdir()
    assert "no config.json" in mgym("export", "folder", code=2).stderr


def test_remote_code_runs_only_when_trusted(mgym):
    Path("folder").mkdir()
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}
    Path("folder/config.json").write_text(json.dumps(config))
    Path("folder/code.py").write_text("open('ran', 'w')")
    assert "--trust-remote-code" in mgym("export", "folder", code=2).stderr
    assert not Path("ran").exists()


@pytest.mark.hub
def test_an_unknown_hub_model(mgym):
    assert "Check the spelling" in mgym("export", "sentence-transformers/all-MiniLM-L6-v0", code=2).stderr
