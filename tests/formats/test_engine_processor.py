"""The processor that `build` puts beside an engine."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from modelgym_cli import InputError, UnavailableError
from modelgym_cli.data.processor import Processor
from modelgym_cli.files.outputs import TemporaryFile
from modelgym_cli.formats.export_metadata import METADATA_KEY, ExportMetadata
from modelgym_cli.formats.manifest import describe_plan, processor_folder, read_manifest, save_engine
from tests.support.graphs import write

CONFIG = json.dumps({"id2label": {"0": "no", "1": "yes"}})


def save(folder, **files):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        Path(folder, f"{name}.json").write_text(text)


def foreign(path="m.onnx"):
    return write(path, "g (float[1, 2] x) => (float[1, 2] y) { y = Relu(x) }")


@pytest.fixture
def exported():
    model = onnx.load(foreign())
    metadata = ExportMetadata(source="org/name", task="text-classification", processor="m.processor")
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps(metadata.to_json()))
    onnx.save(model, "m.onnx")
    save("m.processor", tokenizer="first", config=CONFIG)
    return "m.onnx"


def folder_of(engine="m.engine"):
    return processor_folder(Path(engine), read_manifest(Path(engine)))


def files_of(engine="m.engine"):
    return {file.stem: file.read_text() for file in folder_of(engine).iterdir()}


def copies():
    return sorted(Path().glob("*.engine.processor*"))


def test_a_copied_engine_knows_its_processor_labels_and_task(mgym, exported):
    built = mgym("build", exported, "-o", "out/a.engine", "--delete-onnx", "--json").json
    assert Path(built["processor"]) == folder_of("out/a.engine")
    assert Path("m.processor/tokenizer.json").exists()
    shutil.rmtree("m.processor")
    Path("out").rename("elsewhere")
    assert read_manifest(Path("elsewhere/a.engine")).task == "text-classification"
    assert Processor([str(folder_of("elsewhere/a.engine"))]).labels() == ("no", "yes")
    for path in list(Path("elsewhere").iterdir()):
        path.rename(path.with_name(path.name.replace("a.engine", "b.plan")))
    assert files_of("elsewhere/b.plan") == {"tokenizer": "first", "config": CONFIG}


def test_skipping_leaves_no_processor_stale_or_missing(mgym, exported):
    def is_skipped():
        return mgym("build", exported, "--skip-unchanged", "--json").json["skipped"]

    assert [is_skipped(), is_skipped()] == [False, True]
    save("m.processor", tokenizer="second")
    assert not is_skipped()
    assert copies() == [folder_of()]
    (folder_of() / "tokenizer.json").unlink()
    assert folder_of() is None
    assert is_skipped()
    assert files_of()["tokenizer"] == "second"
    shutil.rmtree("m.processor")
    assert not is_skipped()
    assert (copies(), folder_of()) == ([], None)


def test_a_renamed_engine_keeps_its_processor_through_the_next_build(mgym, exported):
    mgym("build", exported)
    Path("m.engine").rename("old.engine")
    Path("m.engine.json").rename("old.engine.json")
    save("m.processor", tokenizer="second")
    mgym("build", exported)
    assert (files_of("old.engine")["tokenizer"], files_of()["tokenizer"]) == ("first", "second")


def test_what_a_user_changed_is_neither_used_in_silence_nor_lost(mgym, exported):
    mgym("build", exported)
    edited = folder_of()
    save(edited, tokenizer="mine")
    with pytest.raises(InputError, match="has changed since"):
        folder_of()
    assert "Move that folder away" in mgym("build", exported, code=2).stderr
    mgym("build", exported, "--processor", edited)
    assert files_of() == {"tokenizer": "mine", "config": CONFIG}
    assert (edited / "tokenizer.json").read_text() == "mine"


def test_a_foreign_file_brings_only_a_processor_from_beside_it(mgym):
    save("hub", tokenizer="theirs", config=CONFIG, notes="{}")
    save("hub/onnx")
    mgym("build", foreign("hub/onnx/m.onnx"), "-o", "m.engine")
    assert files_of() == {"tokenizer": "theirs", "config": CONFIG}
    save("other", tokenizer="lent")
    mgym("build", "hub/onnx/m.onnx", "-o", "m.engine", "--processor=other")
    assert files_of() == {"tokenizer": "lent", "config": CONFIG}

    save(".", config='{"port": 80}')
    assert mgym("build", foreign(), "--json").json["processor"] is None
    save("empty")
    assert "holds no tokenizer" in mgym("build", "m.onnx", "--processor=empty", code=2).stderr


def test_a_failed_save_leaves_the_old_engine_with_the_old_processor(mgym, exported, monkeypatch):
    mgym("build", exported)
    engine, commit = Path("m.engine"), TemporaryFile.commit

    def all_but_the_engine(file):
        if file.destination == engine:
            raise OSError(28, "No space left on device")
        commit(file)

    manifest = read_manifest(engine)
    other = replace(manifest, engine=describe_plan(memoryview(b"other")))
    monkeypatch.setattr(TemporaryFile, "commit", all_but_the_engine)
    with pytest.raises(UnavailableError):
        save_engine(engine, memoryview(b"other"), other, {"tokenizer.json": b"second"})
    assert files_of()["tokenizer"] == "first"
