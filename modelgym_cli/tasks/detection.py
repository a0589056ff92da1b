"""Finds objects in an image, as transformers' pipeline does for DETR's layout and Ultralytics does for YOLO's."""

from dataclasses import asdict
from typing import Any

import numpy as np

from modelgym_cli.data.image_settings import processor_name
from modelgym_cli.data.images import PreparedImage
from modelgym_cli.errors import InputError
from modelgym_cli.tasks.answers import Detection
from modelgym_cli.tasks.detection_layouts import (
    Candidates,
    YoloLayout,
    detr_candidates,
    focal_candidates,
    non_maximum_suppression,
    yolo_candidates,
    yolo_layout,
)
from modelgym_cli.tasks.task import Batch, Task, TaskSetup
from modelgym_cli.tensors.feeds import Array

_DETR_THRESHOLD = 0.5
# How many pairs of a query and a class each processor keeps. None means one for each query.
_FOCAL_PROCESSORS = {"ConditionalDetr": 100, "DeformableDetr": 100, "RfDetr": None, "RTDetr": None}
_SOFTMAX_PROCESSORS = ("Detr", "Yolos")

_YOLO_THRESHOLD = 0.25
_YOLO_IOU = {YoloLayout.CLASS_SCORES: 0.7, YoloLayout.OBJECTNESS: 0.45}
_MOST_AFTER_NMS = 300


class ObjectDetection(Task):
    """The answer is a list of `Detection`, best first."""

    def __init__(self, setup: TaskSetup) -> None:
        self._options = setup.options
        self.labels = setup.processor.labels()
        is_detr = {"logits", "pred_boxes"} <= {spec.name for spec in setup.signature.outputs}
        if is_detr:
            setup.config("classes are known only by number")
        self.letterboxes = not is_detr
        self._yolo_output = None if is_detr else setup.output([3], ["output0", "output"], "detections").name
        self._processor_name = processor_name(setup.processor.feature_settings())

    def answers(self, batch: Batch) -> list[list[Detection]]:
        answers = []
        for row in range(batch.size):
            image = batch.samples[row] if batch.samples else _image_of_array(batch, row)
            if self._yolo_output:
                found = self._yolo(batch.outputs[self._yolo_output][row].astype(np.float32), image)
            else:
                found = self._detr(batch.outputs["logits"][row], batch.outputs["pred_boxes"][row], image)
            answers.append(self._detections(found))
        return answers

    def record(self, answer: list[Detection]) -> dict[str, Any]:
        return {"detections": [asdict(detection) for detection in answer]}

    def _detr(self, logits: Array, boxes: Array, image: PreparedImage) -> Candidates:
        boxes = boxes.astype(np.float32)
        if self._has_no_object_class(logits.shape[1]):
            found = detr_candidates(logits, boxes)
        else:
            found = focal_candidates(logits, boxes, _FOCAL_PROCESSORS.get(self._processor_name) or len(logits))
        found = self._best(found, _DETR_THRESHOLD, None)
        # The boxes are shares of the image's width and height.
        return found._replace(boxes=found.boxes * np.tile(image.original_size, 2))

    def _has_no_object_class(self, classes: int) -> bool:
        if self._processor_name in (*_SOFTMAX_PROCESSORS, *_FOCAL_PROCESSORS):
            return self._processor_name in _SOFTMAX_PROCESSORS
        if self.labels and classes - len(self.labels) in (0, 1):
            return classes > len(self.labels)
        raise InputError(
            f"Nothing says whether the last of the detector's {classes} classes means that there is no object.",
            "Add --processor with the model's Hub id or folder.",
        )

    def _yolo(self, output: Array, image: PreparedImage) -> Candidates:
        layout, output = yolo_layout(output, len(self.labels) if self.labels else None)
        found = self._best(yolo_candidates(output, layout), _YOLO_THRESHOLD, _YOLO_IOU.get(layout))
        return found._replace(boxes=image.original_boxes(found.boxes).clip(0, np.tile(image.original_size, 2)))

    def _best(self, found: Candidates, usual_threshold: float, usual_iou: float | None) -> Candidates:
        """Return the candidates over the threshold, best first, after NMS if the layout or the user asks for it."""
        threshold = usual_threshold if self._options.threshold is None else self._options.threshold
        iou = usual_iou if self._options.iou is None else self._options.iou
        found = found.take(found.scores > threshold)
        found = found.take(np.argsort(-found.scores, kind="stable"))
        return found if iou is None else non_maximum_suppression(found, iou, _MOST_AFTER_NMS)

    def _detections(self, found: Candidates) -> list[Detection]:
        names = dict(enumerate(self.labels or ()))
        return [
            Detection(label=names.get(number, f"LABEL_{number}"), score=score, class_id=number, box=tuple(box))
            for box, score, number in zip(*(part.tolist() for part in found), strict=True)
        ]


def _image_of_array(batch: Batch, row: int) -> PreparedImage:
    """Describe a sample that came as the model's own input, whose boxes are then in that input's pixels."""
    pixels = next(array[row] for array in batch.feed.values() if array.ndim == 4)
    if pixels.shape[0] in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    return PreparedImage(pixels=pixels, original_size=(pixels.shape[1], pixels.shape[0]))
