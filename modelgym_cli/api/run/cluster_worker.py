"""A worker's side of `run --ray`: loads the model from files that were sent to it, and answers bundles of windows."""

import logging
import logging.handlers
import queue
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelgym_cli.api.pipeline.results import Results
from modelgym_cli.api.run.portable_model import PortableModel
from modelgym_cli.data.sources import Kind
from modelgym_cli.errors import InputError, MgymError
from modelgym_cli.settings.tasks import TaskName
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.frozen import RemovedInputs
from modelgym_cli.tensors.signature import TensorSpec


@dataclass(frozen=True, kw_only=True)
class SampleFile:
    """An image or a recording on its way to a worker."""

    name: str
    content: bytes


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What the driver must know to read samples, and can learn only from a loaded model."""

    task: TaskName
    inputs: tuple[TensorSpec, ...]
    removed_inputs: RemovedInputs
    window_size: int
    truncation_note: str


@dataclass(frozen=True, kw_only=True)
class FinishedResults(Results):
    """Results that hold only what the output's writer will ask for, since `runs` has every pixel and token vector."""

    ready_answers: list[Any]
    ready_arrays: Feed
    is_not_finite: Array

    def answers(self) -> list[Any]:
        return self.ready_answers

    def arrays(self) -> Feed:
        return self.ready_arrays

    def not_finite(self) -> Array:
        return self.is_not_finite


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A worker's answer to a bundle of windows, or to None, which asks about the model."""

    content: list[FinishedResults] | ModelFacts | MgymError
    log: list[tuple[int, str]]
    """The level and the text of what the worker has logged since its last reply."""


class ClusterWorker:
    """Holds the model for as long as its process lives. Threads prepare windows at once, and take turns to run them."""

    def __init__(self, model: PortableModel, kind: Kind, output_suffix: str, log_level: int, folder: Path) -> None:
        self._records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logger = logging.getLogger("modelgym_cli")
        logger.setLevel(log_level)
        logger.addHandler(logging.handlers.QueueHandler(self._records))
        self._output_suffix = output_suffix
        self._turn = threading.Lock()
        self._folder = folder
        self._drivers_names = model.drivers_names(self._folder)
        self._load_error: MgymError | None = None
        try:
            self._pipeline = model.open_in(folder)
            self._feeder = self._pipeline.feeder(kind)
        except MgymError as error:
            self._load_error = error

    def __call__(self, bundle: Sequence[Sequence[Any]] | None) -> Reply:
        try:
            content = self._answer(bundle)
        except MgymError as error:
            content = type(error)(*(_renamed(text, self._drivers_names) for text in (error.message, error.hint)))
        with self._turn:
            records = [self._records.get() for _ in range(self._records.qsize())]
        log = [(record.levelno, _renamed(record.getMessage(), self._drivers_names)) for record in records]
        return Reply(content=content, log=log)

    def _answer(self, bundle: Sequence[Sequence[Any]] | None) -> Any:
        if self._load_error:
            raise self._load_error
        if bundle is not None:
            return [self._finished(self._run(samples)) for samples in bundle]
        return ModelFacts(
            task=self._pipeline.task,
            inputs=self._pipeline.inputs,
            removed_inputs=self._pipeline.removed_inputs,
            window_size=self._feeder.window_size,
            truncation_note=self._feeder.truncation_note,
        )

    def _run(self, samples: Sequence[Any]) -> Results:
        # Files are read from disk here too, since libsndfile knows some formats only by a file's suffix.
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            given = [_on_disk(sample, Path(folder, str(place))) for place, sample in enumerate(samples)]
            window = self._feeder.prepare(given)
        with self._turn:
            results = self._pipeline.run_window(self._feeder, window)
        problems = dict(results.problems)
        for place, problem in results.problems.items():
            if isinstance(samples[place], SampleFile):
                message = _renamed(problem.message, {str(given[place]): samples[place].name})
                problems[place] = InputError(message, problem.hint)
        return replace(results, problems=problems)

    def _finished(self, results: Results) -> FinishedResults:
        writes_arrays = self._output_suffix in (".npy", ".npz")
        arrays = results.arrays() if writes_arrays else {}
        if arrays and self._output_suffix == ".npy" and (name := results.task.output):
            arrays = {name: arrays[name]}
        return FinishedResults(
            task=results.task,
            size=results.size,
            runs=(),
            problems=results.problems,
            truncated=results.truncated,
            ready_answers=[] if writes_arrays else results.answers(),
            ready_arrays=arrays,
            is_not_finite=results.not_finite(),
        )


def _on_disk(sample: Any, stem: Path) -> Any:
    """Return the path to which a file was written, or any other sample as it is."""
    if not isinstance(sample, SampleFile):
        return sample
    path = stem.with_suffix(Path(sample.name).suffix)
    path.write_bytes(sample.content)
    return path


def _renamed(text: str, names: Mapping[str, str]) -> str:
    for here, there in names.items():
        text = text.replace(here, there)
    return text
