"""Measures how far an engine's outputs are from the source model's, on the user's data."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from modelgym_cli.errors import InputError
from modelgym_cli.metrics.tensor_error import ErrorTally
from modelgym_cli.tensors.feeds import Array, Feed, cast_feed
from modelgym_cli.tensors.padding import without_padding
from modelgym_cli.trt.runtime.engine import Engine


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """The result of the `check` step. Its field names are that result's JSON keys."""

    problem: str | None
    """A fault that no budget allows, such as a NaN or a wrong shape."""
    relative_l2: float
    """The worst sample's error in the worst output."""
    agreement: float | None
    """The share of top classes in the first output that are unchanged. None if that output has no classes."""
    sample_errors: Sequence[float]
    """Each sample's error in the worst output."""
    ragged: bool
    """Whether the engine was run with `run_ragged`, and so should be timed that way."""


def measure_accuracy(engine: Engine, feeds: Sequence[Feed], references: Iterable[Feed], mask: str | None) -> Accuracy:
    """Compare the engine's outputs for each feed with the reference's, leaving out what `mask` marks as padding."""
    feeds = [cast_feed(feed, engine.inputs) for feed in feeds]
    is_ragged = mask is not None and _can_run_ragged(engine, feeds[0], mask)
    tallies: dict[str, ErrorTally] = {}
    matches: list[bool] = []
    for feed, expected in zip(feeds, references, strict=True):
        actual = engine.run_ragged(feed, mask=mask) if is_ragged else engine.run(feed, poison_outputs=True)
        if mask:
            expected = _without_padding(expected, feed[mask])
            actual = _without_padding(actual, feed[mask])
        for name in expected:
            tallies.setdefault(name, ErrorTally(name)).add("the data", expected[name], actual[name], _rows(feed))
        first_output = next(iter(expected))
        matches += _top_class_matches(expected[first_output], actual[first_output])
    return _summarize(tallies.values(), matches, is_ragged=is_ragged)


def _summarize(tallies: Iterable[ErrorTally], matches: Sequence[bool], *, is_ragged: bool) -> Accuracy:
    # The budget is applied later, so no error is too large here.
    results = [tally.judge(math.inf) for tally in tallies]
    problems = [f"in '{result.name}', {result.problem}" for result in results if result.problem]
    worst = max(results, key=lambda result: result.relative_l2 or 0)
    return Accuracy(
        problem=problems[0] if problems else None,
        relative_l2=worst.relative_l2 or 0,
        agreement=statistics.fmean(matches) if matches else None,
        sample_errors=worst.sample_errors,
        ragged=is_ragged,
    )


def _can_run_ragged(engine: Engine, feed: Feed, mask: str) -> bool:
    """Return whether the engine takes several lengths, and gives the same results whatever the padding."""
    try:
        engine.run_ragged(feed, mask=mask)
    except InputError:
        return False
    return True


def _without_padding(outputs: Feed, mask: Array) -> Feed:
    return {name: without_padding(array, mask) for name, array in outputs.items()}


def _rows(feed: Feed) -> int | None:
    first_input = next(iter(feed.values()))
    return len(first_input) if first_input.ndim else None


def _top_class_matches(expected: Array, actual: Array) -> list[bool]:
    """Return, for each sample or real token, whether its top class is unchanged."""
    has_classes = expected.ndim > 1 and expected.shape[-1] > 1
    if not has_classes or expected.shape != actual.shape:
        return []
    is_same = expected.argmax(axis=-1) == actual.argmax(axis=-1)
    # Padded positions were set to zero.
    is_real = expected.any(axis=-1)
    matches: list[bool] = is_same[is_real].tolist()
    return matches
