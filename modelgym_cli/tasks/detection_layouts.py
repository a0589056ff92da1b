"""Reads scored boxes out of the layouts in which detectors give them, one image at a time."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from modelgym_cli.errors import InputError
from modelgym_cli.tasks.scores import sigmoid, softmax
from modelgym_cli.tensors.feeds import Array

_MOST_END_TO_END_ROWS = 1000
_NOT_A_DETECTOR = "Models that give masks, keypoints or undecoded grids are not read. --task raw gives their outputs."


class Candidates(NamedTuple):
    """Boxes as rows of x1, y1, x2, y2, with the score and class of each."""

    boxes: Array
    scores: Array
    classes: Array

    def take(self, rows: Array) -> "Candidates":
        """Return the rows that these indices or this mask picks."""
        return Candidates(self.boxes[rows], self.scores[rows], self.classes[rows])


class YoloLayout(Enum):
    """How one image's part of a YOLO output is laid out. Boxes are in the pixels of the model's input."""

    CLASS_SCORES = auto()
    """[4 + classes, anchors], as in YOLOv8 and YOLO11: centre, size, and a probability for each class."""
    OBJECTNESS = auto()
    """[anchors, 5 + classes], as in YOLOv5: centre, size, objectness, and a probability for each class."""
    END_TO_END = auto()
    """[detections, 6], as in YOLOv10 or an export with NMS: corners, score and class."""


def detr_candidates(logits: Array, boxes: Array) -> Candidates:
    """Give each query its best class. The last class means that there is no object."""
    return _best_classes(_corners(boxes), softmax(logits)[:, :-1])


def focal_candidates(logits: Array, boxes: Array, most: int) -> Candidates:
    """Return the best pairs of a query and a class, for DETR's successors, which score each class by itself."""
    scores = sigmoid(logits).ravel()
    best = np.argsort(-scores, kind="stable")[:most]
    queries, classes = np.divmod(best, logits.shape[1])
    return Candidates(_corners(boxes)[queries], scores[best], classes)


def yolo_layout(output: Array, classes: int | None) -> tuple[YoloLayout, Array]:
    """Return the layout of one image's output, and the output with a row for each anchor or detection."""
    rows, columns = output.shape
    if columns == 6 and _holds_class_numbers(output[:, 5]):
        return YoloLayout.END_TO_END, output[np.isfinite(output[:, 5])]
    if classes is None:
        return (YoloLayout.CLASS_SCORES, output.T) if rows < columns else (YoloLayout.OBJECTNESS, output)
    if rows == 4 + classes:
        return YoloLayout.CLASS_SCORES, output.T
    if columns in (4 + classes, 5 + classes):
        return (YoloLayout.CLASS_SCORES if columns == 4 + classes else YoloLayout.OBJECTNESS), output
    raise InputError(f"An output of {[rows, columns]} is not YOLO's for {classes} classes.", _NOT_A_DETECTOR)


def yolo_candidates(output: Array, layout: YoloLayout) -> Candidates:
    """Give each anchor its best class."""
    if layout is YoloLayout.END_TO_END:
        return Candidates(output[:, :4], output[:, 4], output[:, 5].astype(np.intp))
    has_classes = output.shape[1] > (5 if layout is YoloLayout.OBJECTNESS else 4)
    if not has_classes or output[:, 4:].min(initial=0) < 0 or output[:, 4:].max(initial=0) > 1:
        raise InputError("The detector's output does not hold boxes followed by probabilities.", _NOT_A_DETECTOR)
    if layout is YoloLayout.CLASS_SCORES:
        return _best_classes(_corners(output[:, :4]), output[:, 4:])
    if output[:, 2:4].min(initial=0) < 0:
        raise InputError("The detector's output holds boxes of negative size.", _NOT_A_DETECTOR)
    return _best_classes(_corners(output[:, :4]), output[:, 5:] * output[:, 4:5])


def non_maximum_suppression(candidates: Candidates, iou: float, most: int) -> Candidates:
    """Drop each box that overlaps a better one of its class by more than `iou`. They must come best first."""
    boxes, _, classes = candidates
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    kept: list[int] = []
    remaining = np.arange(len(boxes))
    while len(remaining) and len(kept) < most:
        best, others = remaining[0], remaining[1:]
        kept.append(best)
        sides = np.minimum(boxes[others, 2:], boxes[best, 2:]) - np.maximum(boxes[others, :2], boxes[best, :2])
        shared = sides.clip(min=0).prod(axis=1)
        overlaps = shared > iou * (areas[others] + areas[best] - shared)
        remaining = others[~(overlaps & (classes[others] == classes[best]))]
    return candidates.take(np.array(kept, np.intp))


def _holds_class_numbers(column: Array) -> bool:
    # YOLOv5 with one class has six columns too, and its probabilities may all round to 1.
    is_saturated = len(column) > _MOST_END_TO_END_ROWS and (column == 1).all()
    return np.array_equal(column, np.rint(column), equal_nan=True) and not is_saturated


def _corners(boxes: Array) -> Array:
    centres, sizes = boxes[:, :2], boxes[:, 2:]
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)


def _best_classes(boxes: Array, scores: Array) -> Candidates:
    return Candidates(boxes, scores.max(axis=1), scores.argmax(axis=1))
