"""`mgym run --ray` against `mgym run`, on two real nodes that cannot see the driver's files."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image

from modelgym_cli import InputError, Pipeline, run
from modelgym_cli.formats.manifest import manifest_path
from tests.api.evaluate import models
from tests.api.pipeline.test_recordings import speller, spoken
from tests.support import ROOT, answering, graphs
from tests.support.answering import write_lines
from tests.support.ray_cluster import free_port, running_cluster
from tests.trt.test_sdk_releases import BINDINGS, install_bindings

RUN = [sys.executable, "-m", "modelgym_cli", "run"]
TIMES = ("seconds", "load_seconds", "samples_per_second")
FIRST_RESULT = re.compile(r"First result from process (\d+) on node (\w+)")


@pytest.fixture
def both(mgym, ray_cluster):
    """Run a command alone and then on the cluster, insist that nothing differs, and return the second outcome."""

    def compare(*words, output, code=0):
        seen = []
        for flags in ([], ["--ray", ray_cluster.address]):
            Path(output).unlink(missing_ok=True)
            outcome = mgym("run", *words, "-o", output, "--json", *flags, code=code)
            document = {key: value for key, value in outcome.json.items() if key not in TIMES}
            said = [line for line in outcome.stderr.splitlines() if not line.startswith(("Running", "Waiting"))]
            seen.append((document, said, Path(output).read_bytes() if code == 0 else list(Path().glob(f"*{output}*"))))
        assert seen[0] == seen[1]
        return outcome

    return compare


class PipedRun:
    """A run on a cluster whose standard input the test fills, for as long as it takes to see something happen."""

    def __init__(self, address, model, *flags):
        self.model, self.lines = model, []
        with Path("ray.out").open("wb") as output, Path("ray.log").open("wb") as log:
            command = [*RUN, model, "--data", "-", "--ray", address, *flags]
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def workers(self):
        return FIRST_RESULT.findall(Path("ray.log").read_text())

    def nodes(self):
        return {node for _, node in self.workers()}

    def feed_until(self, has_happened):
        deadline = time.monotonic() + 120
        while not has_happened():
            assert time.monotonic() < deadline and self.process.poll() is None, Path("ray.log").read_text()
            lines = answering.sentences(200 + len(self.lines) % 101, longest=30)
            self.process.stdin.write("".join(f"{line}\n" for line in lines).encode())
            self.lines += lines

    def check_against_a_local_run(self):
        self.process.stdin.close()
        assert self.process.wait(120) == 0, Path("ray.log").read_text()
        assert run(self.model, write_lines("t.txt", self.lines), "local.jsonl").samples == len(self.lines)
        assert Path("ray.out").read_bytes() == Path("local.jsonl").read_bytes()


def test_both_nodes_share_standard_input(ray_cluster):
    with PipedRun(ray_cluster.address, answering.encoder(), "-v") as piped:
        piped.feed_until(lambda: len(piped.nodes()) == 2)
        piped.check_against_a_local_run()


@pytest.mark.slow
def test_a_killed_worker_costs_no_row(ray_cluster):
    with PipedRun(ray_cluster.address, answering.encoder(), "-v") as piped:
        piped.feed_until(lambda: len(piped.nodes()) == 2)
        for process, _ in piped.workers():
            os.kill(int(process), signal.SIGKILL)
        piped.feed_until(lambda: len(piped.workers()) == 4)
        piped.check_against_a_local_run()


@pytest.mark.slow
def test_a_lost_node_costs_no_row(tmp_path):
    with running_cluster(tmp_path) as cluster:
        cluster.add_node("spare", None)
        with PipedRun(cluster.address, answering.encoder(), "-v") as piped:
            piped.feed_until(lambda: len(piped.nodes()) == 3)
            cluster.kill_node("spare")
            piped.feed_until(lambda: len(piped.workers()) == 4)
            piped.check_against_a_local_run()


def images(count):
    Path("images").mkdir()
    for index in range(count):
        pixels = np.random.default_rng(index).integers(0, 256, (40, 30 + index % 9, 3), np.uint8)
        Image.fromarray(pixels).save(f"images/{index:03}.{'png' if index % 2 else 'jpg'}")
    return graphs.convnet("m.onnx"), "--data", "images", "--mean", "0.5", "--std", "0.25"


@pytest.mark.slow
def test_images_keep_their_names(both):
    words = images(150)
    for index in (*range(16), 149):
        next(Path("images").glob(f"{index:03}.*")).write_text("not an image")
    Path(os.fsdecode(b"images/\xff.png")).write_bytes(Path("images/021.png").read_bytes()[:200])
    outcome = both(*words, "--keep-going", output="o.parquet")
    assert (outcome.json["samples"], outcome.json["failed"]) == (151, 18)
    assert "Cannot read the image images/000.jpg" in outcome.stderr


@pytest.mark.slow
def test_a_bad_sample_leaves_no_file(both):
    words = images(100)
    Path("images/091.png").write_text("not an image")
    outcome = both(*words, output="o.npy", code=2)
    assert "images/091.png" in outcome.json["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("output", ["o.npy", "o.npz"])
def test_texts_with_their_counts(both, output):
    rows = [json.dumps({"text": text}) for text in answering.sentences(3000, longest=30)]
    rows[5], rows[700], rows[2999] = "", "{broken", '{"text": "\\ud800"}'
    model = answering.encoder(outputs=", float[batch, sequence, 32] h")
    flags = ["--output-name", "h"] if output == "o.npy" else []
    counts = both(model, "--data", write_lines("t.jsonl", rows), "--keep-going", *flags, output=output).json
    assert (counts["samples"], counts["blank_lines"], counts["failed"]) == (2999, 1, 2)
    assert counts["truncated"] > 0


@pytest.mark.slow
def test_recordings(both):
    Path("speech").mkdir()
    for index in range(9):
        soundfile.write(f"speech/{index}.{'wav' if index % 2 else 'flac'}", spoken("AB|" * (index + 1)), 16_000)
    Path("speech/5.wav").write_text("not sound")
    both(speller(), "--data", "speech", "--keep-going", output="o.jsonl")
    records = [json.loads(line) for line in Path("o.jsonl").read_text().splitlines()]
    assert records[1] == {"index": 1, "file": "speech/1.wav", "text": "AB AB"}
    assert records[5]["error"].startswith("Cannot read speech/5.wav")


@pytest.mark.slow
def test_arrays_and_weights_in_a_file_of_their_own(both):
    Path("models/weights").mkdir(parents=True)
    model = onnx.load(graphs.convnet("m.onnx"))
    onnx.save(model, "models/m.onnx", save_as_external_data=True, location="weights/all.bin")
    np.save("x.npy", graphs.normal(300, 3, 32, 32))
    assert both("models/m.onnx", "--data", "x.npy", output="o.npy").json["samples"] == 300


@pytest.mark.slow
def test_a_given_processor_travels_with_its_labels(both):
    model = models.sentiment("m.onnx")
    answering.write_json("checkpoint/config.json", {"id2label": {"0": "no", "1": "yes"}})
    flags = ["--task", "text-classification", "--processor", "checkpoint"]
    both(model, "--data", write_lines("t.txt", ["good", "bad"]), *flags, output="o.jsonl")
    assert [json.loads(line)["label"] for line in Path("o.jsonl").read_text().splitlines()] == ["yes", "no"]


@pytest.mark.slow
def test_a_workers_error_names_the_drivers_files(both):
    model = answering.encoder()
    Path("tokenizer.json").write_text("{")
    outcome = both(Path(model).absolute(), "--data", write_lines("t.txt", ["a"]), output="o.npy", code=2)
    assert str(Path("tokenizer.json").absolute()) in outcome.json["error"]["message"]


@pytest.mark.slow
def test_ray_says_nothing_and_leaves_nothing(ray_cluster):
    command = [*RUN, answering.encoder(), "--data", write_lines("t.txt", answering.sentences(2000)), "--task", "raw"]
    earlier = set(ray_cluster.folder.glob("*/tmp/**/m.onnx"))
    local = subprocess.run([*command, "-q"], capture_output=True, check=True)
    spread = subprocess.run([*command, "-q", "--ray", ray_cluster.address], capture_output=True, check=True)
    assert (spread.stdout, spread.stderr) == (local.stdout, b"")
    assert set(ray_cluster.folder.glob("*/tmp/**/m.onnx")) <= earlier


def peak_megabytes(command):
    # A child's peak starts at its parent's, so a small process must be the parent.
    measure = "import os, subprocess, sys; print(os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2].ru_maxrss)"
    done = subprocess.run([sys.executable, "-c", measure, *map(str, command)], stdout=subprocess.PIPE, check=True)
    assert done.stdout.startswith(b"Wrote")
    return int(done.stdout.split()[-1]) / 1024


@pytest.mark.slow
def test_ten_times_the_input_takes_the_same_memory(ray_cluster):
    model = answering.lookup(graphs.normal(20, 32), "batch, sequence, 32")
    lines = [f"{text} {'x' * 1000}" for text in answering.sentences(20_000)]
    peaks = [
        peak_megabytes(
            [*RUN, model, "--data", write_lines("t.txt", lines * n), "-o", "o.npy", "--ray", ray_cluster.address]
        )
        for n in (1, 10)
    ]
    # The larger run reads 200 MB, and writes 600 MB.
    print(f"The driver peaked at {peaks} MB.")
    assert peaks[1] < peaks[0] + 50


def engine_built_on(mgym, gpu_name):
    mgym("build", str(answering.encoder()), "-o", "built/m.engine")
    file = manifest_path(Path("built/m.engine"))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"gpu": {"name": gpu_name}}))
    return "built/m.engine"


def test_an_engine_for_a_gpu_that_the_cluster_lacks(mgym, ray_cluster):
    engine = engine_built_on(mgym, "NVIDIA A100-SXM4-80GB")
    outcome = mgym(
        "run",
        engine,
        "--data",
        write_lines("t.txt", ["a"]),
        "--json",
        "-o",
        "o.npy",
        "--ray",
        ray_cluster.address,
        code=3,
    )
    assert outcome.json["error"]["message"].endswith("of the type A100. The cluster's GPUs: H100, L4.")


# Ray gives its own daemons little time to start, and they have no use for the stand-in.
STAND_IN = """import sys
if "modelgym_cli" in sys.orig_argv or any(word.endswith("default_worker.py") for word in sys.orig_argv):
    from tests.support.stand_in import install
    install()
"""


@pytest.mark.slow
def test_an_engine_runs_on_its_kind_of_gpu_for_a_driver_with_none(mgym, tmp_path, tmp_path_factory):
    libraries = tmp_path_factory.mktemp("stand_in")
    install_bindings(BINDINGS[-1], "11", libraries)
    (libraries / "sitecustomize.py").write_text(STAND_IN)
    stand_in = {"PYTHONPATH": f"{libraries}:{ROOT}", "LD_LIBRARY_PATH": str(libraries), "MGYM_SDK": "tensorrt"}

    def mgym_with_a_gpu(*words):
        subprocess.run([sys.executable, "-m", "modelgym_cli", *words], env=os.environ | stand_in, check=True)

    engine = engine_built_on(mgym_with_a_gpu, "NVIDIA H100 80GB HBM3")
    data = write_lines("t.txt", answering.sentences(2000, longest=30))
    mgym_with_a_gpu("run", engine, "--data", data, "-o", "local.npy")
    # A worker on the L4 would find no GPU, and fail the run.
    with running_cluster(tmp_path, ["L4"]) as cluster:
        cluster.add_node("H100", "H100", **stand_in)
        mgym("run", engine, "--data", data, "-o", "o.npy", "--ray", cluster.address)
    assert Path("o.npy").read_bytes() == Path("local.npy").read_bytes()


def test_what_cannot_be_sent_is_refused_before_connecting(mgym):
    model, data, nobody = answering.encoder(), write_lines("t.txt", ["a"]), f"127.0.0.1:{free_port()}"
    assert "Drop --device" in mgym("run", model, "--data", data, "--ray", nobody, "--device", 1, code=2).stderr
    assert "does not exist" in mgym("run", "no.engine", "--data", data, "--ray", nobody, code=2).stderr
    with Pipeline(model) as pipeline, pytest.raises(InputError, match="cannot be sent"):
        run(pipeline, data, "o.npy", ray=nobody)
