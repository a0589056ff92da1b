"""Holds one of speed.py's routes, in that route's own process, and times it when asked."""

import os
import statistics
from pathlib import Path

import routes
from costs import EngineWorker
from processes import NOT_VERIFIED
from routes import BATCHES, Feed, Route, make_feed

from modelgym_cli import diagnose
from modelgym_cli.api.bench.measuring import end_to_end
from modelgym_cli.graph.source import Source

WARM_UP_RUNS = 5
TIMED_RUNS = 30


def prepare(work: Path, model: str, route: Route, exported: dict) -> "TorchRoute | EngineRoute":
    """Build, verify, load and warm up the route.

    `exported` has an event for each of the model's export kinds, which is set when that export ends.
    """
    feeds = {batch: make_feed(model, batch) for batch in ([route.batch] if route.batch else BATCHES)}
    source = routes.onnx_path(work, model, "mgym")
    exported[route.export_kind].wait()
    if route.tool == "torch.compile":
        return TorchRoute(source, feeds)
    worker = EngineRoute(routes.engine_path(work, model, route), lambda: routes.build(work, model, route))
    # Every route is verified against mgym's export, which is in fp32.
    exported["mgym"].wait()
    worker.prepare(source, feeds)
    return worker


class TorchRoute:
    """The model under torch.compile."""

    verdict = NOT_VERIFIED

    def __init__(self, source: Path, feeds: dict[int, Feed]) -> None:
        from modelgym_cli.export.torch_timing import TorchRunner

        self._runner = TorchRunner(None, Source.open(source), 0, compiled=True)
        self._feeds = feeds
        for feed in feeds.values():
            self._runner.gpu_times(feed, 3)

    def gpu_times(self, batch: int) -> list[float]:
        """Return one round's GPU milliseconds."""
        return one_round(self._runner, self._feeds.get(batch))


class EngineRoute(EngineWorker):
    """A TensorRT engine."""

    def prepare(self, source: Path, feeds: dict[int, Feed]) -> None:
        """Verify the engine on the inputs that will be timed, which are given by batch size, and warm it up."""
        self.verify_and_load(source, list(feeds.values()))
        # A stock fp16 engine takes its images in fp16.
        dtypes = {spec.name: spec.dtype for spec in self.engine.inputs}
        self._feeds = {
            batch: {name: array.astype(dtypes[name]) for name, array in feed.items()} for batch, feed in feeds.items()
        }
        self.run_every_shape()

    def first_feed(self) -> Feed:
        """Return the smallest batch."""
        return self._feeds[min(self._feeds)]

    def run_every_shape(self) -> None:
        """Run each batch size, so that its kernels are compiled."""
        for feed in self._feeds.values():
            self.engine.gpu_times(feed, 3)

    def gpu_times(self, batch: int) -> list[float]:
        """Return one round's GPU milliseconds."""
        return one_round(self.engine, self._feeds.get(batch))

    def run_overhead(self) -> str:
        """Return a line that says what `Engine.run` and Polygraphy's runner add to the GPU's time at batch 1."""
        feed = self._feeds[1]
        on_gpu = statistics.median(self.engine.gpu_times(feed, 200))
        with_mgym = end_to_end(self.engine.run, [feed], 500).median
        return (
            f"Batch 1 from NumPy: GPU {on_gpu:.3f} ms, Engine.run {with_mgym:.3f} ms, "
            f"Polygraphy's runner {polygraphy_milliseconds(self.path, feed):.3f} ms."
        )


def one_round(runner, feed: Feed | None) -> list[float]:
    """Return the GPU milliseconds of each timed run, or none if the route is not made for this batch size."""
    return [] if feed is None else runner.gpu_times(feed, WARM_UP_RUNS + TIMED_RUNS)[WARM_UP_RUNS:]


def polygraphy_milliseconds(engine: Path, feed: Feed) -> float:
    """Return the median time of an engine in Polygraphy's runner, from NumPy to NumPy."""
    # Polygraphy reads this when it is imported.
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1" if diagnose().sdk["name"] == "rtx" else "0"
    from polygraphy.backend.trt import EngineFromBytes, TrtRunner

    with TrtRunner(EngineFromBytes(engine.read_bytes())) as runner:
        return end_to_end(runner.infer, [feed], 500).median
