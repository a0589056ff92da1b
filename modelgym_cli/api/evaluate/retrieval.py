"""Scores how well an embedder or a reranker ranks documents for queries."""

import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from modelgym_cli.api.evaluate.scorer import Scorer, answering, by_name, numeric_label
from modelgym_cli.api.evaluate.scores import score_samples, unit_length
from modelgym_cli.api.pipeline.pipeline import Pipeline
from modelgym_cli.compat.python import Self
from modelgym_cli.data.labelled.sets import Collection, Example
from modelgym_cli.errors import InputError, listing
from modelgym_cli.metrics.quality import ranking
from modelgym_cli.metrics.quality.metric import Metric
from modelgym_cli.settings.tasks import TaskName
from modelgym_cli.tensors.batching import chunks
from modelgym_cli.tensors.feeds import Array

_DEPTH = 10
_FULL_DEPTH = 1000
# A reranker is given each query's judged documents, and others at random up to this many.
_CANDIDATES = 100
_DOCUMENTS_AT_ONCE = 4096


class Retrieval(Scorer):
    """A sample is a query. Its label is {document id: relevance}, and an answer is a list of ids, best first."""

    def __init__(
        self, collection: Collection, depth: int | None, candidates: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        """`candidates` are the documents that each query is compared with, where that is not the whole corpus."""
        self.labels = [collection.judgements[query] for query in collection.queries]
        super().__init__([Example(text, None, f"query {query}") for query, text in collection.queries.items()])
        self._collection = collection
        self._candidates = candidates
        self._top = depth or _DEPTH
        self._depth = depth or _FULL_DEPTH
        self.metrics = by_name(
            Metric(name="ndcg", description=f"nDCG@{self._top}", prepare=partial(ranking.ndcg, depth=self._top)),
            Metric(name="recall", description=f"recall@{self._top}", prepare=partial(ranking.recall, depth=self._top)),
            Metric(
                name="map",
                description=f"MAP@{self._depth}",
                prepare=partial(ranking.average_precision, depth=self._depth),
            ),
        )

    @classmethod
    def from_collection(cls, collection: Collection, task: TaskName, depth: int | None, seed: int) -> Self:
        """Search the whole corpus with an embedder. A reranker, which is too slow for that, gets candidates."""
        if task == TaskName.EMBEDDING:
            return cls(collection, depth)
        rng = random.Random(seed)
        everything = list(collection.documents)
        candidates = {}
        for query in collection.queries:
            judged = [name for name in collection.judgements[query] if name in collection.documents]
            others = rng.sample(everything, min(_CANDIDATES, len(everything)))
            candidates[query] = list(dict.fromkeys([*judged, *others]))[: max(_CANDIDATES, len(judged))]
        return cls(collection, depth, candidates)

    @classmethod
    def from_pairs(cls, examples: Sequence[Example], depth: int | None) -> Self:
        """Rank the second texts of the rows that share a first text. A query with nothing relevant is left out."""
        documents = {}
        by_query: dict[str, dict[str, float]] = defaultdict(dict)
        for example in examples:
            assert isinstance(example.sample, tuple)
            query, documents[example.place] = example.sample
            by_query[query][example.place] = numeric_label(example)
        rankable = {query: judged for query, judged in by_query.items() if max(judged.values()) > 0}
        if all(len(judged) == 1 for judged in rankable.values()):
            raise InputError(
                "There is nothing to rank: no query has several rows, one of them labelled above 0.",
                "Give a row for each query and candidate, with the query first in --column, or use --metric spearman.",
            )
        queries = {f"at {next(iter(judged))}": query for query, judged in rankable.items()}
        judgements = {name: rankable[query] for name, query in queries.items()}
        collection = Collection(documents=documents, queries=queries, judgements=judgements)
        return cls(collection, depth, {name: list(judged) for name, judged in judgements.items()})

    def answers(self, model: Pipeline, title: str) -> list[list[str] | None]:
        return self._search(model, title) if self._candidates is None else self._rerank(model, title, self._candidates)

    def _search(self, model: Pipeline, title: str) -> list[list[str] | None]:
        """Keep each query's best documents so far, so that the corpus's vectors are never all in memory."""
        queries, documents = self._collection.queries, self._collection.documents
        vectors = unit_length(np.stack(list(answering(model, queries.values(), len(queries), f"{title}: queries"))))
        best: Array = np.zeros((len(queries), 0), np.int64)
        scores: Array = np.zeros((len(queries), 0), np.float32)
        is_finite = np.ones(len(queries), bool)
        embedded = answering(model, documents.values(), len(documents), f"{title}: documents")
        for number, block in enumerate(chunks(embedded, _DOCUMENTS_AT_ONCE)):
            similarities = vectors @ unit_length(np.stack(block)).T
            is_finite &= np.isfinite(similarities).all(axis=1)
            indices = number * _DOCUMENTS_AT_ONCE + np.arange(len(block))
            best = np.hstack([best, np.broadcast_to(indices, similarities.shape)])
            scores = np.hstack([scores, similarities])
            order = np.argsort(-scores, axis=1, kind="stable")[:, : self._depth]
            best, scores = np.take_along_axis(best, order, 1), np.take_along_axis(scores, order, 1)
        names = np.array(list(documents), object)
        return [names[row].tolist() if is_valid else None for row, is_valid in zip(best, is_finite, strict=True)]

    def _rerank(self, model: Pipeline, title: str, candidates: Mapping[str, Sequence[str]]) -> list[list[str] | None]:
        queries, documents = self._collection.queries, self._collection.documents
        pairs = [(text, documents[name]) for query, text in queries.items() for name in candidates[query]]
        scores = iter(list(score_samples(model, pairs, title)))
        rng = random.Random(0)
        rankings: list[list[str] | None] = []
        for query in queries:
            scored = {name: next(scores) for name in candidates[query]}
            # Data often lists the relevant first. Unshuffled, a model that gave one score to all would be perfect.
            shuffled = rng.sample(list(scored), len(scored))
            is_finite = all(map(math.isfinite, scored.values()))
            rankings.append(sorted(shuffled, key=scored.__getitem__, reverse=True) if is_finite else None)
        return rankings

    def differ(self, index: int, source: list[str], candidate: list[str]) -> bool:
        return self._hits(index, source) != self._hits(index, candidate)

    def describe(self, index: int, answer: list[str]) -> str:
        hits = self._hits(index, answer)
        return f"at rank {listing(hits)}" if hits else f"none in the top {self._top}"

    def describe_label(self, index: int) -> str:
        return f"{sum(relevance > 0 for relevance in self.labels[index].values())} relevant"

    def _hits(self, index: int, answer: list[str]) -> dict[int, float]:
        """Return the relevance at each of the top ranks that holds a relevant document."""
        relevances = [self.labels[index].get(name, 0) for name in answer[: self._top]]
        return {rank: relevance for rank, relevance in enumerate(relevances, start=1) if relevance > 0}
