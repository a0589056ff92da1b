import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from modelgym_cli.export.hub import jobs_for_checkpoint
from modelgym_cli.export.request import ExportRequest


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


def test_a_model_that_needs_timm_names_the_extra(mgym, monkeypatch):
    def refuse(*_, **__):
        raise ImportError("\nTimmBackbone requires the timm library. You can install it with pip:\n`pip install timm`.")

    transformers.BertConfig().save_pretrained("folder")
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse)
    error = mgym("export", "folder", "--json", code=3).json["error"]
    assert error["message"].endswith("requires the timm library.")
    assert "[timm]" in error["hint"]


@pytest.mark.hub
def test_an_unknown_hub_model(mgym):
    assert "Check the spelling" in mgym("export", "sentence-transformers/all-MiniLM-L6-v0", code=2).stderr


REMOTE_CODE = """
import transformers

class Config(transformers.BertConfig):
    model_type = "mine"

class Model(transformers.BertModel):
    config_class = Config
"""


@pytest.mark.slow
def test_verify_and_bench_load_remote_code_only_when_trusted(mgym):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).save_pretrained("folder")
    config = json.loads(Path("folder/config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}}
    Path("folder/config.json").write_text(json.dumps(config))
    Path("folder/mine.py").write_text(REMOTE_CODE)
    commands = [
        ("verify", "m.onnx", "--no-engine", "--against", "folder"),
        ("bench", "m.onnx", "--backends", "torch", "--runs", 2),
    ]
    # Loading the code registers its classes, so the trusting runs get processes of their own.
    trusting = [sys.executable, "-m", "modelgym_cli"]
    environment = os.environ | {"HF_MODULES_CACHE": str(Path("modules").absolute())}
    subprocess.run([*trusting, "export", "folder", "-o", "m.onnx", "--trust-remote-code"], check=True, env=environment)
    for command in commands:
        assert "--trust-remote-code" in mgym(*command, code=2).stderr
        subprocess.run([*trusting, *map(str, command), "--trust-remote-code"], check=True, env=environment)


@pytest.mark.slow
def test_offline_a_partial_cache_does_not_drop_the_pooling_in_silence(offline_cache, caplog):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    snapshot = offline_cache("me/encoder")
    transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).save_pretrained(snapshot)
    jobs_for_checkpoint(ExportRequest(source="me/encoder"))
    assert "lacks its pooling" in caplog.text

    caplog.clear()
    known_absent = snapshot.parent.parent / ".no_exist" / snapshot.name
    known_absent.mkdir(parents=True)
    (known_absent / "modules.json").touch()
    jobs_for_checkpoint(ExportRequest(source="me/encoder"))
    assert "pooling" not in caplog.text
