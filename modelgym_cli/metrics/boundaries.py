"""Settles the differences that come from a decision which the source made at its boundary.

A threshold, a rounding or a TopK turns the smallest change of its input into a different result. Each function here
takes the source's result and its alternatives, which are its results with those inputs nudged by the precision's
noise. It returns the right result that is nearest to the actual one, and so leaves only real differences.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from modelgym_cli.tensors.feeds import Array, Feed


def settle_between(expected: Array, alternatives: Sequence[Array], actual: Array) -> Array:
    """Allow each value anywhere between its alternatives, as after a threshold or a rounding."""
    right = [expected, *alternatives]
    low, high = np.min(right, axis=0), np.max(right, axis=0)
    nearest: Array = np.where(low == high, expected, np.clip(actual.astype(expected.dtype), low, high))
    return np.where(np.isnan(nearest), expected, nearest)


def settle_among(expected: Array, alternatives: Sequence[Array], actual: Array) -> Array:
    """Allow each value to be any one of its alternatives, as after a choice between labels."""
    right = np.stack([expected, *alternatives])
    with np.errstate(invalid="ignore"):
        distances = np.nan_to_num(np.abs(right.astype(np.float64) - actual.astype(np.float64)))
    nearest: Array = np.take_along_axis(right, distances.argmin(axis=0)[None], axis=0)[0]
    return nearest


def settle_indices(expected: Array, actual: Array, scores: Array, widths: Array, axis: int) -> Array:
    """Allow any index whose score is as good as the expected one's, each score being known to within its width."""
    shape = list(scores.shape)
    shape[axis] = -1
    wanted = expected.astype(np.int64).reshape(shape)
    given = np.nan_to_num(actual, nan=-1).astype(np.int64).reshape(shape)
    has_no_repeats = (np.diff(np.sort(given, axis), axis=axis) != 0).all(axis, keepdims=True)
    is_valid = (given >= 0) & (given < scores.shape[axis]) & has_no_repeats
    given = np.where(is_valid, given, 0)

    def at(array: Array, indices: Array) -> Array:
        return np.take_along_axis(array, indices, axis).astype(np.float64)

    best, picked = at(scores, wanted), at(scores, given)
    with np.errstate(invalid="ignore"):
        is_tie = (best == picked) | (np.abs(best - picked) <= at(widths, wanted) + at(widths, given))
    return np.where(is_valid & is_tie, given, wanted).reshape(expected.shape).astype(expected.dtype)


def settle_tables(
    axes: Mapping[str, int], expected: Feed, alternatives: Sequence[Feed], actual: Feed, noise: float
) -> Feed:
    """Match the picked rows of several outputs as one set, so that a box stays with its own score and label.

    `axes` gives each output's axis of rows. The axes before it count samples, and are the same in all of them.
    """
    runs = [expected, *alternatives, actual]
    if not all(_is_one_table(axes, run, expected) for run in runs):
        return {}
    want, *others, got = (
        np.concatenate([_as_table(run[name], axis) for name, axis in axes.items()], 2) for run in runs
    )
    samples = [
        _settle_rows(want[sample], [other[sample] for other in others], got[sample], noise)
        for sample in range(len(want))
    ]
    if not samples or any(rows.shape != got.shape[1:] for rows in samples):
        return {}
    table = np.stack(samples)
    settled = {}
    for name, axis in axes.items():
        width = math.prod(actual[name].shape[axis + 1 :])
        settled[name] = table[..., :width].reshape(actual[name].shape).astype(expected[name].dtype)
        table = table[..., width:]
    return settled


def _is_one_table(axes: Mapping[str, int], run: Feed, expected: Feed) -> bool:
    """Return whether a run's outputs have one number of rows, and otherwise the expected shapes."""

    def beside_rows(output: Array, axis: int) -> tuple[int, ...]:
        return (output.ndim, *output.shape[:axis], *output.shape[axis + 1 :])

    fits = all(beside_rows(run[name], axis) == beside_rows(expected[name], axis) for name, axis in axes.items())
    return fits and len({run[name].shape[axis] for name, axis in axes.items()}) == 1


def _as_table(output: Array, axis: int) -> Array:
    """Return an output as [samples, rows, features]."""
    shape = (math.prod(output.shape[:axis]), output.shape[axis], math.prod(output.shape[axis + 1 :]))
    return output.astype(np.float64).reshape(shape)


def _settle_rows(expected: Array, alternatives: Sequence[Array], actual: Array, noise: float) -> Array:
    """Match rows as a set, and return the right row for each actual one. Every array is [rows, features].

    A row that every alternative has too must be there. Each other actual row must be one of some alternative's.
    """
    scales = _feature_scales(np.concatenate([expected, *alternatives]))
    same_within = noise**2 * expected.shape[1]
    pool = expected
    is_required = np.ones(len(expected), bool)
    pool_grew = False
    for alternative in alternatives:
        partners = _pair_up(alternative / scales, pool / scales, same_within)
        is_required &= np.isin(np.arange(len(expected)), partners)
        pool = np.concatenate([pool, alternative[partners < 0]])
        pool_grew = bool((partners < 0).any())
    required = np.flatnonzero(is_required)
    optional = np.setdiff1d(np.arange(len(pool)), required)
    if not len(required) <= len(actual) <= len(pool):
        return expected

    scaled = np.nan_to_num(actual / scales, posinf=0, neginf=0)
    settled = np.empty((len(actual), expected.shape[1]))
    taken = _pair_up(pool[required] / scales, scaled)
    settled[taken] = pool[required]
    rest = np.setdiff1d(np.arange(len(actual)), taken)
    settled[rest] = pool[optional[_pair_up(scaled[rest], pool[optional] / scales)]]
    if pool_grew and not len(required):
        # So many scores are tied that any rows could have been picked, and the alternatives hold only some.
        return np.where(np.isfinite(actual), actual, settled)
    return settled


def _feature_scales(rows: Array) -> Array:
    if not len(rows):
        return np.ones(rows.shape[1])
    scales: Array = np.maximum(rows.std(axis=0), np.abs(rows).max(axis=0) / 16)
    return np.where(scales > 0, scales, 1)


def _pair_up(rows: Array, others: Array, within: float = np.inf) -> Array:
    """Give each row a different one of `others`, nearest pairs first. A row with none `within` reach gets -1."""
    distances = np.nan_to_num((rows**2).sum(axis=1)[:, None] + (others**2).sum(axis=1) - 2 * rows @ others.T)
    partners = np.full(len(rows), -1)
    for row in np.argsort(distances.min(axis=1, initial=np.inf))[: len(others)]:
        nearest = int(distances[row].argmin())
        if distances[row, nearest] <= within:
            partners[row] = nearest
            distances[:, nearest] = np.inf
    return partners
