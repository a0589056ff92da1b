"""Gives an image its most likely class, as transformers' pipeline does."""

from modelgym_cli.tasks.text_classification import TextClassification


class ImageClassification(TextClassification):
    """The answer is a `Classification`. Logits become scores by the same rules as a text's."""
