"""Scores two models' answers, and lists those that changed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelgym_cli.api.evaluate.results import ChangedAnswer
from modelgym_cli.api.evaluate.scorer import Scorer
from modelgym_cli.errors import InputError
from modelgym_cli.metrics.quality.metric import Metric, WeightedScore, chance_level

_CHARACTERS_SHOWN = 200
_EFFECTS = ("worse", "neither", "better")


@dataclass(frozen=True, kw_only=True)
class Scored:
    """One model's answers, and what they score."""

    answers: Sequence[Any]
    weighted: WeightedScore
    score: float
    """NaN if any answer is None."""

    @classmethod
    def of(cls, answers: Sequence[Any], scorer: Scorer, metric: Metric) -> "Scored":
        """Score a model's answers against the scorer's labels."""
        if any(answer is None for answer in answers):
            return cls(answers=answers, weighted=lambda weights: math.nan, score=math.nan)
        weighted = metric.prepare(scorer.labels, answers)
        return cls(answers=answers, weighted=weighted, score=weighted(np.ones(len(answers), np.int64)))

    def where_not_finite(self, scorer: Scorer) -> str | None:
        """Return a clause that says on which samples the model gave NaN or infinity, if it did."""
        places = [each.place for each, answer in zip(scorer.examples, self.answers, strict=True) if answer is None]
        return f"gives NaN or infinity for {len(places)} of the samples, first at {places[0]}" if places else None


def check_source(source: Scored, scorer: Scorer, metric: Metric, seed: int) -> str | None:
    """Refuse a source that has no score, and return a note if it scores at chance. A gate would pass anything then."""
    if where := source.where_not_finite(scorer):
        raise InputError(f"The source model itself {where}.", "Check the samples and the export, with mgym run.")
    if not math.isfinite(source.score):
        raise InputError(
            f"For the source, {metric.description} is not a number, so there is nothing to compare with.",
            "That happens when the labels are all empty or all the same, or the answers are. Check the data.",
        )
    chance = chance_level(metric, scorer.labels, source.answers, seed)
    if chance is None:
        return None
    return (
        f"The source is not clearly above chance: {metric.description} is {source.score:.4f}, and {chance:.4f} with "
        "the labels shuffled. A small drop then proves nothing. Check the labels, or give more samples. "
        f"At {scorer.examples[0].place}, the label is '{scorer.describe_label(0)}' and the source's answer is "
        f"'{scorer.describe(0, source.answers[0])}'."
    )


def changed_answers(scorer: Scorer, source: Scored, candidate: Scored) -> list[ChangedAnswer]:
    """Return the samples whose answers differ, those that got worse first."""
    return sorted(_changes(scorer, source, candidate), key=lambda change: _EFFECTS.index(change.effect))


def _changes(scorer: Scorer, source: Scored, candidate: Scored) -> Iterator[ChangedAnswer]:
    for index, (before, after) in enumerate(zip(source.answers, candidate.answers, strict=True)):
        if after is None or scorer.differ(index, before, after):
            example = scorer.examples[index]
            yield ChangedAnswer(
                place=example.place,
                text=_text_of(example.sample),
                label=scorer.describe_label(index),
                source=scorer.describe(index, before),
                candidate="NaN" if after is None else scorer.describe(index, after),
                effect="worse" if after is None else _effect(scorer, index, before, after),
            )


def _text_of(sample: object) -> str:
    texts = [text for text in (sample if isinstance(sample, tuple) else [sample]) if isinstance(text, str)]
    return " | ".join(text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..." for text in texts)


def _effect(scorer: Scorer, index: int, before: Any, after: Any) -> str:
    metric = next(iter(scorer.metrics.values()), None)
    if metric is None:
        return "neither"
    # A sample has no score where there was nothing to find and nothing was found, which is the best answer.
    scores = np.nan_to_num([metric.score([scorer.labels[index]], [answer]) for answer in (before, after)], nan=1)
    drop = metric.drop(*scores)
    if drop == 0:
        return "neither"
    return "worse" if drop > 0 else "better"
