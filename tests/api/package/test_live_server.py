"""Loads what `package` writes into a live Triton server. Only its TensorRT backend is a stand-in."""

import io
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from modelgym_cli import Pipeline
from tests.support import ROOT, answering, graphs
from tests.support.triton import server as triton_server
from tests.trt.test_sdk_releases import BINDINGS, install_bindings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info >= (3, 13), reason="this server needs NumPy 1, which ends at Python 3.12"),
]
SCALARS = """g (float[batch, 4] x, float gain) => (float[batch, 4] y, float total) {
    y = Mul(x, gain)
    total = ReduceSum<keepdims = 0>(y)
}"""
ONE_FOR_EACH_ROW = "g (float[batch] x) => (float[batch] y) { y = Neg(x) }"
TUNED = ("--warmup", "--cuda-graphs", "--instances=2")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    home, packages = triton_server.install(folder)
    # An engine under --raw runs on the stand-in for TensorRT, in the server's Python as in a build's.
    install_bindings(BINDINGS[-1], "11", folder / "stand_in")
    (packages / "stand_in.pth").write_text(f"{folder}/stand_in\n")
    (packages / "sitecustomize.py").write_text("from tests.support.stand_in import install\ninstall()\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(folder / "wheels")])
        patch.setenv("MGYM_CACHE", str(folder / "cache"))
        yield folder, home


@pytest.fixture(scope="module")
def live(installed):
    folder, home = installed
    (folder / "repository").mkdir()
    with triton_server.running(home, folder, folder / "repository") as server:
        yield server


@pytest.fixture
def serve(live, mgym):
    """Return a function that packages a file as the model 'm', and loads it."""

    def package_and_load(file, *flags):
        mgym("package", file, "--triton", live.repository, "--name=m", *flags)
        if "--raw" not in flags:
            shutil.copy("m.onnx", live.repository / "m/1/model.onnx")
        return live.load("m")

    yield package_and_load
    with live.client() as client:
        client.unload_model("m")
    shutil.rmtree(live.repository / "m")


def runs(live):
    return [json.loads(line) for line in (live.repository / "m/1/runs.jsonl").read_text().splitlines()]


def at_once(live, feeds, clients=32):
    """Send the requests from many clients that start together. An error stands in its response's place."""
    start = threading.Barrier(clients)

    def send(feed):
        try:
            return live.infer("m", **feed)
        except live.error as error:
            return error

    with ThreadPoolExecutor(clients, initializer=start.wait) as pool:
        # A pool reuses an idle thread, and none is idle before all have started.
        return list(pool.map(send, feeds))


def assert_right(live, feeds):
    for feed, response in zip(feeds, at_once(live, feeds), strict=True):
        assert not isinstance(response, Exception), response
        for name, expected in graphs.run_exact("m.onnx", **feed).items():
            np.testing.assert_allclose(response[name], expected, atol=1e-5)


def test_pins_warm_up_graphs_and_instances(mgym, live, serve):
    mgym("build", graphs.mlp("m.onnx"), "--pin=batch=4", "--pin=batch=16")
    config = serve("m.engine", *TUNED)
    assert config["instance_group"][0]["count"] == 2
    assert [spec["batch_size"] for spec in config["optimization"]["cuda"]["graph_spec"]] == [1, 8, 4, 16]
    assert sorted(run["x"][0] for run in runs(live)) == [1, 1, 4, 4, 8, 8, 16, 16]
    assert_right(live, [{"x": graphs.normal(1, 64, seed=seed)} for seed in range(64)])
    assert max(live.batch_sizes("m")) > 1


def test_a_pin_past_the_range_is_reached_and_fails_no_other_request(mgym, live, serve):
    mgym("build", graphs.mlp("m.onnx"), "--pin=batch=64")
    serve("m.engine", *TUNED)
    assert_right(live, [{"x": graphs.normal(rows, 64)} for rows in [1, 64, 20, 30, 7, 1] * 16])
    assert live.batch_sizes("m") == {1, 7, 20, 30, 64}


@pytest.mark.parametrize("flags", [(), TUNED], ids=["plain", "tuned"])
def test_scalars(mgym, live, serve, flags):
    mgym("build", graphs.write("m.onnx", SCALARS))
    assert serve("m.engine", *flags)["max_batch_size"] == 0
    assert live.infer("m", x=np.ones((3, 4), np.float32), gain=graphs.f32([2]))["total"].tolist() == [24]


def test_one_number_for_each_row(mgym, live, serve):
    mgym("build", graphs.write("m.onnx", ONE_FOR_EACH_ROW))
    serve("m.engine", *TUNED)
    assert live.infer("m", x=graphs.f32([[1], [2]]))["y"].tolist() == [[-1], [-2]]


def test_a_fixed_batch_and_an_awkward_name(mgym, live, serve):
    model = onnx.load(graphs.mlp("m.onnx", batch=4))
    name = model.graph.input[0].name = model.graph.node[0].input[0] = 'x "é" \\ } #'
    onnx.save(model, "m.onnx")
    mgym("build", "m.onnx")
    assert serve("m.engine", *TUNED)["max_batch_size"] == 0
    assert_right(live, [{name: graphs.normal(4, 64, seed=seed)} for seed in range(32)])


def test_an_input_that_is_a_shape_is_warmed_up_with_its_values(mgym, live, serve):
    mgym("build", graphs.shape_tensor_model("m.onnx"), *graphs.SHAPE_VALUES.split())
    serve("m.engine", "--warmup")
    assert [run["tail"] for run in runs(live)] == [[2, 3]]
    feed = {"x": graphs.normal(2, 24), "tail": graphs.i64([3, 2]), "gain": graphs.f32([1]), "keep": np.ones(24, bool)}
    assert live.infer("m", **feed)["y"].shape == (2, 3, 48)


@pytest.mark.hub
def test_32_clients_get_minilms_embeddings_and_a_bad_request_fails_alone(mgym, live, serve):
    mgym("export", "sentence-transformers/all-MiniLM-L6-v2", "-o", "m.onnx")
    lines = [line.strip() for page in sorted(ROOT.glob("docs/*.md")) for line in page.read_text().splitlines()]
    texts = [line for line in lines if line][:256]
    mgym("run", "m.onnx", "--data", answering.write_lines("texts.txt", texts), "-o", "expected.npy")
    serve("m.onnx", "--raw", "--warmup")
    feeds = [{"text": texts[start : start + 2]} for start in range(0, 256, 2)]
    responses = at_once(live, [*feeds[:40], {"text": [b"fine", b"caf\xe9"]}, *feeds[40:]])
    failure = responses.pop(40)
    assert (failure.status(), failure.message()) == (
        "400",
        "Sample 1: A text is not UTF-8, at byte 3. Encode it as UTF-8.",
    )
    vectors = np.concatenate([response["embedding"] for response in responses])
    print("largest difference:", np.abs(vectors - np.load("expected.npy")).max(), "batches:", live.batch_sizes("m"))
    np.testing.assert_allclose(vectors, np.load("expected.npy"), atol=1e-5)
    assert max(live.batch_sizes("m")) > 2


def test_a_packed_engine(installed, live, serve):
    folder, _ = installed
    build = ["-m", "modelgym_cli", "build", answering.encoder(), "--pack", "--seq-len=32", "--sdk=tensorrt"]
    subprocess.run(
        [folder / "python/bin/python", *build], env=os.environ | {"LD_LIBRARY_PATH": folder / "stand_in"}, check=True
    )
    texts = answering.sentences(96)
    expected = answering.each_alone(texts)
    for name in ("m.onnx", "tokenizer.json", "tokenizer_config.json"):
        Path(name).unlink()
    serve("m.engine", "--raw", "--task=embedding", "--sdk=tensorrt", "--warmup")
    responses = at_once(live, [{"text": [text]} for text in texts])
    np.testing.assert_allclose([response["embedding"][0] for response in responses], expected, atol=0.02)
    assert max(live.batch_sizes("m")) > 1


def test_a_text_on_which_the_model_itself_fails_takes_no_other_with_it(live, serve):
    # The table has no row for the word 'p'. Its weights are in a file of their own.
    table = graphs.normal(len(answering.WORDS) - 1, 3)
    model = onnx.load(answering.lookup(table, "batch, sequence, 3"))
    name = 'it\'s "m"\n.onnx'
    onnx.save(model, name, save_as_external_data=True, location="model.py", size_threshold=0)
    serve(name, "--raw")
    responses = at_once(live, [{"text": ["a p" if number % 8 == 7 else "a b", "c"]} for number in range(64)])
    assert [isinstance(response, Exception) for response in responses] == [number % 8 == 7 for number in range(64)]
    np.testing.assert_array_equal(responses[0]["logits"], [table[[2, 4, 5, 3]], [*table[[2, 6, 3]], [0, 0, 0]]])


def test_a_config_tuned_by_hand_is_kept_and_serves(live, serve):
    answering.lookup(graphs.normal(20, 3), "batch, 3", "logits = ReduceSum<keepdims = 0>(rows, axis1)")
    (live.repository / "m").mkdir()
    (live.repository / "m/config.pbtxt").write_text("""backend: "python"  # No batching, and one output of three.
        input { name: "text" data_type: 13 dims: [-1, 0x1] }
        output { name: "scores" data_type: TYPE_FP16 dims: [-1, 3] }""")
    serve("m.onnx", "--raw", "--task=text-classification", "--config=keep")
    ((name, scores),) = live.infer("m", text=["a b", "c"]).items()
    assert (name, scores.dtype) == ("scores", np.float16)
    np.testing.assert_allclose(scores.sum(axis=1), [1, 1], atol=2e-3)


def test_pairs(live, serve):
    answering.lookup(graphs.normal(20, 1), "batch, 1", "logits = ReduceSum<keepdims = 0>(rows, axis1)")
    serve("m.onnx", "--raw", "--task=reranking", "--warmup")
    scores = live.infer("m", text=["a b", "c"], text_pair=["d", "e f g"])["score"]
    with Pipeline("m.onnx", task="reranking") as rerank:
        np.testing.assert_allclose(scores[:, 0], rerank([("a b", "d"), ("c", "e f g")]), rtol=1e-6)
    with pytest.raises(live.error, match="text_pair"):
        live.infer("m", text=["a"])


def test_entities_come_as_json(live, serve):
    answering.lookup(np.eye(2)[[0, 0, 0, 0, 1, *[0] * 15]], "batch, sequence, 2")
    answering.write_json("config.json", {"id2label": {"0": "O", "1": 'B-"é"'}})
    serve("m.onnx", "--raw", "--task=ner")
    (entity,), none = map(json.loads, live.infer("m", text=["b a", "b"])["entities"][:, 0])
    assert (entity["label"], entity["start"], entity["end"], none) == ('"é"', 2, 3, [])


def test_images_and_a_path_is_no_image(live, serve):
    statistics = ("--mean=0.5,0.4,0.3", "--std=0.2,0.2,0.2")
    serve(graphs.convnet("m.onnx"), "--raw", "--task=image-classification", "--warmup", "--instances=2", *statistics)
    images = []
    for seed in range(32):
        file = io.BytesIO()
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40, 50, 3), np.uint8)).save(file, "PNG")
        images.append(file.getvalue())
    Path("own.png").write_bytes(images[0])
    bad = [bytes(Path("own.png").absolute()), images[0][:99], b""]
    responses = at_once(live, [{"image": [image]} for image in [*bad, *images]])
    assert all("Cannot read an image" in failure.message() for failure in responses[:3])
    with Pipeline("m.onnx", task="image-classification", mean=(0.5, 0.4, 0.3), std=(0.2,) * 3) as classify:
        for response, answer in zip(responses[3:], classify(images), strict=True):
            assert response["label"].tolist() == [[answer.label.encode()]]
            np.testing.assert_allclose(response["scores"][0], answer.scores, atol=1e-6)
