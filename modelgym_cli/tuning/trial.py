"""One step of a search, as a job of its own: `python -m modelgym_cli.tuning.trial JOB.json`.

The job file holds the step's name and its plain arguments. The result is one JSON document on stdout,
which has `error` if the step failed. Whoever can read the job's files can run it.
"""

import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelgym_cli.errors import InputError, MgymError
from modelgym_cli.jobs.process import PARENT_VARIABLE, die_with_parent

if TYPE_CHECKING:
    from modelgym_cli.tensors.feeds import Feed
    from modelgym_cli.trt.runtime.engine import Engine

_BATCHES_TIMED = 12
_RUNS, _WARM_UP = 40, 10


def command(words: Sequence[str]) -> None:
    """So the line that the search prints is the very one that it ran."""
    os.execv(sys.executable, [sys.executable, "-m", "modelgym_cli", *words, "--json", "--quiet"])


def reference(model: str, inputs: str, outputs: str) -> dict[str, Any]:
    from modelgym_cli.cpu.model import CpuModel
    from modelgym_cli.graph.source import Source
    from modelgym_cli.tuning.workload import load_feeds, save_feeds

    save_feeds(Path(outputs), map(CpuModel.exact(Source.open(model).model).run, load_feeds(Path(inputs))))
    return {}


def sensitivity(model: str, inputs: str, max_error: float) -> dict[str, Any]:
    from modelgym_cli.tuning.sensitivity import nodes_to_keep
    from modelgym_cli.tuning.workload import load_feeds

    return {"keep": nodes_to_keep(Path(model), [next(load_feeds(Path(inputs)))], max_error)}


def check(engine: str, inputs: str, outputs: str, mask: str | None, loading: Mapping[str, Any]) -> dict[str, Any]:
    from modelgym_cli.metrics.tensor_error import ErrorTally
    from modelgym_cli.tensors.padding import without_padding
    from modelgym_cli.trt.runtime.engine import Engine
    from modelgym_cli.tuning.workload import load_feeds

    tallies: dict[str, ErrorTally] = {}
    agreeing: list[bool] = []
    with Engine(engine, **loading) as loaded:
        feeds = [_typed(loaded, feed) for feed in load_feeds(Path(inputs))]
        is_ragged = _ignores_padding(loaded, feeds[0], mask)
        for feed, expected in zip(feeds, load_feeds(Path(outputs)), strict=True):
            actual = loaded.run_ragged(feed, mask=mask) if is_ragged else loaded.run(feed, poison_outputs=True)
            rows = len(first) if (first := next(iter(feed.values()))).ndim else None
            for index, name in enumerate(expected):
                want, got = (without_padding(a[name], feed[mask] != 0) if mask else a[name] for a in (expected, actual))
                tallies.setdefault(name, ErrorTally(name)).add("the data", want, got, rows)
                if index == 0 and want.shape == got.shape and want.ndim > 1 and want.shape[-1] > 1:
                    agreeing += (want.argmax(-1) == got.argmax(-1))[want.any(-1)].tolist()
        # Compiled here, beside other trials, so that timing has the GPU to itself only briefly.
        for feed in _by_batch_size(loaded, feeds[0]).values():
            loaded.run(feed)
    results = [tally.judge(float("inf")) for tally in tallies.values()]
    worst = max(results, key=lambda result: result.relative_l2 or 0)
    return {
        "problem": next((f"in '{each.name}', {each.problem}" for each in results if each.problem), None),
        "relative_l2": worst.relative_l2 or 0,
        "agreement": statistics.fmean(agreeing) if agreeing else None,
        "sample_errors": worst.sample_errors,
        "ragged": is_ragged,
    }


def time(engine: str, inputs: str, mask: str | None, loading: Mapping[str, Any]) -> dict[str, Any]:
    """With `mask`, each batch is padded and split as `Engine.run_ragged` would."""
    from modelgym_cli.trt.runtime.engine import Engine
    from modelgym_cli.trt.runtime.ragged import RaggedRunner
    from modelgym_cli.tuning.workload import load_feeds

    def median(feed: "Feed") -> float:
        return statistics.median(loaded.gpu_times(feed, _RUNS)[_WARM_UP:])

    def parts(feed: "Feed") -> Iterator["Feed"]:
        return (
            (part for _, part in RaggedRunner(loaded.run, loaded.profiles, mask).parts(feed)) if mask else iter([feed])
        )

    with Engine(engine, **loading) as loaded:
        feeds = [_typed(loaded, feed) for feed in load_feeds(Path(inputs))][:_BATCHES_TIMED]
        return {
            "latency_ms": statistics.fmean(sum(map(median, parts(feed))) for feed in feeds),
            "throughput": {rows: 1000 * rows / median(feed) for rows, feed in _by_batch_size(loaded, feeds[0]).items()},
        }


def _typed(engine: "Engine", feed: "Feed") -> "Feed":
    return {spec.name: feed[spec.name].astype(spec.dtype, copy=False) for spec in engine.inputs}


def _ignores_padding(engine: "Engine", feed: "Feed", mask: str | None) -> bool:
    with suppress(InputError):
        return mask is not None and bool(engine.run_ragged(feed, mask=mask))
    return False


def _by_batch_size(engine: "Engine", feed: "Feed") -> dict[int, "Feed"]:
    """The feed's rows repeated to the profile's least, usual and largest batch."""
    leading = {(each.min[:1], each.opt[:1], each.max[:1]) for each in engine.profiles[0].values()}
    if len(leading) > 1 or any(spec.holds_shape for spec in engine.inputs):
        return {}
    counts = sorted({count for size in leading.pop() for count in size})
    return {n: {name: array[[row % len(array) for row in range(n)]] for name, array in feed.items()} for n in counts}


STEPS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (command, reference, sensitivity, check, time)}


def main(job_file: str) -> int:
    if PARENT_VARIABLE in os.environ:
        die_with_parent(int(os.environ[PARENT_VARIABLE]))
    job = json.loads(Path(job_file).read_bytes())
    try:
        result, code = STEPS[job["step"]](**job["arguments"]), 0
    except MgymError as error:
        result, code = {"error": {"message": error.message, "hint": error.hint}}, error.exit_code
    json.dump(result, sys.stdout)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
