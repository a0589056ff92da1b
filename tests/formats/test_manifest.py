import json
from pathlib import Path

import pytest

from modelgym_cli.formats.manifest import as_text, read_manifest
from tests.support import FIXTURES


@pytest.fixture
def record():
    return json.loads((FIXTURES / "manifest_v1.json").read_text())


def read(record):
    Path("m.engine").write_bytes(b"vtrt")
    Path("m.engine.json").write_text(json.dumps(record))
    return read_manifest(Path("m.engine"))


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("measurements", "scales", "oops"),
        ("measurements", "smoothing", {"x": [0.5]}),
        ("precision", "kept", [{"name": "x"}]),
        ("forms", "int8_conv", "yes"),
        ("engine", "bytes", "4"),
        ("sdk", "name", None),
    ],
)
def test_a_value_of_the_wrong_type_is_named_and_the_manifest_ignored(record, part, key, value, caplog):
    record[part][key] = value
    assert read(record) is None
    assert f"$.{part}.{key}" in caplog.text


def test_unknown_keys_are_ignored(record):
    expected = read(record)
    parts = [record, record["measurements"], record["forms"], record["inputs"][0], record["profiles"][0]["input_ids"]]
    for part in parts:
        part["from_a_later_release"] = 1
    assert as_text(read(record)) == as_text(expected)
