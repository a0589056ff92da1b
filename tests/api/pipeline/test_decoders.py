import os
import signal
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from modelgym_cli import DataOptions, InputError, ToolError
from modelgym_cli.api.pipeline.decoders import Decoders
from modelgym_cli.data.images import ImageReader
from modelgym_cli.data.processor import Processor
from modelgym_cli.tensors.signature import Signature, TensorSpec


def test_a_process_gives_what_a_thread_does_and_its_death_is_an_error():
    random = np.random.default_rng(0)
    for index in range(5):
        Image.fromarray(random.integers(0, 256, (20 + index, 30, 3), np.uint8)).save(f"{index}.png")
    Path("bad.png").write_text("not an image")
    samples = ["0.png", Path("1.png"), "bad.png", Path("2.png").read_bytes(), "3.png", "4.png"]
    signature = Signature((TensorSpec("x", "uint8", ("batch", 8, 8, 3)),), ())
    reader = ImageReader(signature, DataOptions(), Processor([]), {})
    with closing(Decoders(reader.prepare, 1, use_processes=True)) as decoders:
        by_thread = decoders.prepare(samples)
        while not decoders._processes:
            decoders.prepare(samples)
        (process,) = decoders._processes.values()
        while not process.is_ready():
            time.sleep(0.01)
        assert [image is None for image in process.prepare(samples)] == [False, False, True, False, False, False]
        by_process = decoders.prepare(samples)
        problem = by_process.pop(2)
        assert isinstance(problem, InputError)
        assert "bad.png" in problem.message
        for ours, expected in zip(by_process, by_thread[:2] + by_thread[3:], strict=True):
            assert np.array_equal(ours.pixels, expected.pixels)
            assert ours.original_size == expected.original_size
        assert decoders.prepare(["bad.png"])[0].message == problem.message

        os.kill(process._child.pid, signal.SIGKILL)
        with pytest.raises(ToolError, match="code -9"):
            decoders.prepare(samples)
