"""Scores a pair of a query and a passage, as sentence-transformers' CrossEncoder does."""

from collections.abc import Mapping
from typing import Any

from modelgym_cli.errors import InputError
from modelgym_cli.tasks.scores import sigmoid
from modelgym_cli.tasks.task import Batch, Task, TaskSetup


class Reranking(Task):
    """The answer is a float, which is higher for a better match."""

    def __init__(self, setup: TaskSetup) -> None:
        self.output: str = setup.output([1, 2], ["logits"], "a score for each pair").name
        self._activation = _activation(setup.config("each score is the sigmoid of the logit"))
        if self._activation not in ("Identity", "Sigmoid"):
            raise InputError(
                f"mgym does not implement this reranker's activation, {self._activation}.",
                "--task raw gives its logits.",
            )

    def answers(self, batch: Batch) -> list[float]:
        logits = batch.outputs[self.output]
        if logits.size != len(logits):
            raise InputError(
                f"A reranker gives one score for each pair, and this model gives {logits.shape[1]}.",
                "Use --task text-classification.",
            )
        scores = sigmoid(logits) if self._activation == "Sigmoid" else logits
        return list(scores.ravel().tolist())

    def record(self, answer: float) -> dict[str, Any]:
        return {"score": answer}


def _activation(config: Mapping[str, Any]) -> str:
    """Return the name of the torch.nn class that the checkpoint applies to its logit."""
    stated = config.get("sentence_transformers", {}).get("activation_fn")
    stated = stated or config.get("sbert_ce_default_activation_function")
    default = "Identity" if config.get("problem_type") == "regression" else "Sigmoid"
    return str(stated or default).rpartition(".")[2]
