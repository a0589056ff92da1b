import os
import signal
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modelgym_cli import DataOptions, InputError, Pipeline, TensorRTBuilder, ToolError
from modelgym_cli.api.pipeline import decoders, images
from modelgym_cli.data.images import ImageReader
from modelgym_cli.data.processor import Processor
from modelgym_cli.tensors.signature import Signature, TensorSpec
from tests.support import graphs


def wait_until_ready(process, is_ready=decoders._Process.is_ready):
    while not is_ready(process):
        time.sleep(0.01)
    return True


def test_a_process_that_prints_as_it_starts_still_answers(tmp_path, monkeypatch):
    Path("sitecustomize.py").write_text("print('Welcome to this cluster', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    Image.new("RGB", (8, 8), (1, 2, 3)).save("a.png")
    signature = Signature((TensorSpec("x", "uint8", ("batch", 8, 8, 3)),), ())
    reader = ImageReader(signature, DataOptions(), Processor([]), {})
    with closing(decoders._Process(reader.prepare)) as process:
        wait_until_ready(process)
        (image,) = process.prepare(["a.png"])
    assert image.pixels[0, 0].tolist() == [1, 2, 3]


def test_a_process_gives_what_a_thread_does_and_its_death_is_an_error():
    random = np.random.default_rng(0)
    for index in range(5):
        Image.fromarray(random.integers(0, 256, (20 + index, 30, 3), np.uint8)).save(f"{index}.png")
    Path("bad.png").write_text("not an image")
    samples = ["0.png", Path("1.png"), "bad.png", Path("2.png").read_bytes(), "3.png", "4.png"]
    signature = Signature((TensorSpec("x", "uint8", ("batch", 8, 8, 3)),), ())
    reader = ImageReader(signature, DataOptions(), Processor([]), {})
    with closing(decoders.Decoders(reader.prepare, 1, use_processes=True)) as pool:
        by_thread = pool.prepare(samples)
        while not pool._processes:
            pool.prepare(samples)
        (process,) = pool._processes.values()
        wait_until_ready(process)
        assert [image is None for image in process.prepare(samples)] == [False, False, True, False, False, False]
        by_process = pool.prepare(samples)
        problem = by_process.pop(2)
        assert isinstance(problem, InputError)
        assert "bad.png" in problem.message
        for ours, expected in zip(by_process, by_thread[:2] + by_thread[3:], strict=True):
            assert np.array_equal(ours.pixels, expected.pixels)
            assert ours.original_size == expected.original_size
        assert pool.prepare(["bad.png"])[0].message == problem.message

        os.kill(process._child.pid, signal.SIGKILL)
        with pytest.raises(ToolError, match="code -9"):
            pool.prepare(samples)


@pytest.mark.gpu
def test_an_engine_answers_a_long_stream_in_order_through_processes(monkeypatch):
    monkeypatch.setattr(images, "_MOST_CORES_FOR_THREADS", 0)
    monkeypatch.setattr(decoders, "_TURNS_BEFORE_A_PROCESS", 1)
    monkeypatch.setattr(decoders._Process, "is_ready", wait_until_ready)
    files = [f"{index}.png" for index in range(40)]
    for index, file in enumerate(files):
        Image.new("RGB", (40, 50), (6 * index, 0, 255 - 6 * index)).save(file)
    TensorRTBuilder("fp32").build(graphs.convnet("m.onnx"), "m.engine")
    with Pipeline("m.engine", mean=(0.5,), std=(0.5,)) as pipeline:
        from_files, from_memory = pipeline(files), pipeline([Image.open(file) for file in files])
        assert any(feeder._decoders._processes for feeder in pipeline._feeders.values())
    np.testing.assert_equal(from_files, from_memory)
