"""Runs the same texts among different ones, to show that a packed model keeps the texts of a row apart."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from modelgym_cli.data.synthetic import generate
from modelgym_cli.tensors.feeds import Array, Feed, shapes_of
from modelgym_cli.tensors.packing import Packing
from modelgym_cli.tensors.padding import real_lengths
from modelgym_cli.tensors.signature import Signature

# The share of a row that each text may take. They fill more than one row, and leave none to a single text.
_SHARES = np.array([1 / 3, 1 / 4, 1 / 5, 1 / 6, 1 / 8, 1 / 10, 1 / 12, 1 / 16])
_TEXTS = np.arange(len(_SHARES))
# Texts lie in order of length, so these halves alternate along a row.
_HALVES = (_TEXTS[0::2], _TEXTS[1::2])
# Two texts run alone, and the rest in threes.
_OTHER_COMPANY = (_TEXTS[:1], _TEXTS[1:2], _TEXTS[2::2], _TEXTS[3::2])


def short_texts(feed: Feed, packing: Packing) -> Feed:
    """Return some of the feed's texts, cut so that they are sure to share rows, with the longest first."""
    lengths = real_lengths(feed[packing.mask])
    rows = np.resize(np.argsort(-lengths, kind="stable")[: len(_TEXTS)], len(_TEXTS))
    cut = np.minimum(lengths[rows], np.ceil(_SHARES * packing.row_length))
    order = np.argsort(-cut, kind="stable")
    texts = {name: array[rows[order], : int(cut.max())] for name, array in feed.items()}
    mask = texts[packing.mask]
    return texts | {packing.mask: (np.arange(mask.shape[1]) < cut[order, None]).astype(mask.dtype)}


def with_other_neighbours(run: Callable[[Feed], Feed], texts: Feed, mask: str, signature: Signature, seed: int) -> Feed:
    """Return each text's result from a run in which its neighbours hold other tokens.

    No length changes, so each text keeps its place and the same kernels run.
    """
    per_token = tuple(spec for spec in signature.inputs if spec.name != mask)
    others = generate(replace(signature, inputs=per_token), shapes_of(texts), np.random.default_rng([seed, 0, 1]))
    results = []
    for kept in _HALVES:
        changed = dict(texts)
        for name, other in others.items():
            changed[name] = other.copy()
            changed[name][kept] = texts[name][kept]
        results.append(_select(run(changed), kept))
    return _join(results, _HALVES)


def in_other_company(run: Callable[[Feed], Feed], texts: Feed) -> Feed:
    """Return each text's result from a run in which it is alone, or with only a few of the others."""
    return _join([run(_select(texts, group)) for group in _OTHER_COMPANY], _OTHER_COMPANY)


def counts_by_step(texts: Feed, packing: Packing) -> dict[int, int]:
    """Return how many texts, taken in turn from these, make a run of each of the ladder's row counts, if any do."""

    def rows_for(count: int) -> int:
        return sum(run.size.rows for run in packing.runs(repeated(texts, count)))

    lengths = real_lengths(texts[packing.mask])
    found = {}
    for rows in packing.ladder:
        counts = range(1, math.ceil(rows * packing.row_length / lengths.mean()) + len(lengths))
        most_that_fit = bisect.bisect_right(counts, rows, key=rows_for)
        if most_that_fit and rows_for(most_that_fit) == rows:
            found[rows] = most_that_fit
    return found


def repeated(feed: Feed, count: int) -> Feed:
    """Return the feed's rows over and over, until there are `count` of them."""
    return {name: array[np.arange(count) % len(array)] for name, array in feed.items()}


def _select(feed: Feed, rows: Array) -> Feed:
    return {name: array[rows] for name, array in feed.items()}


def _join(results: Sequence[Feed], groups: Sequence[Array]) -> Feed:
    """Put the results of groups of texts back in the texts' order."""
    order = np.argsort(np.concatenate(groups))
    return {name: np.concatenate([result[name] for result in results])[order] for name in results[0]}
