"""docs/formats.md names the keys and types that mgym really writes, and no others."""

import json
import re
from pathlib import Path

import onnx
import pytest

from modelgym_cli import read_benchmark, read_self_test, read_table
from modelgym_cli.data import processor_paths
from modelgym_cli.formats.export_metadata import METADATA_KEY, ExportMetadata
from modelgym_cli.formats.triton.raw import read_pipeline_settings
from modelgym_cli.formats.verify_record import record_verdict
from modelgym_cli.jobs.job import Job
from modelgym_cli.trt.builder.fallbacks import Fallbacks
from tests.docs.runner import Reader
from tests.support import FIXTURES, ROOT, answering, graphs
from tests.support.foreign import fused

PAGE = ROOT / "docs" / "formats.md"
SCALARS = {"null": [type(None)], "boolean": [bool], "integer": [int], "number": [int, float], "string": [str]}
# Only a build for a DLA, or with an SDK other than TensorRT-RTX, writes these settings.
NOT_WRITTEN_HERE = {"default_device_type", "dla_core", "gpu_fallback", "hardware_compatibility_level"}


class Page:
    """The page's tables of keys, against which documents are checked."""

    def __init__(self):
        self.sections, self.tables = {}, {}
        self.met = set()
        for section in re.split(r"\n#+ ", PAGE.read_text()):
            title = section.partition("\n")[0]
            self.sections[title] = section
            if "| Key | Type |" in section:
                rows = re.findall(r"^\| (`.+?`) \| (.+?) \| (.+) \|$", section, re.M)
                self.tables[title] = {key: rest for keys, *rest in rows for key in quoted(keys)}

    def check(self, title, record):
        for key, value in record.items():
            assert key in self.tables[title], f"{title} has no row for {key}"
            assert self.fits(value, *self.tables[title][key]), f"{title} has the wrong type for {key}: {value!r}"
            self.met.add((title, key))

    def fits(self, value, kind, meaning):
        choices = re.split(r" or (?![^(]*\))", kind)
        if len(choices) > 1:
            return any(self.fits(value, choice, meaning) for choice in choices)
        container, _, item = kind.partition(" of ")
        if container == "list":
            item = item[1:-1] if item.startswith("(") else item
            return isinstance(value, list) and all(self.fits(each, item, meaning) for each in value)
        if kind == "any" or kind in SCALARS:
            return kind == "any" or type(value) in SCALARS[kind]
        if not isinstance(value, dict):
            return False
        if container == "map":
            return all(self.fits(each, item, meaning) for each in value.values())
        if kind == "object":
            return set(value) <= set(quoted(meaning))
        self.check(re.match(r"\[(\w+)\]", kind)[1], value)
        return True


def quoted(text):
    return re.findall(r"`([\w.]+)`", text)


def load(path):
    return json.loads(Path(path).read_text())


def as_written(record):
    return json.loads(json.dumps(record.to_json()))


def fresh_manifests(mgym):
    """Build engines whose manifests between them have the records that the fixtures lack."""
    images = ["--uint8-images", "--mean", "0.5,0.5,0.5", "--std", "0.2,0.2,0.2"]
    samples = graphs.write_samples("samples.npz", graphs.mlp("quantized.onnx"))
    fused.dense("repaired.onnx")
    builds = {
        answering.encoder(): [],
        graphs.convnet("images.onnx"): images,
        "quantized.onnx": ["--int8", "--calib-data", samples, "--keep-fp32", "node_logits"],
        "repaired.onnx": [],
        graphs.mlp("cut.onnx"): ["--cut-at", "active"],
    }
    for model, flags in builds.items():
        mgym("build", model, "-o", "fresh.engine", *flags)
        yield load("fresh.engine.json")


def documents(mgym):
    """Yield the title of a table with a document: each fixture, and what today's code writes."""
    for path in FIXTURES.glob("manifest_*.json"):
        yield "Manifest", load(path)
    for manifest in fresh_manifests(mgym):
        yield "Manifest", manifest
    yield "Settings", Fallbacks(gpu_layers=["a"], unscaled_tensors=["b"]).to_json()
    signature = mgym("inspect", graphs.shape_tensor_model("shapes.onnx"), "--json").json
    yield "TensorSpec", next(spec for spec in signature["inputs"] if "holds_shape" in spec)

    for path in FIXTURES.glob("export_*.model"):
        properties = {each.key: each.value for each in onnx.load(path, format="protobuf").metadata_props}
        yield "Export metadata", json.loads(properties[METADATA_KEY])
        yield "Export metadata", as_written(ExportMetadata.from_properties(properties))

    record_verdict(Path("m.engine"), "0" * 64, None, passed=True)
    yield "Verdict", load("m.engine.verified")
    yield "Verdict", load(FIXTURES / "verdict_v1.json")

    yield "Pipeline settings", load(FIXTURES / "triton_pipeline_v1.json")
    yield "Pipeline settings", json.loads(read_pipeline_settings(FIXTURES / "triton_pipeline_v1.json").to_bytes())

    mgym("bench", "cut.onnx", "--backends", "onnx", "--batch-sizes", 1, "--runs", 2, "--out", "bench.json")
    yield "Benchmark results", load("bench.json")
    yield "Benchmark results", as_written(read_benchmark(FIXTURES / "benchmark_v1.json"))
    yield "Self-test report", as_written(read_self_test(FIXTURES / "self_test_v1.json"))

    Path("mgym.toml").write_text('[models.a]\nsource = "cut.onnx"\n')
    for result in (load(FIXTURES / "make_1.json"), mgym("make", "--dry-run", "--no-engine", "--json").json):
        del result["schema_version"]
        yield "Project result", result

    Job(step="time", arguments={"engine": "m.engine"}).save(Path("job.json"))
    for path in ("job.json", *FIXTURES.glob("jobs_*/*.json")):
        yield "Job file", load(path)


def test_the_page_and_the_files_have_the_same_keys(mgym):
    page = Page()
    for title, document in documents(mgym):
        page.check(title, document)
    listed = {(title, key) for title, keys in page.tables.items() for key in keys}
    assert listed - page.met - {("Settings", key) for key in NOT_WRITTEN_HERE} == set()


@pytest.mark.parametrize(
    ("planted", "complaint"),
    [
        ({"colour": "red"}, "no row for colour"),
        ({"profiles": [{"x": {"median": [1]}}]}, "no row for median"),
        ({"engine": {"md5": ""}}, "wrong type for engine"),
        ({"inputs": [{"shape": [1.5]}]}, "wrong type for shape"),
    ],
)
def test_a_planted_key_or_type_is_caught(planted, complaint):
    with pytest.raises(AssertionError, match=complaint):
        Page().check("Manifest", planted)


def test_every_versioned_format_has_a_table():
    sources = (ROOT / "modelgym_cli").rglob("*.py")
    versioned = [path for path in sources if re.search(r"^FORMAT_VERSION =", path.read_text(), re.M)]
    assert len(versioned) == sum("format_version" in keys for keys in Page().tables.values()), versioned


def test_the_processor_folders_files_are_those_that_a_build_copies():
    copied = {*processor_paths._FILES, *processor_paths._SENTENCE_FILES, processor_paths.POOLING_COPY}
    assert {name for name in quoted(Page().sections["Processor folder"]) if name.endswith(".json")} == copied


def test_the_example_table_is_what_mgym_writes():
    Reader().follow(PAGE)
    assert read_table("example.cache").to_cache() == Path("example.cache").read_bytes()
