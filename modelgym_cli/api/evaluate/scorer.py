"""What eval needs from each task."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from modelgym_cli.api.pipeline.pipeline import Pipeline
from modelgym_cli.data.labelled.sets import Example
from modelgym_cli.errors import InputError
from modelgym_cli.metrics.quality.metric import Metric
from modelgym_cli.progress import task


class Scorer(ABC):
    """Holds labelled data for one task, and puts a model's answers in the form that the task's metrics take."""

    metrics: Mapping[str, Metric]
    """The metrics that suit, by name. The first is the task's own."""
    labels: Sequence[Any]
    """Each sample's label, in the form that the metrics take."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples

    def answers(self, model: Pipeline, title: str) -> list[Any]:
        """Run the model on every sample. An answer is None where its outputs were not finite."""
        samples = [example.sample for example in self.examples]
        answers: list[Any] = []
        with (
            task(title, len(samples)) as advance,
            closing(model.results(samples, model.kind_of(samples[0]))) as windows,
        ):
            for window in windows:
                for answer, is_not_finite in zip(window.answers(), window.not_finite(), strict=True):
                    example = self.examples[len(answers)]
                    if isinstance(answer, InputError):
                        place = "" if example.place in answer.message else f"{example.place}: "
                        raise InputError(place + answer.message, answer.hint)
                    answers.append(None if is_not_finite else self.read_answer(answer, example))
                advance(window.size)
        return answers

    def read_answer(self, answer: Any, example: Example) -> Any:
        """Return one of the pipeline's answers in the form that the metrics take."""
        return answer

    def differ(self, index: int, source: Any, candidate: Any) -> bool:
        """Return whether two answers for this sample differ in a way that matters."""
        return bool(source != candidate)

    @abstractmethod
    def describe(self, index: int, answer: Any) -> str:
        """Write an answer for this sample in a few words."""

    def describe_label(self, index: int) -> str:
        """Write this sample's label in a few words."""
        return self.describe(index, self.labels[index])


def answering(model: Pipeline, samples: Iterable[Any], count: int, title: str) -> Iterator[Any]:
    """Yield the model's answers to `count` samples, and report the progress."""
    with task(title, count) as advance:
        for answer in model.stream(samples):
            yield answer
            advance(1)


def by_name(*metrics: Metric) -> dict[str, Metric]:
    """Return a table of metrics, in their order."""
    return {metric.name: metric for metric in metrics}


def required_label(example: Example) -> Any:
    """Return a label that must not be blank."""
    if example.label is None:
        raise InputError(f"{example.place} has no label.", "Label it, or remove it.")
    return example.label


def numeric_label(example: Example) -> float:
    """Return a label that must be a number. A decimal comma is read as a point."""
    label = required_label(example)
    try:
        value = float(label.replace(",", ".") if isinstance(label, str) else label)
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        raise InputError(
            f"{example.place}: the label '{label}' is not a number.",
            "This model gives scores, so label each sample with a number that is higher for a better match.",
        )
    return value
