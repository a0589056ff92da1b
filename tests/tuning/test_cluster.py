"""`tune --ray`. The nodes run engines on the stand-in, and the driver has no GPU."""

import json
import os
from pathlib import Path

import pytest

from modelgym_cli import tune
from modelgym_cli.errors import InputError, UnavailableError
from modelgym_cli.files.inputs import sha256_of
from modelgym_cli.formats.manifest import read_manifest
from modelgym_cli.formats.verify_record import last_verdict
from tests.api.evaluate import models
from tests.support import ROOT, graphs
from tests.support.ray_cluster import running_cluster
from tests.trt.test_sdk_releases import BINDINGS, install_bindings

# Ray's own processes have no use for the stand-in, which is slow to import.
IN_STEPS_ONLY = """import os
if "MGYM_MIRROR" in os.environ:
    from tests.support.stand_in import install
    install()
"""


@pytest.mark.parametrize(
    ("options", "message"), [({"gpu": "L4"}, "--gpu chooses"), ({"ray": "127.0.0.1:1", "device": 1}, "--device cannot")]
)
def test_a_flag_that_cannot_apply_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        tune(graphs.mlp("m.onnx"), **options)


@pytest.mark.slow
def test_a_node_without_a_real_gpu_is_refused(ray_cluster, no_gpu):
    with pytest.raises(UnavailableError, match="On the L4 nodes"):
        tune(graphs.mlp("m.onnx"), ray=ray_cluster.address, gpu="L4")


@pytest.mark.slow
def test_a_search_runs_on_the_nodes_of_its_gpu_type(tmp_path, monkeypatch, mgym):
    project, libraries = tmp_path / "project", tmp_path / "libraries"
    install_bindings(BINDINGS[-1], "11", libraries)
    (libraries / "sitecustomize.py").write_text(IN_STEPS_ONLY)
    stand_in = {"PYTHONPATH": f"{libraries}:{ROOT}", "LD_LIBRARY_PATH": str(libraries), "MGYM_SDK": "tensorrt"}
    project.mkdir()
    monkeypatch.chdir(project)
    data = models.labelled_vectors(graphs.mlp("m.onnx"))
    with running_cluster(project, ["L4"]) as cluster:
        # Only this node can run an engine.
        cluster.add_node("H100", "H100", **stand_in)
        words = ["tune", "m.onnx", "--data", data, "--max-drop=0.05", "--work-dir=work", "--ray", cluster.address]
        assert "Its GPU types: H100, L4" in mgym(*words, "--gpu=A100", "--json", code=3).json["error"]["message"]
        result = mgym(*words, "--gpu=H100", "--json").json
        again = mgym(*words, "--gpu=H100", "--json").json
    assert {each["status"] for each in result["candidates"]} <= {"won", "slower", "inaccurate"}
    assert "int8" in [each["name"] for each in result["candidates"]] and result["source_score"] == 1
    assert all(each["resumed"] for each in again["candidates"]) and again["winner"] == result["winner"]
    assert read_manifest(Path("m.engine")).sdk["name"] == "tensorrt"
    assert last_verdict(Path("m.engine"), sha256_of([Path("m.engine")]), None)
    assert all(json.loads(file.read_text())["passed"] for file in Path("work/jobs").glob("verify-*.result"))
    files = [file for file in Path().rglob("*") if file.is_file()]
    assert [file for file in files if os.fsencode(cluster.folder) in file.read_bytes()] == []
