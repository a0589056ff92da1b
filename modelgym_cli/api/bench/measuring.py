"""The one way in which every back end is timed."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from modelgym_cli.api.bench.results import Latency
from modelgym_cli.tensors.feeds import Feed

# The first runs at a shape compile kernels and record a CUDA graph, and the clocks need time to rise.
_WARM_UP_RUNS, _WARM_UP_SECONDS = 3, 0.2
# A slow back end stops early, so that a CPU's row does not take minutes.
_LEAST_RUNS, _MOST_SECONDS = 5, 3.0


def end_to_end(run: Callable[[Feed], object], feeds: Sequence[Feed], runs: int) -> Latency:
    """The inputs take turns, so that no cache can serve the same one twice."""
    turns = itertools.cycle(feeds)
    for _ in range(_WARM_UP_RUNS):
        run(next(turns))
    deadline = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < deadline:
        run(next(turns))
    times: list[float] = []
    deadline = time.perf_counter() + _MOST_SECONDS
    while len(times) < runs and (len(times) < _LEAST_RUNS or time.perf_counter() < deadline):
        feed, start = next(turns), time.perf_counter()
        run(feed)
        times.append(1000 * (time.perf_counter() - start))
    return Latency.of(times)


def on_gpu(times_of: Callable[[Mapping[str, Any], int], Sequence[float]], feeds: Sequence[Feed], runs: int) -> Latency:
    each = -(-runs // len(feeds))
    return Latency.of([taken for feed in feeds for taken in times_of(feed, each + _WARM_UP_RUNS)[_WARM_UP_RUNS:]])
