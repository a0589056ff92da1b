"""What each kind of sample must do to become runs of a model.

Samples travel in windows. A window is prepared as a whole, and may need several runs, in any order.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from modelgym_cli.errors import InputError
from modelgym_cli.tasks.task import Batch
from modelgym_cli.tensors.feeds import Array, Feed, cast_feed
from modelgym_cli.tensors.runner import Runner

Prepared = TypeVar("Prepared")


@dataclass(frozen=True, kw_only=True)
class Part:
    """The inputs of one run. Rows after those of `positions` only fill the batch."""

    positions: Array
    """Each sample's place in its window."""
    feed: Feed
    samples: Sequence[Any] = ()
    lengths: Array | None = None


@dataclass(frozen=True, kw_only=True)
class Window:
    """Consecutive samples, ready to run."""

    size: int
    parts: Sequence[Part]
    problems: dict[int, InputError] = field(default_factory=dict)
    """Why a sample is in no part, by its place."""
    truncated: int = 0


class Feeder(ABC):
    """Prepares samples of one kind, and runs them. Several threads call `prepare` at once, and one calls `run`."""

    window_size: int
    workers = 2
    """How many windows are prepared at once."""
    truncation_note = ""
    """What a sample that is too long is cut to, and how to keep more."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @abstractmethod
    def prepare(self, samples: Sequence[Any]) -> Window:
        """Turn samples into runs. An `InputError` in a sample's place stands for one that could not be read."""

    def run(self, part: Part) -> Batch:
        """Run one part, and drop the rows that only filled its batch."""
        count = len(part.positions)
        feed = {name: array[:count] for name, array in part.feed.items()}
        return Batch(feed=feed, outputs=self._outputs(part.feed, count), samples=part.samples)

    def _outputs(self, feed: Feed, count: int) -> Feed:
        """Return the first `count` rows of each output."""
        rows = len(next(iter(feed.values())))
        outputs = {}
        for name, array in self._runner.run(cast_feed(feed, self._runner.inputs)).items():
            if array.shape[:1] == (rows,):
                outputs[name] = array[:count]
            elif rows == 1:
                outputs[name] = array[None]
            else:
                raise InputError(
                    f"The output '{name}' is {list(array.shape)} for {rows} samples, so it has no row for each.",
                    "Run them one at a time, with --batch-size 1.",
                )
        return outputs


def attempt(prepare: Callable[[Any], Prepared], sample: Any) -> Prepared | InputError:
    """Return the prepared sample, or why it is bad."""
    if isinstance(sample, InputError):
        return sample
    try:
        return prepare(sample)
    except InputError as error:
        # A copy, since the traceback would keep the sample's data alive.
        return InputError(error.message, error.hint)


def split_problems(attempts: Sequence[Prepared | InputError]) -> tuple[Array, list[Prepared], dict[int, InputError]]:
    """Return the places of the good samples, those samples, and the problems of the others by place."""
    problems = {place: item for place, item in enumerate(attempts) if isinstance(item, InputError)}
    good = [item for item in attempts if not isinstance(item, InputError)]
    return np.delete(np.arange(len(attempts)), list(problems)), good, problems
