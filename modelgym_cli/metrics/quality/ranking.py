"""Metrics for retrieval and reranking. They equal trec_eval's, and are means over the queries."""

import math
from collections.abc import Iterable, Mapping, Sequence

from modelgym_cli.metrics.quality.metric import WeightedScore, mean_of

# The relevance of each judged document to one query, by id. Above 0 is relevant, and every query has such a one.
Judgements = Mapping[str, float]
# The ids of the documents that a model found for one query, best first.
Ranking = Sequence[str]


def ndcg(labels: Sequence[Judgements], answers: Sequence[Ranking], depth: int) -> WeightedScore:
    """Score the discounted gain of the first `depth` documents, as a share of the best that is possible."""
    values = []
    for judged, ranking in zip(labels, answers, strict=True):
        found = _discounted_gain(judged.get(document, 0) for document in ranking[:depth])
        values.append(found / _discounted_gain(sorted(judged.values(), reverse=True)[:depth]))
    return mean_of(values)


def recall(labels: Sequence[Judgements], answers: Sequence[Ranking], depth: int) -> WeightedScore:
    """Score the share of the relevant documents that are among the first `depth`."""
    values = []
    for judged, ranking in zip(labels, answers, strict=True):
        relevant = _relevant(judged)
        values.append(len(relevant.intersection(ranking[:depth])) / len(relevant))
    return mean_of(values)


def average_precision(labels: Sequence[Judgements], answers: Sequence[Ranking], depth: int) -> WeightedScore:
    """Score the mean precision at each relevant document. One that is not among the first `depth` counts as 0."""
    values = []
    for judged, ranking in zip(labels, answers, strict=True):
        relevant = _relevant(judged)
        ranks = [rank for rank, document in enumerate(ranking[:depth], start=1) if document in relevant]
        values.append(sum(found / rank for found, rank in enumerate(ranks, start=1)) / len(relevant))
    return mean_of(values)


def _discounted_gain(relevances: Iterable[float]) -> float:
    return sum(max(relevance, 0) / math.log2(rank + 1) for rank, relevance in enumerate(relevances, start=1))


def _relevant(judged: Judgements) -> set[str]:
    return {document for document, relevance in judged.items() if relevance > 0}
