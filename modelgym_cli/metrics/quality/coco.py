"""COCO's mean average precision for boxes: over IoU 0.5 to 0.95, all sizes, and 100 boxes a class and image."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelgym_cli.metrics.quality.metric import WeightedScore
from modelgym_cli.tensors.feeds import Array

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_STEPS = np.linspace(0, 1, 101)
_MOST_BOXES = 100

# One image's objects. Each has `label`, and `box` as x1, y1, x2, y2. A found one has `score`, a true one `is_crowd`.
Objects = Sequence[Mapping[str, Any]]


def mean_average_precision(labels: Sequence[Objects], answers: Sequence[Objects]) -> WeightedScore:
    """Score the mean over the classes that have a true object."""
    true, found = _by_class_and_image(labels), _by_class_and_image(answers)
    curves = [_ClassCurves(true[name], found[name]) for name in true]

    def score(weights: Array) -> float:
        values = [value for curve in curves if (value := curve.average_precision(weights)) is not None]
        return float(np.mean(values)) if values else math.nan

    return score


def _by_class_and_image(images: Sequence[Objects]) -> dict[str, dict[int, list[Mapping[str, Any]]]]:
    groups: dict[str, dict[int, list[Mapping[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for image, objects in enumerate(images):
        for each in objects:
            groups[each["label"]][image].append(each)
    return groups


class _ClassCurves:
    """One class's found boxes in order of score, with which of them match a true one at each IoU threshold."""

    def __init__(self, true: Mapping[int, Objects], found: Mapping[int, Objects]) -> None:
        counted = [image for image, objects in true.items() for each in objects if not each["is_crowd"]]
        self._true_images = np.array(counted, np.int64)
        images: list[int] = []
        scores: list[float] = []
        outcomes: list[Array] = [np.zeros((2, len(_IOU_THRESHOLDS), 0), bool)]
        for image, objects in found.items():
            best_first = sorted(objects, key=lambda each: -each["score"])[:_MOST_BOXES]
            images += [image] * len(best_first)
            scores += [each["score"] for each in best_first]
            outcomes.append(np.stack(match_boxes(true.get(image, ()), best_first)))
        order = np.argsort(-np.array(scores), kind="stable")
        self._found_images = np.array(images, np.int64)[order]
        is_hit, is_ignored = np.concatenate(outcomes, axis=2)[:, :, order]
        # Precision only rises at a hit, so the many boxes that match nothing need only be counted.
        self._matched = np.flatnonzero((is_hit | is_ignored).any(axis=0))
        self._is_hit, self._is_ignored = is_hit[:, self._matched], is_ignored[:, self._matched]

    def average_precision(self, weights: Array) -> float | None:
        """Return the mean interpolated precision, or None if these images hold no object of the class."""
        objects = weights[self._true_images].sum()
        if not objects:
            return None
        counts = weights[self._found_images]
        matched = counts[self._matched]
        hits = np.cumsum(self._is_hit * matched, axis=1)
        judged = np.cumsum(counts)[self._matched] - np.cumsum(self._is_ignored * matched, axis=1)
        # The added 0 is the precision at a recall that is never reached.
        precision = np.pad(hits / np.maximum(judged, 1), ((0, 0), (0, 1)))
        best_onwards = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        curves = zip(best_onwards, hits / objects, strict=True)
        return float(np.mean([best[np.searchsorted(recall, _RECALL_STEPS)] for best, recall in curves]))


def match_boxes(true: Objects, best_first: Objects) -> tuple[Array, Array]:
    """Match one class's boxes in one image, each to the free true box that it overlaps most.

    Returns two [IoU threshold, found box] masks: the hits, and the boxes to ignore because they lie in a crowd.
    """
    is_hit = np.zeros((len(_IOU_THRESHOLDS), len(best_first)), bool)
    if not true:
        return is_hit, is_hit
    is_crowd = np.array([each["is_crowd"] for each in true], bool)
    overlaps = _overlaps(_corners(best_first), _corners(true), is_crowd)
    is_free = np.tile(~is_crowd, (len(_IOU_THRESHOLDS), 1))
    for index in np.flatnonzero(overlaps.max(axis=1) >= _IOU_THRESHOLDS[0]):
        available = np.where(is_free, overlaps[index], 0)
        # Of equal overlaps, COCO takes the last.
        best = len(true) - 1 - available[:, ::-1].argmax(axis=1)
        matches = available.max(axis=1) >= _IOU_THRESHOLDS
        is_free[matches, best[matches]] = False
        is_hit[:, index] = matches
    is_in_crowd = (overlaps * is_crowd).max(axis=1) >= _IOU_THRESHOLDS[:, None]
    return is_hit, is_in_crowd & ~is_hit


def _corners(objects: Objects) -> Array:
    return np.array([each["box"] for each in objects], np.float64).reshape(-1, 4)


def _overlaps(found: Array, true: Array, is_crowd: Array) -> Array:
    """Return the IoU of each found box with each true one. With a crowd, it is the share of the found box inside."""
    sides = np.minimum(found[:, None, 2:], true[:, 2:]) - np.maximum(found[:, None, :2], true[:, :2])
    shared = sides.clip(min=0).prod(axis=2)
    found_area = (found[:, 2:] - found[:, :2]).prod(axis=1)[:, None]
    true_area = (true[:, 2:] - true[:, :2]).prod(axis=1)
    union = np.where(is_crowd, found_area, found_area + true_area - shared)
    return np.asarray(shared / np.maximum(union, np.finfo(np.float64).tiny))
