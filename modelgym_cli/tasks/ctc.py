"""Transcribes speech by greedy CTC decoding, as transformers' pipeline does without a language model."""

import itertools
from typing import Any

from modelgym_cli.data.processor import read_settings
from modelgym_cli.errors import InputError
from modelgym_cli.tasks.task import Batch, Task, TaskSetup


class Ctc(Task):
    """The answer is a string."""

    def __init__(self, setup: TaskSetup) -> None:
        self.output: str = setup.output([3], ["logits"], "token scores for each frame").name
        settings = read_settings(setup.processor.file("tokenizer_config.json"))
        vocabulary = read_settings(setup.processor.required("vocab.json", "A transcript"))
        # A multilingual model has a vocabulary for each language.
        if language := settings.get("target_lang"):
            vocabulary = vocabulary[language]
        self._tokens = {number: token for token, number in vocabulary.items()}
        for number, token in settings.get("added_tokens_decoder", {}).items():
            self._tokens.setdefault(int(number), token["content"])
        self._blank = _token(settings, "pad_token", "<pad>")
        self._delimiter = _token(settings, "word_delimiter_token", "|")
        self._is_lower_case = bool(settings.get("do_lower_case"))
        self._separator = " " if "Phoneme" in settings.get("tokenizer_class", "") else ""

    def answers(self, batch: Batch) -> list[str]:
        return [self._decode(frames) for frames in batch.outputs[self.output].argmax(axis=2).tolist()]

    def record(self, answer: str) -> dict[str, Any]:
        return {"text": answer}

    def _decode(self, frames: list[int]) -> str:
        if unknown := set(frames) - self._tokens.keys():
            raise InputError(
                f"The model gives token {max(unknown)}, which its vocab.json lacks.",
                "That file belongs to another model. Give the right one with --processor.",
            )
        tokens = [self._tokens[number] for number, _ in itertools.groupby(frames)]
        letters = [" " if token == self._delimiter else token for token in tokens if token != self._blank]
        text = self._separator.join(letters).strip()
        return text.lower() if self._is_lower_case else text


def _token(settings: dict[str, Any], key: str, default: str) -> str:
    token = settings.get(key) or default
    return str(token["content"] if isinstance(token, dict) else token)
