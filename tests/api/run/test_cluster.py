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
from modelgym_cli.jobs.cluster import GPU_TYPE_LABEL, connected
from tests.api.evaluate import models
from tests.api.pipeline.test_recordings import speller, spoken
from tests.support import answering, graphs
from tests.support.answering import write_lines
from tests.support.ray_cluster import free_port, running_cluster
from tests.trt import test_sdk_releases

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
    deadline = time.monotonic() + 30
    while set(ray_cluster.folder.glob("*/tmp/**/m.onnx")) - earlier:
        assert time.monotonic() < deadline
        time.sleep(0.2)


def peak_megabytes(command):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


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
    mgym("build", answering.encoder(), "-o", "built/m.engine")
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


@pytest.mark.gpu
@pytest.mark.slow
def test_an_engine_runs_only_on_its_kind_of_gpu(mgym, ray_cluster):
    with connected(ray_cluster.address) as ray:
        types = {node["NodeID"][:8]: node["Labels"][GPU_TYPE_LABEL] for node in ray.nodes()}
    data = write_lines("t.txt", answering.sentences(9000, longest=30))
    for name, gpu_type in (("NVIDIA H100 80GB HBM3", "H100"), ("NVIDIA L4", "L4")):
        engine = engine_built_on(mgym, name)
        run(engine, data, "local.npy")
        log = mgym("run", engine, "--data", data, "-o", "o.npy", "--ray", ray_cluster.address, "-v").stderr
        assert [types[node] for _, node in FIRST_RESULT.findall(log)] == [gpu_type]
        assert Path("o.npy").read_bytes() == Path("local.npy").read_bytes()


@pytest.mark.slow
def test_an_engine_on_the_stand_in(tmp_path):
    tests = ["tests/api/run/test_cluster.py::test_an_engine_runs_only_on_its_kind_of_gpu"]
    test_sdk_releases.run_on_stand_in(tests, test_sdk_releases.BINDINGS[-1], tmp_path)


def test_what_cannot_be_sent_is_refused_before_connecting(mgym):
    model, data, nobody = answering.encoder(), write_lines("t.txt", ["a"]), f"127.0.0.1:{free_port()}"
    assert "Drop --device" in mgym("run", model, "--data", data, "--ray", nobody, "--device", 1, code=2).stderr
    assert "does not exist" in mgym("run", "no.engine", "--data", data, "--ray", nobody, code=2).stderr
    with Pipeline(model) as pipeline, pytest.raises(InputError, match="cannot be sent"):
        run(pipeline, data, "o.npy", ray=nobody)
