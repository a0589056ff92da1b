"""Scores taggers by whole entities: the type and both ends must be right."""

from collections.abc import Sequence

from modelgym_cli.api.evaluate.scorer import Scorer, by_name
from modelgym_cli.data.labelled.entities import Span, has_word_tags, on_whole_words, read_entities
from modelgym_cli.data.labelled.sets import Example
from modelgym_cli.errors import InputError
from modelgym_cli.metrics.quality.classes import accuracy, micro_f1
from modelgym_cli.metrics.quality.metric import Metric
from modelgym_cli.tasks.answers import Entity


class Entities(Scorer):
    """Labels and answers are sets of (type, start, end)."""

    metrics = by_name(
        Metric(name="f1", description="entity F1", prepare=micro_f1),
        Metric(name="accuracy", description="exact-match accuracy", prepare=accuracy),
    )

    def __init__(self, examples: Sequence[Example], tags: Sequence[str]) -> None:
        super().__init__(examples)
        if not all(isinstance(example.sample, str) for example in examples):
            raise InputError(
                "Entities are spans of one text, and the data has arrays or pairs.",
                "Give texts with their tags, or score the outputs with --task raw --metric file.py:function.",
            )
        self.labels = read_entities(examples, tags)
        self._is_by_word = any(map(has_word_tags, examples))

    def read_answer(self, answer: Sequence[Entity], example: Example) -> frozenset[Span]:
        text = str(example.sample)
        spans = []
        for entity in answer:
            # Some tokenizers count the space before a word as part of it.
            inner = text[entity.start : entity.end]
            spans.append(Span(entity.label, entity.end - len(inner.lstrip()), entity.end))
        return frozenset(on_whole_words(spans, text) if self._is_by_word else spans)

    def describe(self, index: int, answer: frozenset[Span]) -> str:
        text = str(self.examples[index].sample)
        in_order = sorted(answer, key=lambda span: span.start)
        return ", ".join(f"{text[span.start : span.end]} ({span.label})" for span in in_order) or "none"
