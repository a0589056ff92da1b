"""Holds one of texts.py's routes, in that route's own process, and times it when asked."""

import statistics
import time
from pathlib import Path

import numpy as np
import routes
from costs import EngineWorker
from processes import FAILED, NOT_VERIFIED, log
from routes import SEQUENCE, Feed, make_feed

from modelgym_cli import TensorRTBuilder
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.graph.source import Source
from modelgym_cli.trt.runtime.ragged import RaggedRunner

PEER, RAGGED, PINNED, PACKED = "PyTorch varlen", "run_ragged", "run_ragged on pin auto", "packed"
TEXTS = 512
CALL_SIZES = (TEXTS, 32)
MASK = "attention_mask"
# The texts whose results are compared with the source's: some of each call of 32. All would take the CPU too long.
CHECKED = np.arange(0, TEXTS, 17)
# Relative L2. A right fp16 BERT-base is under 1e-2.
MAX_ERROR = 2e-2
WARM_UP_RUNS = 2
TIMED_RUNS = 5


def make_texts(model: str) -> Feed:
    """Return seeded texts, padded on the right. Their lengths are log-normal, with a mean of 30 tokens."""
    lengths = np.random.default_rng(0).lognormal(np.log(26), 0.55, TEXTS).round().clip(4, SEQUENCE)
    return make_feed(model, TEXTS) | {MASK: (np.arange(SEQUENCE) < lengths[:, None]).astype(np.int64)}


def select(texts: Feed, rows: slice | np.ndarray) -> Feed:
    """Return some of the texts."""
    return {name: array[rows] for name, array in texts.items()}


def cut_to_longest(texts: Feed) -> Feed:
    """Remove the padding that lies beyond the longest text."""
    return {name: array[:, : texts[MASK].sum(1).max()] for name, array in texts.items()}


def engine_builder(route: str) -> TensorRTBuilder:
    """Return the builder of a route's engine. `run_ragged` gets the engine that release 0.1 built."""
    settings = {
        RAGGED: {"fitted_gelu": False},
        PINNED: {"pins": "auto"},
        PACKED: {"pack": True, "max_batch": 128},
    }
    return TensorRTBuilder(**settings[route])


def prepare(work: Path, model: str, route: str, exported) -> "TextRoute":
    """Build, verify, load and warm up the route. `exported` is an event that is set when the model's export ends."""
    source = routes.onnx_path(work, model, "mgym")
    if route == PEER:
        worker = PeerRoute(model)
        exported.wait()
    else:
        exported.wait()
        kind = EngineRoute if route == PACKED else RaggedRoute
        worker = kind(model, source, routes.engine_path(work, model, route), engine_builder(route))
    worker.compare_with(source)
    return worker


class TextRoute:
    """One way to get through the texts. A subclass runs one call, and times it on the GPU."""

    verdict: str

    def __init__(self, model: str) -> None:
        self.texts = make_texts(model)
        self.calls = {
            size: [select(self.texts, slice(start, start + size)) for start in range(0, TEXTS, size)]
            for size in CALL_SIZES
        }

    def run(self, feed: Feed) -> np.ndarray:
        """Return the model's output."""
        raise NotImplementedError

    def gpu_milliseconds(self, feed: Feed) -> float:
        """Return the GPU's median time for one call."""
        raise NotImplementedError

    def run_every_shape(self) -> None:
        """Make every call that is timed, often enough to compile its kernels and record its CUDA graph."""
        for _ in range(3):
            for size in CALL_SIZES:
                self._run_all(size)

    def compare_with(self, source: Path) -> None:
        """Measure the error of the very calls that are timed, and fail the route if it is too large."""
        reference = CpuModel.exact(Source.open(source).model)
        (expected,) = reference.run(cut_to_longest(select(self.texts, CHECKED))).values()
        differences = [np.concatenate(self._run_all(size))[CHECKED] - expected for size in CALL_SIZES]
        self._error = float(np.max([np.linalg.norm(each) for each in differences]) / np.linalg.norm(expected))
        # Written so that NaN fails.
        if not self._error <= MAX_ERROR:
            self.verdict = FAILED

    def relative_error(self) -> float:
        """Return the relative L2 error against the source graph, at the call size where it is larger."""
        return self._error

    def gpu_round(self, size: int) -> list[float]:
        """Return the GPU's milliseconds for all the texts, at `size` a call."""
        return [sum(map(self.gpu_milliseconds, self.calls[size]))]

    def host_round(self, size: int) -> list[float]:
        """Return the milliseconds of several passes over all the texts, from NumPy to NumPy."""
        times = []
        for _ in range(WARM_UP_RUNS + TIMED_RUNS):
            start = time.perf_counter()
            self._run_all(size)
            times.append(1000 * (time.perf_counter() - start))
        return times[WARM_UP_RUNS:]

    def _run_all(self, size: int) -> list[np.ndarray]:
        return [self.run(feed) for feed in self.calls[size]]


def median_gpu_time(runner, feed: Feed) -> float:
    """Return the median of a runner's `gpu_times`, after a warm-up."""
    return statistics.median(runner.gpu_times(feed, WARM_UP_RUNS + TIMED_RUNS)[WARM_UP_RUNS:])


class PeerRoute(TextRoute):
    """PyTorch with variable-length FlashAttention."""

    verdict = NOT_VERIFIED

    def __init__(self, model: str) -> None:
        from flash_peer import FlashPeer

        super().__init__(model)
        self._peer = FlashPeer(routes.seeded_module(model))
        self.run_every_shape()
        log(f"{model}, {PEER} is compiled")

    def run(self, feed: Feed) -> np.ndarray:
        """Return the model's output."""
        return self._peer.run(feed)

    def gpu_milliseconds(self, feed: Feed) -> float:
        """Return the GPU's median time for one call."""
        return median_gpu_time(self._peer, feed)


class EngineRoute(TextRoute, EngineWorker):
    """An engine that is given the texts as they come, which a packed one takes in any number."""

    def __init__(self, model: str, source: Path, path: Path, builder: TensorRTBuilder) -> None:
        TextRoute.__init__(self, model)
        EngineWorker.__init__(self, path, lambda: builder.build(source, path), cuda_graphs=32)
        self.verify_and_load(source, [cut_to_longest(self.first_feed())])
        self.run_every_shape()

    def first_feed(self) -> Feed:
        """Return the first of the small calls."""
        return self.calls[min(CALL_SIZES)][0]

    def run(self, feed: Feed) -> np.ndarray:
        """Return the model's output."""
        (output,) = self.engine.run(feed).values()
        return output

    def gpu_milliseconds(self, feed: Feed) -> float:
        """Return the GPU's median time for all the runs that one call needs."""
        return median_gpu_time(self.engine, feed)


class RaggedRoute(EngineRoute):
    """An engine that takes one text in a row, and is given the texts sorted by length."""

    def run(self, feed: Feed) -> np.ndarray:
        """Return the model's output."""
        (output,) = self.engine.run_ragged(feed).values()
        return output

    def gpu_milliseconds(self, feed: Feed) -> float:
        """Return the GPU's time for all the parts of one call."""
        parts = RaggedRunner(self.engine.run, self.engine.profiles, MASK).parts(feed)
        return sum(median_gpu_time(self.engine, part) for _, part in parts)
