"""`make --ray`, on nodes that cannot see the project. Their GPUs are declared, and RTX builds without one."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

from modelgym_cli import make
from modelgym_cli.errors import InputError, UnavailableError
from modelgym_cli.formats.manifest import processor_folder, read_manifest
from modelgym_cli.jobs.cluster import connected
from modelgym_cli.jobs.pools import working_nodes
from tests.api.evaluate import models
from tests.api.evaluate.test_tasks import detector, save_image
from tests.support import ROOT, graphs
from tests.support.ray_cluster import parent_of, running_cluster

# A test run that a shell has put in the background ignores Ctrl-C, and so would its children.
WITHOUT_SDK = """import signal, sys; sys.modules.update(tensorrt_rtx=None, cuda=None)
signal.signal(signal.SIGINT, signal.default_int_handler)
from modelgym_cli.cli.app import main; main()"""
HANGS_OR_CRASHES = """import os, time
def hangs(): time.sleep(600)
def crashes(): os.abort()
"""


def start_make(cluster, *flags):
    """Start a driver that has neither TensorRT nor CUDA."""
    words = ["make", "--ray", cluster.address, "--no-engine", "--json", "--quiet", *flags]
    return subprocess.Popen([sys.executable, "-c", WITHOUT_SDK, *words], stdout=subprocess.PIPE)


def statuses(driver):
    document = json.loads(driver.communicate()[0])
    return {each["name"]: each["problem"] or each["status"] for each in document["targets"]}


def wait_for(look, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def files_naming(cluster):
    """Return the driver's files in which a path on a node appears."""
    files = [file for file in Path().rglob("*") if file.is_file()]
    return [file for file in files if os.fsencode(cluster.folder) in file.read_bytes()]


def test_targets_land_on_their_gpu_types_and_outlive_a_killed_worker(ray_cluster, mgym):
    graphs.write_samples("calibration.npz", graphs.mlp("m.onnx"))
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="weights.bin")
    Path("tokenizer.json").write_text("{}")
    entry = '[models.m]\nsource = "m.onnx"\nprecision = "int8"\ncalib_data = "calibration.npz"\n'
    Path("mgym.toml").write_text(f'{entry}gpus = ["L4", "h100"]')
    driver = start_make(ray_cluster)
    attempts = {}
    while driver.poll() is None:
        for node, pid, words in ray_cluster.steps("build"):
            if not attempts:
                # Above the command are the job's process and then Ray's worker.
                os.kill(parent_of(parent_of(pid)), signal.SIGKILL)
            attempts[pid] = (node, Path(next(word for word in words if word.startswith("--output"))).parent.name)
        time.sleep(0.05)
    assert driver.returncode == 0, driver.stdout.read()
    assert len(attempts) == 3 and len(set(attempts.values())) == 2
    for node, step in attempts.values():
        engine = Path("out/m", {"L4": "L4", "H100": "h100"}[node], "int8/model.engine")
        assert engine.read_bytes() == Path("out/.mgym-steps", step, "model.engine").read_bytes()
        manifest = read_manifest(engine)
        assert manifest.source["path"] == str(Path("m.onnx").absolute())
        assert manifest.settings["calib_data"] == str(Path("calibration.npz").absolute())
        assert (processor_folder(engine, manifest) / "tokenizer.json").exists()
    assert files_naming(ray_cluster) == []

    # Only the H100's step is taken away, so only the H100's target may miss it. This driver has an SDK of its own.
    step_of = dict(attempts.values())
    Path("out/.mgym-steps", f"{step_of['H100']}.result").unlink()
    targets = make(ray=ray_cluster.address, no_engine=True, dry_run=True).targets
    assert {each.gpu: each.status for each in targets} == {"L4": "unchanged", "h100": "outdated"}

    Path("mgym.toml").write_text(f'{entry}gpus = ["L4", "L40"]')
    refusal = mgym("make", "--ray", ray_cluster.address, "--json", code=3).json["error"]["message"]
    assert "L40, which the cluster lacks. Its GPU types: H100, L4." in refusal


def test_a_local_run_and_the_help_do_not_import_ray():
    graphs.mlp("m.onnx")
    Path("mgym.toml").write_text('[models.m]\nsource = "m.onnx"')
    without_ray = "import sys; sys.modules['ray'] = None; from modelgym_cli.cli.app import main; main()"
    for words in (["--help"], ["make", "--dry-run"]):
        subprocess.run([sys.executable, "-c", without_ray, *words], check=True, capture_output=True)


@pytest.mark.slow
def test_every_kind_of_input_travels_and_gives_what_one_machine_gives(ray_cluster):
    from tests.support import checkpoints

    checkpoints.save(Path("bert"))
    checkpoints.add_tokenizer(Path("bert"))
    Path("texts.txt").write_text("the first\nthe second one\n")
    models.sentiment("sentiment.onnx")
    models.reviews()
    code = Path("code")
    code.mkdir()
    (code / "width").write_text("4")
    (code / "beside.py").write_text(
        "from pathlib import Path\nWIDTH = int(Path(__file__).with_name('width').read_text())"
    )
    (code / "mine.py").write_text(
        "from beside import WIDTH\ndef width(labels, answers): return WIDTH\n"
        "def linear():\n import torch; torch.manual_seed(0); return torch.nn.Linear(WIDTH, 2), torch.ones(2, WIDTH)"
    )
    Path("mgym.toml").write_text("""
        [defaults]
        gpus = "L4"
        [models.bert]
        source = "bert"
        precision = "int8"
        calibrate = { data = "texts.txt" }
        verify = { data = "texts.txt", processor = "bert", max_error = 0.5 }
        [models.linear]
        source = "code/mine.py:linear"
        [models.sentiment]
        source = "sentiment.onnx"
        eval = { data = "rows.csv", metric = "code/mine.py:width" }
    """)
    remote = make(ray=ray_cluster.address, no_engine=True)
    assert [each.problem for each in remote.targets] == [None] * 3
    assert remote.targets[2].score == 4
    assert files_naming(ray_cluster) == []
    assert [each.status for each in make(ray=ray_cluster.address, no_engine=True).targets] == ["unchanged"] * 3
    Path("mgym.toml").write_text(Path("mgym.toml").read_text().replace('gpus = "L4"', ""))
    with pytest.raises(InputError, match="several GPU types: H100, L4"):
        make(ray=ray_cluster.address)
    local = make(names="bert", output="local", no_engine=True).targets[0]
    assert Path(local.onnx).read_bytes() == Path(remote.targets[0].onnx).read_bytes()
    assert local.error == pytest.approx(remote.targets[0].error, rel=1e-3)


@pytest.mark.slow
def test_tables_plugins_and_listed_images_travel_under_odd_names(ray_cluster, mgym, monkeypatch):
    folder = Path("a b [1] é*'%s=@").absolute()
    (folder / "project").mkdir(parents=True)
    monkeypatch.chdir(folder)
    graphs.write_samples("c.npz", graphs.mlp("m [1].onnx"))
    mgym("calibrate", "m [1].onnx", "--data", "c.npz", "-o", "t [é].cache")
    Path("p [1].so").write_text("RTX asks only that it is there")
    detector("detector.onnx", [0.5] * 4)
    save_image("coco/val/a [é].png", "red", (200, 100))
    document = {
        "images": [{"id": 7, "file_name": str(Path("coco/val/a [é].png").absolute())}],
        "categories": [{"id": 17, "name": "cat"}],
        "annotations": [{"image_id": 7, "category_id": 17, "bbox": [50, 25, 100, 50]}],
    }
    models.write_rows("coco/annotations/instances_val.json", document)
    monkeypatch.chdir("project")
    text = """
        [defaults]
        gpus = "L4"
        [models.table]
        source = "../m [1].onnx"
        precision = "int8"
        calib_table = "../t [é].cache"
        plugin = "../p [1].so"
        [models.coco]
        source = "../detector.onnx"
        eval = { data = "../coco/annotations/instances_val.json" }
    """
    Path("mgym.toml").write_text(text, "utf-8")
    table, coco = make(ray=ray_cluster.address, no_engine=True, output="../out [1]").targets
    assert (table.problem, coco.problem, coco.score) == (None, None, 1)
    assert read_manifest(Path(table.engine)).settings["calib_table"] == f"{folder}/project/../t [é].cache"


@pytest.fixture
def stuck():
    """A project in which one export never ends, beside a model that builds."""
    graphs.mlp("m.onnx")
    Path("bad.py").write_text(HANGS_OR_CRASHES)
    text = '[defaults]\ngpus = "L4"\n[models.m]\nsource = "m.onnx"\n[models.hangs]\nsource = "bad.py:hangs"\n'
    Path("mgym.toml").write_text(text)
    return text


@pytest.mark.slow
def test_a_failure_a_crash_or_a_hang_costs_one_target(ray_cluster, stuck):
    Path("empty.txt").touch()
    more = '[models.crashes]\nsource = "bad.py:crashes"\n'
    more += '[models.fails]\nsource = "m.onnx"\nprecision = "int8"\ncalib_data = "empty.txt"\n'
    Path("mgym.toml").write_text(stuck + more)
    found = statuses(start_make(ray_cluster, "--step-timeout=60"))
    assert found["m"] == "built"
    assert "taken for a hang" in found["hangs"]
    assert "ended with code -6" in found["crashes"] or "SIGABRT" in found["crashes"]
    assert found["fails"].startswith("build: ")
    assert str(ray_cluster.folder) not in str(found) and files_naming(ray_cluster) == []
    assert ray_cluster.steps("export") == []


@pytest.mark.slow
@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_driver_leaves_no_step_running_and_keeps_those_done(ray_cluster, stuck, end):
    Path("good.py").write_text("import torch\ndef f(): return torch.nn.Linear(4, 2), torch.ones(2, 4)")
    Path("mgym.toml").write_text(f'{stuck}[models.good]\nsource = "good.py:f"')
    driver = start_make(ray_cluster)
    (result,) = wait_for(lambda: list(Path("out/.mgym-steps").glob("export-*.result")))
    wait_for(lambda: ray_cluster.steps("export"))
    driver.send_signal(end)
    assert driver.wait() in (130, -signal.SIGKILL)
    wait_for(lambda: not ray_cluster.steps("export"), seconds=30)
    onnx.checker.check_model(json.loads(result.read_text())["output"])


@pytest.fixture
def own_cluster(tmp_path, monkeypatch):
    """A cluster whose nodes a test may change. Its head has an L4."""
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    graphs.mlp("m.onnx")
    Path("mgym.toml").write_text('[models.m]\nsource = "m.onnx"\ngpus = "H100"')
    with running_cluster(project, ["L4"]) as cluster:
        yield cluster


def path_with(folder, files):
    """Return a PYTHONPATH on which these files come before the real ones."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return f"{folder}:{ROOT}"


@pytest.mark.slow
def test_a_killed_node_is_replaced_and_a_lost_type_fails_its_targets(own_cluster):
    own_cluster.add_node("first", "H100")
    driver = start_make(own_cluster)
    wait_for(lambda: own_cluster.steps("build"))
    own_cluster.kill_node("first")
    own_cluster.add_node("second", "H100")
    wait_for(lambda: any(node == "second" for node, *_ in own_cluster.steps("build")))
    assert statuses(driver) == {"m": "built"}
    assert list(own_cluster.scratch("second").glob("mgym-*")) == []

    driver = start_make(own_cluster, "--output=again", "--step-timeout=5")
    wait_for(lambda: own_cluster.steps("build"))
    own_cluster.kill_node("second")
    assert "no H100 node for 5 s" in statuses(driver)["m"]


@pytest.mark.slow
def test_the_nodes_sdk_names_a_build_and_unlike_nodes_are_refused(own_cluster, tmp_path):

    def status():
        return make(ray=own_cluster.address, dry_run=True).targets[0].status

    def remove(name):
        own_cluster.kill_node(name)
        with connected(own_cluster.address) as ray:
            wait_for(lambda: len(working_nodes(ray)) == len(own_cluster.nodes))

    own_cluster.add_node("old", "H100")
    assert make(ray=own_cluster.address).passed
    own_cluster.add_node("new", "H100", PYTHONPATH=path_with(tmp_path / "new", {"tensorrt/__init__.py": "# 99"}))
    with pytest.raises(UnavailableError, match=r"H100 nodes .* have different SDKs"):
        status()
    remove("old")
    assert status() == "outdated"

    other = {"modelgym_cli/__init__.py": "", "modelgym_cli/version.py": "__version__ = '0.0.1'"}
    own_cluster.add_node("other", None, PYTHONPATH=path_with(tmp_path / "other", other))
    with pytest.raises(UnavailableError, match=r"CPU node at 127.0.0.1 has mgym 0.0.1"):
        status()
    remove("other")
    none = {"sitecustomize.py": "import sys; sys.modules['modelgym_cli'] = None"}
    own_cluster.add_node("none", None, PYTHONPATH=path_with(tmp_path / "none", none))
    with pytest.raises(UnavailableError, match=r"cannot run mgym \(ModuleNotFoundError"):
        status()
