"""Turns logits into probabilities, and class numbers into names."""

import numpy as np

from modelgym_cli.errors import InputError
from modelgym_cli.tasks.answers import Classification
from modelgym_cli.tensors.feeds import Array


def softmax(logits: Array) -> Array:
    """Return float32 probabilities that add up to 1 along the last axis."""
    logits = logits.astype(np.float32)
    with np.errstate(invalid="ignore"):  # The pipeline counts infinite logits, and warns of them once.
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: Array = powers / powers.sum(axis=-1, keepdims=True)
    return probabilities


def sigmoid(logits: Array) -> Array:
    """Return each logit's own float32 probability."""
    probabilities: Array = np.exp(-np.logaddexp(0, -logits.astype(np.float32)))
    return probabilities


def class_names(labels: tuple[str, ...] | None, classes: int) -> tuple[str, ...]:
    """Return a name for each class. A model with no labels gets the names that transformers gives it."""
    if labels is None:
        return tuple(f"LABEL_{number}" for number in range(classes))
    if len(labels) != classes:
        raise InputError(
            f"The model scores {classes} classes, but its config.json names {len(labels)}.",
            "That file belongs to another model. Give the right one with --processor.",
        )
    return labels


def classifications(scores: Array, labels: tuple[str, ...] | None) -> list[Classification]:
    """Return the best class of each row of scores."""
    names = class_names(labels, scores.shape[1])
    return [
        Classification(label=names[best], score=float(row[best]), class_id=best, scores=row)
        for row, best in zip(scores, scores.argmax(axis=1).tolist(), strict=True)
    ]
