"""Scores answers that need no matching with their labels: transcripts, and raw outputs for a user's own metric."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelgym_cli.api.evaluate.scorer import Scorer, by_name
from modelgym_cli.data.labelled.sets import Example
from modelgym_cli.metrics.quality.metric import Metric
from modelgym_cli.metrics.quality.words import word_error_rate
from modelgym_cli.tensors.feeds import Array, Feed

# Nearly every value changes a little. An output whose relative L2 error is over this is listed.
_NOTABLE_ERROR = 0.01


class Transcripts(Scorer):
    """Labels and answers are texts."""

    metrics = by_name(Metric(name="wer", description="word error rate", prepare=word_error_rate, lower_is_better=True))

    def __init__(self, examples: Sequence[Example]) -> None:
        super().__init__(examples)
        self.labels = ["" if example.label is None else str(example.label) for example in examples]

    def describe(self, index: int, answer: str) -> str:
        return answer


class Outputs(Scorer):
    """Labels are as the data has them. An answer is the model's one output, or its outputs by name."""

    metrics = by_name()

    def __init__(self, examples: Sequence[Example]) -> None:
        super().__init__(examples)
        self.labels = [example.label for example in examples]

    def read_answer(self, answer: Array | Feed, example: Example) -> Array | Feed:
        return next(iter(answer.values())) if isinstance(answer, dict) and len(answer) == 1 else answer

    def differ(self, index: int, source: Array | Feed, candidate: Array | Feed) -> bool:
        wanted, given = _flat(source), _flat(candidate)
        if wanted.shape != given.shape:
            return True
        return bool(np.linalg.norm(wanted - given) > _NOTABLE_ERROR * np.linalg.norm(wanted))

    def describe(self, index: int, answer: Any) -> str:
        return np.array2string(_flat(answer), precision=3, threshold=6)

    def describe_label(self, index: int) -> str:
        return str(self.labels[index])


def _flat(answer: Array | Feed) -> Array:
    arrays = answer.values() if isinstance(answer, dict) else [answer]
    return np.concatenate([np.ravel(array).astype(np.float64) for array in arrays])
