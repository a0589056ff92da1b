"""Files as the first release of each format wrote them. They are never made again."""

import json
import shutil
from pathlib import Path

import pytest

from modelgym_cli import InputError, read_benchmark, read_self_test, read_table
from modelgym_cli.formats.manifest import processor_folder, read_manifest
from tests.support import FIXTURES


def stored(name):
    return json.loads((FIXTURES / name).read_text())


def assert_holds(now, then):
    """Later releases may add keys."""
    if isinstance(then, dict):
        for key in then:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for each, other in zip(now, then, strict=True):
            assert_holds(each, other)
    else:
        assert now == then


def test_manifest_1(mgym):
    Path("m.engine").write_bytes(b"vtrt")
    shutil.copy(FIXTURES / "manifest_v1.json", "m.engine.json")
    assert_holds(read_manifest(Path("m.engine")).to_json(), stored("manifest_v1.json"))
    assert mgym("inspect", "m.engine", "--json").json["precision"] == "int8"
    Path("m.engine.json").write_text(json.dumps({"format_version": 1000}))
    assert "Upgrade" in mgym("inspect", "m.engine", code=2).stderr


def test_packed_manifest_1(mgym):
    Path("m.engine").write_bytes(b"vtrt")
    shutil.copy(FIXTURES / "manifest_v1_packed.json", "m.engine.json")
    assert_holds(read_manifest(Path("m.engine")).to_json(), stored("manifest_v1_packed.json"))
    assert mgym("inspect", "m.engine", "--json").json["packing"] == {"row_length": 32, "ladder": [1, 2]}


def test_manifest_1_with_a_processor_and_uint8_images():
    engine, record = Path("m.engine"), stored("manifest_v1_images.json")
    engine.write_bytes(b"vtrt")
    shutil.copy(FIXTURES / "manifest_v1_images.json", "m.engine.json")
    folder = Path(record["processor"]["folder"])
    folder.mkdir()
    (folder / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.25}')
    manifest = read_manifest(engine)
    assert_holds(manifest.to_json(), record)
    assert (manifest.task, processor_folder(engine, manifest)) == ("image-classification", folder)
    assert manifest.source_profiles[0]["pixel_values"].max == (32, 3, 8, 8)


def test_export_metadata_1(mgym):
    found = mgym("inspect", FIXTURES / "export_v1.model", "--json").json["export"]
    assert_holds(found, {"axis_limits": {"sequence": {"min": 1, "default": 6}}, "value_ranges": {"input": {"high": 9}}})
    assert isinstance(found["value_ranges"]["input"]["high"], int)
    built = mgym("build", FIXTURES / "export_v1.model", "-o", "m.engine", "--json").json
    assert built["profiles"][0]["input"]["max"] == [32, 6]


def test_export_metadata_1_with_multiples(mgym):
    model = FIXTURES / "export_v1_multiples.model"
    assert "8 to 64, in multiples of 8" in mgym("inspect", model).stdout
    assert "Use 16 or 24" in mgym("build", model, "-o", "m.engine", "--dim", "height=20", code=2).stderr
    assert mgym("build", model, "-o", "m.engine", "--json").json["profiles"][0]["x"]["max"] == [32, 3, 64, 32]
    limit = read_manifest(Path("m.engine")).axis_limits["height"]
    assert (limit.min, limit.max, limit.multiple) == (8, 64, 8)


def test_benchmark_1():
    assert_holds(read_benchmark(FIXTURES / "benchmark_v1.json").to_json(), stored("benchmark_v1.json"))
    Path("new.json").write_text(json.dumps({"format_version": 1000}))
    with pytest.raises(InputError, match="Upgrade"):
        read_benchmark("new.json")


def test_self_test_1():
    assert_holds(read_self_test(FIXTURES / "self_test_v1.json").to_json(), stored("self_test_v1.json"))
    Path("new.json").write_text(json.dumps({"format_version": 1000}))
    with pytest.raises(InputError, match="Upgrade"):
        read_self_test("new.json")
    with pytest.raises(InputError, match="not a self-test report"):
        read_self_test(FIXTURES / "benchmark_v1.json")


def test_calibration_cache_1():
    table = read_table(FIXTURES / "table_v1.cache")
    assert list(table.scales) == ["x", "h", "biased", "active", "logits"]
    assert table.to_cache() == (FIXTURES / "table_v1.cache").read_bytes()
