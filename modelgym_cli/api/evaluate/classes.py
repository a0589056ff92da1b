"""Scores classifiers of texts, images and arrays."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from modelgym_cli.api.evaluate.scorer import Scorer, by_name, required_label
from modelgym_cli.data.labelled.classes import match_classes
from modelgym_cli.data.labelled.sets import Example
from modelgym_cli.errors import InputError
from modelgym_cli.metrics.quality.classes import accuracy, macro_f1, micro_f1
from modelgym_cli.metrics.quality.metric import Metric
from modelgym_cli.tasks.answers import Classification
from modelgym_cli.tensors.feeds import Array, Feed

_IS_PRESENT = 0.5


def class_scores(answer: Classification | Feed) -> Array:
    """Return every class's score. For a model with no known task, they are its first output."""
    if isinstance(answer, Classification):
        return answer.scores
    name, output = next(iter(answer.items()))
    if np.squeeze(output).ndim > 1:
        raise InputError(
            f"The output '{name}' is {list(output.shape)} for a sample, and not a score for each class.",
            "Say what the model is with --task or --output-name, or score its outputs with --metric file.py:function.",
        )
    return np.ravel(output)


class OneClass(Scorer):
    """Labels and answers are class numbers."""

    metrics = by_name(
        Metric(name="accuracy", description="accuracy", prepare=accuracy),
        Metric(name="f1", description="macro F1", prepare=macro_f1),
    )

    def __init__(self, examples: Sequence[Example], names: Sequence[str]) -> None:
        super().__init__(examples)
        self._names = names
        labels = [self._only_class(required_label(example)) for example in examples]
        numbers = match_classes(zip(labels, (example.place for example in examples), strict=True), names)
        self.labels = [numbers[str(label)] for label in labels]

    def _only_class(self, label: object) -> object:
        is_one_hot = isinstance(label, list) and label.count(1) == 1 and label.count(0) == len(self._names) - 1
        return label.index(1) if isinstance(label, list) and is_one_hot else label

    def read_answer(self, answer: Classification | Feed, example: Example) -> int | None:
        scores = class_scores(answer)
        return int(scores.argmax()) if np.isfinite(scores.max()) else None

    def describe(self, index: int, answer: int) -> str:
        return self._names[answer]


class SeveralClasses(Scorer):
    """Labels and answers are sets of class numbers, for a multi-label model."""

    metrics = by_name(
        Metric(name="f1", description="micro F1", prepare=micro_f1),
        Metric(name="accuracy", description="exact-match accuracy", prepare=accuracy),
    )

    def __init__(self, examples: Sequence[Example], names: Sequence[str]) -> None:
        super().__init__(examples)
        self._names = names
        members = [self._members(example.label) for example in examples]
        placed = [(member, example.place) for row, example in zip(members, examples, strict=True) for member in row]
        numbers = match_classes(placed, names)
        self.labels = [frozenset(numbers[str(member)] for member in row) for row in members]

    def _members(self, label: Any) -> list[Any]:
        """Read a list of classes, a cell with separators between them, or a 0 or 1 for every class."""
        if isinstance(label, str):
            with suppress(ValueError, RecursionError):
                label = json.loads(label)
        if isinstance(label, str):
            return [name for part in re.split(r"[,;|]", label) if (name := part.strip("[]'\" "))]
        if not isinstance(label, list):
            return [] if label is None else [label]
        is_multi_hot = label.count(0) + label.count(1) == len(label) == len(self._names)
        return np.flatnonzero(label).tolist() if is_multi_hot else label

    def read_answer(self, answer: Classification, example: Example) -> frozenset[int]:
        return frozenset(np.flatnonzero(answer.scores > _IS_PRESENT).tolist())

    def describe(self, index: int, answer: frozenset[int]) -> str:
        return ", ".join(self._names[number] for number in sorted(answer)) or "none"
