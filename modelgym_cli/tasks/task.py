"""What every task is given, and what it must do."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from modelgym_cli.data.processor import Processor
from modelgym_cli.errors import InputError, choices_hint, listing
from modelgym_cli.settings.tasks import AnswerOptions
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature, TensorSpec

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One run of the model. Every array has one row for each sample."""

    feed: Feed
    outputs: Feed
    samples: Sequence[Any] = ()
    """Each sample's context: a `PreparedImage`, or a `SpannedText` for a task that `needs_spans`. Else it is empty."""
    lengths: Array | None = None
    """The real tokens in each row, for texts."""
    per_token: frozenset[str] = frozenset()
    """The outputs whose second axis counts those tokens. They hold 0 under the padding."""

    @property
    def size(self) -> int:
        """The number of samples."""
        return len(next(iter(self.outputs.values())))

    def unpadded(self, name: str) -> list[Array]:
        """Return each sample's part of an output, cut to the sample's own tokens."""
        if self.lengths is None or name not in self.per_token:
            return list(self.outputs[name])
        return [row[:length] for row, length in zip(self.outputs[name], self.lengths, strict=True)]


@dataclass(frozen=True, kw_only=True)
class TaskSetup:
    """What a task may know of its model."""

    signature: Signature
    processor: Processor
    options: AnswerOptions

    def config(self, without_it: str) -> dict[str, Any]:
        """Return the model's config.json. If there is none, warn of what follows `without_it`."""
        config = self.processor.config()
        if not config:
            _log.warning("The model has no config.json, so %s. Export it again, or add --processor.", without_it)
        return config

    def output(self, ranks: Sequence[int], usual_names: Sequence[str], what: str) -> TensorSpec:
        """Return the output that holds `what`: the one asked for, one with a usual name, or the only one that fits."""
        outputs = self.signature.outputs
        if self.options.output_name is not None:
            outputs = (self.asked_output(self.options.output_name),)
        fitting = {spec.name: spec for spec in outputs if spec.shape is None or len(spec.axes) in ranks}
        for name in usual_names:
            if name in fitting:
                return fitting[name]
        if len(fitting) == 1:
            return next(iter(fitting.values()))
        if fitting:
            raise InputError(f"Several outputs could hold {what}: {listing(fitting)}.", "Pick one with --output-name.")
        shapes = listing(f"{spec.name} {spec.shape_text()}" for spec in outputs)
        raise InputError(f"No output has the shape of {what}: {shapes}.", "Give another --task, such as raw.")

    def asked_output(self, name: str) -> TensorSpec:
        """Return the output of this name."""
        outputs = {spec.name: spec for spec in self.signature.outputs}
        if name not in outputs:
            raise InputError(f"The model has no output '{name}'.", choices_hint(name, outputs, "Outputs"))
        return outputs[name]


class Task(ABC):
    """Turns the outputs of a batch into one answer for each sample."""

    needs_spans: ClassVar[bool] = False
    """Whether it needs each token's place in its text, which makes tokenizing slower."""
    output: str | None = None
    """The one of `arrays` that the answers come from, if there is only one."""
    letterboxes = False
    """Whether images get YOLO's preprocessing where the model has no processor."""
    labels: tuple[str, ...] | None = None
    """The names of the model's classes, by number, if it has any."""

    @abstractmethod
    def __init__(self, setup: TaskSetup) -> None:
        """Refuse a model whose outputs do not suit the task."""

    @abstractmethod
    def answers(self, batch: Batch) -> Sequence[Any]:
        """Return the answers, in the order of the batch's rows."""

    @abstractmethod
    def record(self, answer: Any) -> dict[str, Any]:
        """Return an answer as a line of JSON or a row of Parquet holds it. Values may be arrays."""

    def arrays(self, batch: Batch) -> Feed:
        """Return what .npy and .npz files hold of the batch."""
        return batch.outputs
