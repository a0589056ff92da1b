"""Measures an engine's GPU time on the user's data."""

import statistics
from collections.abc import Sequence

import numpy as np

from modelgym_cli.tensors.feeds import Feed, cast_feed
from modelgym_cli.trt.runtime.engine import Engine
from modelgym_cli.trt.runtime.ragged import RaggedRunner

_BATCHES_TIMED = 12
_WARM_UP_RUNS = 10
_TIMED_RUNS = 30


def measure_latency(engine: Engine, feeds: Sequence[Feed], mask: str | None) -> float:
    """Return the mean GPU milliseconds for a batch. With `mask`, that is the sum over the parts of a ragged run."""
    ragged = RaggedRunner(engine.run, engine.profiles, mask) if mask else None
    latencies = []
    for feed in feeds[:_BATCHES_TIMED]:
        batch = cast_feed(feed, engine.inputs)
        parts = [part for _, part in ragged.parts(batch)] if ragged else [batch]
        latencies.append(sum(_median_ms(engine, part) for part in parts))
    return statistics.fmean(latencies)


def measure_throughput(engine: Engine, feed: Feed) -> dict[int, float]:
    """Return the samples per second of GPU time, by batch size."""
    batches = _at_each_batch_size(engine, feed)
    return {rows: 1000 * rows / _median_ms(engine, batch) for rows, batch in batches.items()}


def compile_timed_shapes(engine: Engine, feed: Feed) -> None:
    """Run each shape of `measure_throughput` once, so that its kernels are in the cache."""
    for batch in _at_each_batch_size(engine, feed).values():
        engine.run(batch)


def _median_ms(engine: Engine, feed: Feed) -> float:
    times = engine.gpu_times(feed, _WARM_UP_RUNS + _TIMED_RUNS)
    return statistics.median(times[_WARM_UP_RUNS:])


def _at_each_batch_size(engine: Engine, feed: Feed) -> dict[int, Feed]:
    """Return the feed with its rows repeated to the profile's min, opt and max batch, by batch size."""
    feed = cast_feed(feed, engine.inputs)
    batches = {}
    for rows in _batch_sizes(engine):
        batches[rows] = {name: array[np.arange(rows) % len(array)] for name, array in feed.items()}
    return batches


def _batch_sizes(engine: Engine) -> list[int]:
    """Return the profile's distinct min, opt and max batch. There are none unless all inputs share a first axis."""
    first_axes = {bounds.min[:1] + bounds.opt[:1] + bounds.max[:1] for bounds in engine.profiles[0].values()}
    if len(first_axes) > 1 or any(spec.holds_shape for spec in engine.inputs):
        return []
    return sorted(set(first_axes.pop()))
