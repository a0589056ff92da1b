"""Scores detectors as COCO does."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from modelgym_cli.api.evaluate.scorer import Scorer, by_name
from modelgym_cli.data.labelled.classes import match_classes, numbered_names
from modelgym_cli.data.labelled.coco import TrueBox
from modelgym_cli.data.labelled.sets import Example
from modelgym_cli.metrics.quality.coco import Objects, match_boxes, mean_average_precision
from modelgym_cli.metrics.quality.metric import Metric
from modelgym_cli.tasks.answers import Detection

# mAP follows the precision down to the least confident boxes.
LOWEST_SCORE = 0.001
_CONFIDENT = 0.5
# A confident box has changed if the other model has none like it with even this score.
_NEARLY_CONFIDENT = 0.4
# The index of IoU 0.75 among COCO's thresholds.
_SAME_PLACE = 5


class Detections(Scorer):
    """Labels and answers are lists of objects, whose `label` is a class number."""

    metrics = by_name(Metric(name="map", description="COCO mAP", prepare=mean_average_precision))

    def __init__(self, examples: Sequence[Example], names: Sequence[str] | None) -> None:
        super().__init__(examples)
        has_names = bool(names) and tuple(names or ()) != numbered_names(len(names or ()))

        def class_of(box: TrueBox) -> str:
            return box.category if has_names else str(box.category_id)

        boxes = [(box, example.place) for example in examples for box in example.label]
        # With no names, a category's id is taken as its class number.
        self._names = names or numbered_names(max((box.category_id for box, _ in boxes), default=0) + 1)
        numbers = match_classes([(class_of(box), place) for box, place in boxes], self._names)
        self.labels = [
            [{"label": numbers[class_of(box)], "box": box.box, "is_crowd": box.is_crowd} for box in example.label]
            for example in examples
        ]

    def read_answer(self, answer: Sequence[Detection], example: Example) -> list[dict[str, Any]]:
        return [{"label": found.class_id, "score": found.score, "box": found.box} for found in answer]

    def differ(self, index: int, source: Objects, candidate: Objects) -> bool:
        return _misses_a_box(source, candidate) or _misses_a_box(candidate, source)

    def describe(self, index: int, answer: Objects) -> str:
        counts = Counter(each["label"] for each in answer if each.get("score", 1) >= _CONFIDENT)
        names = dict(enumerate(self._names))
        return ", ".join(f"{count} {names.get(label, label)}" for label, count in sorted(counts.items())) or "none"


def _misses_a_box(wanted: Objects, given: Objects) -> bool:
    confident = [{**each, "is_crowd": False} for each in wanted if each["score"] >= _CONFIDENT]
    for label in {each["label"] for each in confident}:
        true = [each for each in confident if each["label"] == label]
        found = [each for each in given if each["label"] == label and each["score"] >= _NEARLY_CONFIDENT]
        is_hit, _ = match_boxes(true, found)
        if is_hit[_SAME_PLACE].sum() < len(true):
            return True
    return False
