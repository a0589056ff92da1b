"""Measures how far an engine's outputs are from the source model's, on the user's data, as `verify` would."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from modelgym_cli.cpu.reference import Reference
from modelgym_cli.errors import InputError
from modelgym_cli.metrics.expected import Expected, OutputKind, Role, ignoring_padding
from modelgym_cli.metrics.results import OutputResult
from modelgym_cli.metrics.scorecard import Criteria, Scorecard
from modelgym_cli.tensors.engine_io import EngineIo, widened
from modelgym_cli.tensors.feeds import Feed, cast_feed
from modelgym_cli.trt.runtime.engine import Engine


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """The result of the `check` step. Its field names are that result's JSON keys."""

    problem: str | None
    """A fault that no budget allows, such as a NaN or a wrong shape."""
    relative_l2: float
    """The worst sample's error in the worst output."""
    agreement: float | None
    """The share of answers that are the source's, in the worst output. It is None if no output holds answers."""
    sample_errors: Sequence[float]
    """Each sample's error in the worst output."""
    ragged: bool
    """Whether the engine was run with `run_ragged`, and so should be timed that way."""
    cosine: float | None = None
    """The worst sample's cosine similarity in the worst output."""


def measure_accuracy(
    engine: Engine,
    feeds: Sequence[Feed],
    source_results: Iterable[Feed],
    mask: str | None,
    criteria: Criteria,
    reference: Reference | None,
    io: EngineIo,
) -> Accuracy:
    """Compare the engine's outputs for each feed with the source's, leaving out what `mask` marks as padding."""
    is_ragged = mask is not None and _can_run_ragged(engine, cast_feed(io.to_engine(feeds[0]), engine.inputs), mask)
    scorecards: dict[str, Scorecard] = {}
    for feed, results in zip(feeds, source_results, strict=True):
        typed = cast_feed(io.to_engine(feed), engine.inputs)
        actual = engine.run_ragged(typed, mask=mask) if is_ragged else engine.run(typed, poison_outputs=True)
        if io.fp16:
            actual = widened(actual)
        if reference:
            expected = reference.settle(feed, reference.interpret(feed, results), actual)
        else:
            expected = _without_the_graph(feed, results, mask)
        expected, actual = ignoring_padding(expected, actual)
        for name in expected.outputs:
            scorecards.setdefault(name, Scorecard(name, expected, criteria)).add("the data", expected, actual)
    return _summarize(list(scorecards.values()), is_ragged=is_ragged)


def _without_the_graph(feed: Feed, results: Feed, mask: str | None) -> Expected:
    """Describe a result for a job that names no model. Its first output is taken to hold class scores."""
    name, scores = next(iter(results.items()))
    has_classes = scores.dtype.kind == "f" and scores.ndim in (2, 3) and scores.shape[-1] > 1
    first_input = next(iter(feed.values()))
    return Expected(
        outputs=results,
        roles={name: Role(kind=OutputKind.CLASSES)} if has_classes else {},
        batch=len(first_input) if first_input.ndim else None,
        mask=feed[mask] if mask else None,
    )


def _summarize(scorecards: Sequence[Scorecard], *, is_ragged: bool) -> Accuracy:
    # The budget is applied later, so no error is too large here.
    problems = [f"in '{card.name}', {found}" for card in scorecards if (found := card.judge_values(math.inf).problem)]
    results: list[OutputResult] = [card.judge(math.inf) for card in scorecards]
    worst = max(results, key=lambda result: result.relative_l2 or 0)
    return Accuracy(
        problem=problems[0] if problems else None,
        relative_l2=worst.relative_l2 or 0,
        agreement=min((result.agreement for result in results if result.agreement is not None), default=None),
        cosine=min((result.cosine for result in results if result.cosine is not None), default=None),
        sample_errors=worst.sample_errors,
        ragged=is_ragged,
    )


def _can_run_ragged(engine: Engine, feed: Feed, mask: str) -> bool:
    """Return whether the engine takes several lengths, and gives the same results whatever the padding."""
    if engine.packing:
        # It has no padding to save, and splits a batch by itself.
        return False
    try:
        engine.run_ragged(feed, mask=mask)
    except InputError:
        return False
    return True
