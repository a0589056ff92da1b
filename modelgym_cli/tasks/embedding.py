"""Gives one vector for each sample, and pools token vectors as sentence-transformers does where the model does not."""

from typing import Any

import numpy as np

from modelgym_cli.data.processor import read_settings
from modelgym_cli.data.sentence_config import pooling_config, pooling_modes, read_modules, read_text_settings
from modelgym_cli.errors import InputError, listing
from modelgym_cli.tasks.task import Batch, Task, TaskSetup
from modelgym_cli.tensors.feeds import Array, Feed

# Token vectors come before BERT's pooler_output, which sentence encoders leave untrained.
_USUAL_NAMES = ("sentence_embedding", "text_embeds", "image_embeds", "token_embeddings", "last_hidden_state")
_SAY_HOW = (
    "Add --processor with the sentence-transformers model that it came from, "
    "or say how: --pooling mean or --pooling cls, and --normalize for vectors of length 1."
)


class Embedding(Task):
    """The answer is a vector."""

    def __init__(self, setup: TaskSetup) -> None:
        ranks = [3] if setup.options.pooling else [2, 3]
        output = setup.output(ranks, _USUAL_NAMES, "token vectors" if setup.options.pooling else "embeddings")
        self._source = output.name
        self._normalize = setup.options.normalize
        self._modes: list[str] = []
        if setup.options.pooling:
            self._modes = [setup.options.pooling]
        elif len(output.axes) == 3:
            self._follow_modules(setup)
        self.output = "embedding" if self._modes else self._source

    def answers(self, batch: Batch) -> list[Array]:
        return list(self._vectors(batch))

    def record(self, answer: Array) -> dict[str, Any]:
        return {"embedding": answer}

    def arrays(self, batch: Batch) -> Feed:
        if self._modes:
            return {"embedding": self._vectors(batch)}
        return batch.outputs | {self._source: self._vectors(batch)}

    def _follow_modules(self, setup: TaskSetup) -> None:
        modules = read_modules(setup.processor)
        config = pooling_config(setup.processor)
        if config is None:
            raise InputError(
                f"'{self._source}' holds a vector for each token, and no modules.json says how to pool them.", _SAY_HOW
            )
        if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise InputError(
                f"The file stops at token vectors, and lacks the model's {listing(sorted(others))} module.",
                "Make a file that has it with: mgym export MODEL",
            )
        pooling = read_settings(config)
        if not pooling.get("include_prompt", True) and read_text_settings(setup.processor).prompt:
            raise InputError(
                "mgym does not implement include_prompt=false, which leaves the prompt's tokens out of the pooling.",
                "--pooling MODE pools every token, which gives other vectors than sentence-transformers does.",
            )
        self._modes = pooling_modes(pooling, _SAY_HOW)
        self._normalize |= "Normalize" in modules

    def _vectors(self, batch: Batch) -> Array:
        vectors = batch.outputs[self._source]
        if self._modes:
            texts = [tokens.astype(np.float32) for tokens in self._real_tokens(batch)]
            vectors = np.hstack([np.stack([_pool(mode, tokens) for tokens in texts]) for mode in self._modes])
        if self._normalize:
            vectors = vectors.astype(np.float32)
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
        return vectors

    def _real_tokens(self, batch: Batch) -> list[Array]:
        # Samples that came as arrays bring their own mask, and may be padded on either side.
        tokens = batch.outputs[self._source]
        for name, mask in batch.feed.items():
            if batch.lengths is None and "mask" in name.lower() and mask.shape == tokens.shape[:2]:
                return [row[is_real] for row, is_real in zip(tokens, mask != 0, strict=True)]
        return batch.unpadded(self._source)


def _pool(mode: str, tokens: Array) -> Any:
    """Return one vector for the real tokens of one text."""
    match mode:
        case "cls":
            return tokens[0]
        case "lasttoken":
            return tokens[-1]
        case "max":
            return tokens.max(axis=0)
        case "mean_sqrt_len_tokens":
            return tokens.sum(axis=0) / len(tokens) ** 0.5
        case "weightedmean":
            return np.average(tokens, axis=0, weights=np.arange(1, len(tokens) + 1, dtype=np.float32))
        case _:
            return tokens.mean(axis=0)
