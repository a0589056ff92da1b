"""Finds the entities in a text, as transformers' pipeline does with `aggregation_strategy="simple"`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from modelgym_cli.data.text import SpannedText
from modelgym_cli.errors import InputError
from modelgym_cli.tasks.answers import Entity
from modelgym_cli.tasks.scores import class_names, softmax
from modelgym_cli.tasks.task import Batch, Task, TaskSetup
from modelgym_cli.tensors.feeds import Array

_OUTSIDE = "O"


class TokenClassification(Task):
    """The answer is a list of `Entity`."""

    needs_spans = True

    def __init__(self, setup: TaskSetup) -> None:
        self.output: str = setup.output([3], ["logits"], "class scores for each token").name
        # Without the labels' names there is no telling which class is outside any entity.
        setup.processor.required("config.json", "Finding entities", ", or export it again")
        self.labels = setup.processor.labels()

    def answers(self, batch: Batch) -> list[list[Entity]]:
        if not batch.samples:
            raise InputError(
                "Entities are spans of a text, and these samples are arrays.", "Give texts, or --task raw."
            )
        scores = softmax(batch.outputs[self.output])
        names = class_names(self.labels, scores.shape[2])
        return [_entities(text, row, names) for text, row in zip(batch.samples, scores, strict=True)]

    def record(self, answer: list[Entity]) -> dict[str, Any]:
        return {"entities": [asdict(entity) for entity in answer]}


def _entities(text: SpannedText, scores: Array, names: Sequence[str]) -> list[Entity]:
    tags = [names[best] for best in scores.argmax(axis=1).tolist()]
    best_scores = scores.max(axis=1)
    entities = []
    for label, tokens in _groups({token: tags[token] for token in text.spans}):
        if label != _OUTSIDE:
            start, end = text.spans[tokens[0]][0], text.spans[tokens[-1]][1]
            score = float(best_scores[tokens].mean())
            entities.append(Entity(label=label, score=score, start=start, end=end, text=text.text[start:end]))
    return entities


def _groups(tags: dict[int, str]) -> Iterator[tuple[str, list[int]]]:
    """Yield each run of tokens that share a label. A tag that starts with B- begins a new run."""
    current = ""
    tokens: list[int] = []
    for token, tag in tags.items():
        label = tag[2:] if tag.startswith(("B-", "I-")) else tag
        if tokens and (label != current or tag.startswith("B-")):
            yield current, tokens
            tokens = []
        current = label
        tokens.append(token)
    if tokens:
        yield current, tokens
