"""Gives a text, or a pair of texts, its most likely class, as transformers' pipeline does."""

from typing import Any

from modelgym_cli.tasks.answers import Classification
from modelgym_cli.tasks.scores import classifications, sigmoid, softmax
from modelgym_cli.tasks.task import Batch, Task, TaskSetup


class TextClassification(Task):
    """The answer is a `Classification`."""

    def __init__(self, setup: TaskSetup) -> None:
        self.output: str = setup.output([2], ["logits"], "a score for each class").name
        self._problem_type = setup.config("classes are known only by number").get("problem_type")
        self.labels = setup.processor.labels()

    def answers(self, batch: Batch) -> list[Classification]:
        logits = batch.outputs[self.output]
        if self._problem_type == "regression":
            return classifications(logits, self.labels)
        if self._problem_type == "multi_label_classification" or logits.shape[1] == 1:
            return classifications(sigmoid(logits), self.labels)
        return classifications(softmax(logits), self.labels)

    def record(self, answer: Classification) -> dict[str, Any]:
        record: dict[str, Any] = {"label": answer.label, "score": answer.score}
        if self._problem_type == "multi_label_classification":
            # Several labels can hold at once, so the best alone would not be the answer.
            record["scores"] = answer.scores
        return record
