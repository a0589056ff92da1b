"""The one way in which every back end is timed."""

import itertools
import math
import time
from collections.abc import Callable, Sequence

from modelgym_cli.api.bench.results import Latency
from modelgym_cli.tensors.feeds import Feed

# The first runs at a shape compile kernels and record a CUDA graph, and the clocks need time to rise.
_WARM_UP_RUNS = 3
_WARM_UP_SECONDS = 0.2
# A slow back end stops early, so that a CPU's row does not take minutes.
_MIN_RUNS = 5
_MAX_SECONDS = 3.0


def end_to_end(run: Callable[[Feed], object], feeds: Sequence[Feed], runs: int, *, warm_each: bool = False) -> Latency:
    """Time up to `runs` calls of `run` by the wall clock, after a warm-up.

    The feeds take turns, so that no cache can serve the same one twice. `warm_each` is for feeds whose shapes differ.
    """
    turns = itertools.cycle(feeds)
    for _ in range(_WARM_UP_RUNS * (len(feeds) if warm_each else 1)):
        run(next(turns))
    deadline = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < deadline:
        run(next(turns))
    times: list[float] = []
    deadline = time.perf_counter() + _MAX_SECONDS
    while len(times) < runs and (len(times) < _MIN_RUNS or time.perf_counter() < deadline):
        feed = next(turns)
        start = time.perf_counter()
        run(feed)
        times.append(1000 * (time.perf_counter() - start))
    return Latency.of(times)


def on_gpu(gpu_times: Callable[[Feed, int], Sequence[float]], feeds: Sequence[Feed], runs: int) -> Latency:
    """Time about `runs` runs on the GPU alone, shared evenly among the feeds, each after its own warm-up."""
    runs_per_feed = math.ceil(runs / len(feeds))
    times: list[float] = []
    for feed in feeds:
        times.extend(gpu_times(feed, _WARM_UP_RUNS + runs_per_feed)[_WARM_UP_RUNS:])
    return Latency.of(times)
