"""Gives the outputs of any model as they are."""

from typing import Any

from modelgym_cli.tasks.task import Batch, Task, TaskSetup
from modelgym_cli.tensors.feeds import Feed


class Raw(Task):
    """The answer is a dict of arrays by output name, without the batch axis and without a text's padding."""

    def __init__(self, setup: TaskSetup) -> None:
        asked = setup.options.output_name
        outputs = setup.signature.outputs if asked is None else [setup.asked_output(asked)]
        self.output = asked
        self._names = [spec.name for spec in outputs]

    def answers(self, batch: Batch) -> list[Feed]:
        answers: list[Feed] = [{} for _ in range(batch.size)]
        for name in self._names:
            for answer, row in zip(answers, batch.unpadded(name), strict=True):
                answer[name] = row
        return answers

    def record(self, answer: Feed) -> dict[str, Any]:
        # A model's own names must not replace the keys that say which sample a record is of.
        return {f"output_{name}" if name in ("index", "file", "error") else name: row for name, row in answer.items()}
