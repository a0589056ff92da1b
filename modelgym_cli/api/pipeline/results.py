"""Puts the runs of a window back into the order of its samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelgym_cli.errors import InputError
from modelgym_cli.tasks.task import Batch, Task
from modelgym_cli.tensors.feeds import Array, Feed


@dataclass(frozen=True, kw_only=True)
class Results:
    """What the model gave for a window of samples."""

    task: Task
    size: int
    runs: Sequence[tuple[Array, Batch]]
    """Each run, after the places of its samples."""
    problems: dict[int, InputError]
    """Why a sample has no result, by its place."""
    truncated: int

    def answers(self) -> list[Any]:
        """Return each sample's answer, or its `InputError`."""
        answers: list[Any] = [self.problems.get(place) for place in range(self.size)]
        for positions, batch in self.runs:
            for place, answer in zip(positions.tolist(), self.task.answers(batch), strict=True):
                answers[place] = answer
        return answers

    def arrays(self) -> Feed:
        """Return the outputs with a row for each sample. They are empty if no sample ran."""
        by_run = [(positions, self.task.arrays(batch)) for positions, batch in self.runs]
        if len(by_run) == 1 and np.array_equal(by_run[0][0], np.arange(self.size)):
            return by_run[0][1]
        names = by_run[0][1] if by_run else ()
        return {name: self._gathered([(positions, arrays[name]) for positions, arrays in by_run]) for name in names}

    def not_finite(self) -> Array:
        """Return for each sample whether an output holds NaN or +infinity. Models rule a class out with -infinity."""
        found = np.zeros(self.size, bool)
        for positions, batch in self.runs:
            for array in batch.outputs.values():
                if array.dtype.kind == "f":
                    found[positions] |= ~(array < np.inf).all(axis=tuple(range(1, array.ndim)))
        return found

    def _gathered(self, pieces: Sequence[tuple[Array, Array]]) -> Array:
        """Join rows that may differ in size, with zeros after the smaller ones."""
        widest = [max(sizes) for sizes in zip(*(array.shape[1:] for _, array in pieces), strict=True)]
        whole = np.zeros((self.size, *widest), pieces[0][1].dtype)
        for positions, array in pieces:
            region: tuple[Any, ...] = (positions, *map(slice, array.shape[1:]))
            whole[region] = array
        whole[list(self.problems)] = missing_value(whole.dtype)
        return whole


def missing_value(dtype: np.dtype[Any]) -> float:
    """Return what an array holds for a sample that has no result."""
    return np.nan if dtype.kind == "f" else 0
