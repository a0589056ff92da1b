"""Holds one of speed.py's routes in a process of its own, and times it when asked.

`prepare` is called first. It leaves the route loaded, for the functions after it to use.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import routes
from routes import BATCHES, MGYM_FP16, MODELS, SEQUENCE, STOCK_FP16, Feed, Route, make_feed

from modelgym_cli import Engine, diagnose, verify
from modelgym_cli.api.bench.measuring import end_to_end
from modelgym_cli.graph.source import Source

PASSED = "passed"
NOT_VERIFIED = "-"
# The routes that are also timed on sentences of mixed length.
RAGGED_ROUTES = (STOCK_FP16, MGYM_FP16)
SENTENCES = 512
WARM_UP_RUNS = 5
TIMED_RUNS = 30


@dataclass
class Loaded:
    """What the process keeps between calls."""

    runner: Any = None
    """An `Engine` or a `TorchRunner`."""
    engine_path: Path | None = None
    feeds: dict[int, Feed] = field(default_factory=dict)
    """The inputs to time, by batch size."""
    ragged_runs: dict[str, Callable[[], object]] = field(default_factory=dict)


loaded = Loaded()


def prepare(work: Path, model: str, route: Route, exported: dict) -> str:
    """Build, verify, load and warm up the route, and return what `verify` found.

    `exported` has an event for each of the model's export kinds, which is set when that export ends.
    """
    exported[route.export_kind].wait()
    routes.build(work, model, route)
    # Every route is verified against mgym's export, which is in fp32.
    exported["mgym"].wait()
    source = routes.onnx_path(work, model, "mgym")
    batches = [route.batch] if route.batch else BATCHES
    loaded.feeds = {batch: make_feed(model, batch) for batch in batches}
    if route.tool == "torch.compile":
        from modelgym_cli.export.torch_timing import TorchRunner

        loaded.runner = TorchRunner(None, Source.open(source), 0, compiled=True)
        outcome = NOT_VERIFIED
    else:
        outcome = load_engine(source, routes.engine_path(work, model, route))
    warm_up(model, route)
    print(f"{time.strftime('%X')} {model}, {route} is ready", file=sys.stderr, flush=True)
    return outcome


def load_engine(source: Path, path: Path) -> str:
    """Verify the engine on the inputs that will be timed, load it, and return the verdict."""
    result = verify(source, path, data=list(loaded.feeds.values()))
    loaded.engine_path = path
    loaded.runner = Engine(path)
    # A stock fp16 engine takes its images in fp16.
    dtypes = {spec.name: spec.dtype for spec in loaded.runner.inputs}
    for batch, feed in loaded.feeds.items():
        loaded.feeds[batch] = {name: array.astype(dtypes[name]) for name, array in feed.items()}
    return PASSED if result.passed else "FAILED"


def warm_up(model: str, route: Route) -> None:
    """Run every shape that will be timed, so that its kernels are compiled."""
    for feed in loaded.feeds.values():
        loaded.runner.gpu_times(feed, 3)
    if MODELS[model].times_runtime and route in RAGGED_ROUTES:
        loaded.ragged_runs = ragged_runs(model, route)
        for _ in range(3):
            for run in loaded.ragged_runs.values():
                run()


def ragged_runs(model: str, route: Route) -> dict[str, Callable[[], object]]:
    """Return the route's ways to get through sentences of mixed length, from NumPy to NumPy, by name."""
    lengths = np.random.default_rng(0).lognormal(np.log(26), 0.55, SENTENCES).round().clip(4, SEQUENCE)
    sentences = make_feed(model, SENTENCES)
    sentences["attention_mask"] = (np.arange(SEQUENCE) < lengths[:, None]).astype(np.int64)
    batches = []
    for start in range(0, SENTENCES, 32):
        batches.append({name: array[start : start + 32] for name, array in sentences.items()})
    engine = Engine(loaded.engine_path, cuda_graphs=32)
    if route == MGYM_FP16:
        all_at_once = f"run_ragged, all {SENTENCES} at once (mean {lengths.mean():.0f} tokens)"
        return {
            all_at_once: lambda: engine.run_ragged(sentences),
            "run_ragged, 32 at a time": lambda: [engine.run_ragged(batch) for batch in batches],
        }
    trimmed = [cut_to_longest(batch) for batch in batches]
    return {
        f"stock fp16 padded to {SEQUENCE}": lambda: [engine.run(batch) for batch in batches],
        "stock fp16 padded to each batch's longest": lambda: [engine.run(batch) for batch in trimmed],
    }


def cut_to_longest(batch: Feed) -> Feed:
    """Remove the padding that lies beyond the batch's longest sentence."""
    longest = batch["attention_mask"].sum(1).max()
    return {name: array[:, :longest] for name, array in batch.items()}


def gpu_times(batch: int) -> list[float]:
    """Return one round's GPU milliseconds, or none if the route is not made for this batch size."""
    if batch not in loaded.feeds:
        return []
    return loaded.runner.gpu_times(loaded.feeds[batch], WARM_UP_RUNS + TIMED_RUNS)[WARM_UP_RUNS:]


def ragged_figures() -> str:
    """Return a line with the throughput of each of the ragged runs."""
    lines = []
    for name, run in loaded.ragged_runs.items():
        milliseconds = end_to_end(lambda _, run=run: run(), [{}], 10).median
        lines.append(f"{name}: {1000 * SENTENCES / milliseconds:,.0f} sentences a second")
    return "\n".join(lines)


def runtime_figures() -> str:
    """Return two lines: what `Engine.run` adds to the GPU's time at batch 1, and how long loading takes."""
    feed = loaded.feeds[1]
    on_gpu = statistics.median(loaded.runner.gpu_times(feed, 200))
    with_mgym = end_to_end(loaded.runner.run, [feed], 500).median
    cold_start = seconds_to_first_result(feed, runtime_cache=False)
    warm_start = seconds_to_first_result(feed, runtime_cache=True)
    with_polygraphy = polygraphy_milliseconds(feed)
    return (
        f"Batch 1 from NumPy: GPU {on_gpu:.3f} ms, Engine.run {with_mgym:.3f} ms, "
        f"Polygraphy's runner {with_polygraphy:.3f} ms.\n"
        f"Load and first run: {cold_start:.1f} s with no runtime cache, {warm_start:.1f} s with one."
    )


def seconds_to_first_result(feed: Feed, runtime_cache: bool) -> float:
    """Return how long it takes to load the engine afresh and run it once."""
    start = time.perf_counter()
    with Engine(loaded.engine_path, runtime_cache=runtime_cache) as engine:
        engine.run(feed)
        return time.perf_counter() - start


def polygraphy_milliseconds(feed: Feed) -> float:
    """Return the median time of the same engine in Polygraphy's runner, from NumPy to NumPy."""
    # Polygraphy reads this when it is imported.
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1" if diagnose().sdk["name"] == "rtx" else "0"
    from polygraphy.backend.trt import EngineFromBytes, TrtRunner

    with TrtRunner(EngineFromBytes(loaded.engine_path.read_bytes())) as runner:
        return end_to_end(runner.infer, [feed], 500).median
