"""Reads boxes and their scores from a detector's outputs, and matches them by intersection over union (IoU)."""

from dataclasses import dataclass

import numpy as np

from modelgym_cli.metrics.expected import Role
from modelgym_cli.metrics.tolerances import Tolerances
from modelgym_cli.tensors.feeds import Array, Feed

# The score from which a box counts as an object. Detectors are commonly run with a threshold near this.
_CONFIDENT = 0.25
# A thin box is grown before it is matched, since the least rounding would leave it no overlap. It is grown to this
# share of the image, or to this many times the precision's noise if that is more.
_LEAST_SIDE, _LEAST_SIDE_IN_NOISE = 1 / 128, 1 / 3
# A query that finds no object has no place to be, and the least change can send its box elsewhere. So this share of an
# image's candidates may move freely, if they are background on both sides.
_MOST_STRAYS = 0.05
COORDINATES = 4


@dataclass(frozen=True, kw_only=True)
class Detections:
    """A batch of candidate boxes."""

    boxes: Array
    """[images, candidates, 4], as two corners or as a centre and a size."""
    scores: Array
    """[images, candidates, classes], as probabilities."""


def read_detections(name: str, role: Role, outputs: Feed, source_outputs: Feed) -> Detections:
    """Read the boxes in the output `name`. The source's outputs show whether scores are logits or probabilities."""
    if role.scores_axis is not None:
        rows, source_rows = (_as_rows(side[name], role.scores_axis) for side in (outputs, source_outputs))
        at = list(role.scores_at)
        boxes = rows[..., :COORDINATES].astype(np.float64)
        return Detections(boxes=boxes, scores=_as_probabilities(rows[..., at], source_rows[..., at]))
    boxes = outputs[name].reshape(-1, *outputs[name].shape[-2:]).astype(np.float64)
    scores, source_scores = outputs.get(role.scores_output or ""), source_outputs.get(role.scores_output or "")
    if scores is None or source_scores is None or scores.shape != source_scores.shape:
        return Detections(boxes=boxes, scores=np.ones((*boxes.shape[:2], 1)))
    shape = (*boxes.shape[:2], -1)
    return Detections(boxes=boxes, scores=_as_probabilities(scores.reshape(shape), source_scores.reshape(shape)))


def _as_rows(output: Array, axis: int) -> Array:
    """Return an output as [images, candidates, coordinates and scores]."""
    rows = np.moveaxis(output, axis, -1)
    return rows.reshape(-1, *rows.shape[-2:])


def _as_probabilities(scores: Array, source_scores: Array) -> Array:
    scores = scores.astype(np.float64)
    if source_scores.min() >= 0 and source_scores.max() <= 1:
        return scores
    last_class = scores.shape[-1] - 1
    # DETR's last class is "no object", which most of its queries pick. Other detectors score each class alone.
    if last_class and (source_scores.argmax(axis=-1) == last_class).mean() > 0.5:
        powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
        probabilities: Array = powers[..., :last_class] / powers.sum(axis=-1, keepdims=True)
        return probabilities
    sigmoids: Array = 0.5 + 0.5 * np.tanh(scores / 2)
    return sigmoids


def without_strays(expected: Detections, actual: Detections) -> Array:
    """Return the actual boxes, with the few background boxes that moved furthest put back where the source has them."""
    is_background = np.maximum(expected.scores, actual.scores).max(axis=2) < _CONFIDENT
    distances = np.abs(actual.boxes - expected.boxes).sum(axis=2)
    distances = np.where(is_background & np.isfinite(distances), distances, 0)
    furthest = np.argsort(-distances, axis=1)[:, : int(_MOST_STRAYS * distances.shape[1])]
    is_stray = np.zeros(distances.shape, bool)
    np.put_along_axis(is_stray, furthest, True, axis=1)
    return np.where((is_stray & (distances > 0))[..., None], expected.boxes, actual.boxes)


def count_unmatched(expected: Detections, actual: Detections, tolerances: Tolerances) -> tuple[int, int]:
    """Return how many objects the two sides found in all, and how many of those the other side lacks."""
    has_corners = bool((expected.boxes[..., 2:] >= expected.boxes[..., :2]).all())
    image_size = float(np.abs(expected.boxes).max(initial=0))
    least_side = image_size * max(_LEAST_SIDE, _LEAST_SIDE_IN_NOISE * tolerances.noise)
    total = unmatched = 0
    for image in range(len(expected.boxes)):
        sides = [
            (_corners(side.boxes[image], has_corners, least_side), side.scores[image]) for side in (expected, actual)
        ]
        for (boxes, scores), (other_boxes, other_scores) in (sides, sides[::-1]):
            is_found = _is_found(boxes, scores, other_boxes, other_scores, tolerances.iou)
            total += is_found.size
            unmatched += int((~is_found).sum())
    return total, unmatched


def _is_found(boxes: Array, scores: Array, other_boxes: Array, other_scores: Array, least_iou: float) -> Array:
    """For each object, return whether the other side has a box there with at least half its score for its class."""
    objects = np.flatnonzero(scores.max(axis=1) >= _CONFIDENT)
    classes = scores[objects].argmax(axis=1)
    least_scores = scores[objects, classes] / 2
    # Nearly every object is matched by the same candidate, so only the rest are searched for.
    is_found: Array = (_iou(boxes[objects], other_boxes[objects]) >= least_iou) & (
        other_scores[objects, classes] >= least_scores
    )
    for index in np.flatnonzero(~is_found):
        candidates = other_boxes[other_scores[:, classes[index]] >= least_scores[index]]
        is_found[index] = (_iou(boxes[objects[index]], candidates) >= least_iou).any()
    return is_found


def _corners(boxes: Array, has_corners: bool, least_side: float) -> Array:
    if has_corners:
        centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    else:
        centres, sizes = boxes[:, :2], boxes[:, 2:]
    # A size that is not positive is no box's. It is grown as if it were, so that equal values match.
    sizes = np.maximum(np.abs(sizes), max(least_side, 1e-12))
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def _iou(one: Array, other: Array) -> Array:
    overlap = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    intersection = overlap.clip(0).prod(axis=-1)
    areas = (one[..., 2:] - one[..., :2]).prod(axis=-1) + (other[..., 2:] - other[..., :2]).prod(axis=-1)
    iou: Array = intersection / (areas - intersection)
    return iou
