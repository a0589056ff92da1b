"""Scores models that give a number for each sample: rerankers, regressors, and embedders on pairs of texts."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from modelgym_cli.api.evaluate.classes import class_scores
from modelgym_cli.api.evaluate.scorer import Scorer, answering, by_name, numeric_label
from modelgym_cli.api.pipeline.pipeline import Pipeline
from modelgym_cli.data.labelled.sets import Example
from modelgym_cli.errors import InputError
from modelgym_cli.metrics.quality.correlation import spearman
from modelgym_cli.metrics.quality.metric import Metric
from modelgym_cli.settings.tasks import TaskName
from modelgym_cli.tensors.feeds import Array

# Nearly every score changes a little. One that moves by this much, or by this share of itself, is listed.
_NOTABLE_CHANGE = 0.01


class Scores(Scorer):
    """Labels and answers are floats."""

    metrics = by_name(Metric(name="spearman", description="Spearman's correlation", prepare=spearman))

    def __init__(self, examples: Sequence[Example]) -> None:
        super().__init__(examples)
        self.labels = [numeric_label(example) for example in examples]

    def answers(self, model: Pipeline, title: str) -> list[float | None]:
        scores = score_samples(model, [example.sample for example in self.examples], title)
        return [score if math.isfinite(score) else None for score in scores]

    def differ(self, index: int, source: float, candidate: float) -> bool:
        return not math.isclose(source, candidate, rel_tol=_NOTABLE_CHANGE, abs_tol=_NOTABLE_CHANGE)

    def describe(self, index: int, answer: float) -> str:
        return f"{answer:.4g}"


def score_samples(model: Pipeline, samples: Sequence[Any], title: str) -> Iterator[float]:
    """Yield each sample's score. An embedder's is the cosine similarity of the two texts of a pair."""
    if model.task == TaskName.EMBEDDING:
        texts = (text for pair in samples for text in pair)
        vectors = map(unit_length, answering(model, texts, 2 * len(samples), title))
        # Each step of the zip takes two vectors from the one iterator.
        return (float(first @ second) for first, second in zip(vectors, vectors, strict=True))
    return map(_only_number, answering(model, samples, len(samples), title))


def unit_length(vectors: Array) -> Array:
    """Scale each vector to length 1, in float32. One that is not finite stays so."""
    vectors = vectors.astype(np.float32)
    with np.errstate(invalid="ignore"):
        return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12))


def _only_number(answer: Any) -> float:
    values = np.array([answer]) if isinstance(answer, float) else class_scores(answer)
    if values.size != 1:
        raise InputError(
            f"Spearman's correlation needs one number for each sample, and the model gives {values.size}.",
            "Give another --metric, or pick an output with --output-name.",
        )
    return float(values[0])
