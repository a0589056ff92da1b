"""`Pipeline`: texts, images or recordings in, and answers out."""

import itertools
import logging
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from modelgym_cli.api.pipeline.arrays import ArrayFeeder
from modelgym_cli.api.pipeline.feeder import Feeder, Window
from modelgym_cli.api.pipeline.images import ImageFeeder
from modelgym_cli.api.pipeline.model import LoadedModel, load_model
from modelgym_cli.api.pipeline.overlap import overlapped
from modelgym_cli.api.pipeline.recordings import RecordingFeeder
from modelgym_cli.api.pipeline.results import Results
from modelgym_cli.api.pipeline.texts import TextFeeder
from modelgym_cli.api.pipeline.windows import windows_of, with_warnings
from modelgym_cli.compat.python import Self
from modelgym_cli.data.sources import Kind
from modelgym_cli.data.text import takes_tokens
from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.settings.data import DataOptions
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.settings.tasks import AnswerOptions, TaskName, task_named
from modelgym_cli.tasks.registry import TASKS, detect_task
from modelgym_cli.tasks.task import TaskSetup
from modelgym_cli.tensors.frozen import RemovedInputs
from modelgym_cli.tensors.runner import Runner

_log = logging.getLogger(__name__)


class Pipeline:
    """Gives a model's answers for texts, pairs, images, recordings or arrays, with neither PyTorch nor transformers.

    Preparing samples and running the model overlap, on threads of their own. Answers keep the samples' order.

    Attributes:
        task: What the answers are, such as 'embedding' or 'text-classification'.
        inputs: The name, type and shape of each of the model's inputs.
        labels: The names of the model's classes, by number, or None.
        truncated: How many samples were too long and were cut, since the pipeline was opened.
        warns_of_truncation: Whether a call that cuts samples logs a warning, as it does unless you set this.
    """

    def __init__(
        self,
        model: StrPath | Runner | LoadedModel,
        *,
        task: str | None = None,
        processor: StrPath | None = None,
        source: StrPath | None = None,
        max_tokens: int | None = None,
        batch_size: int | None = None,
        output_name: str | None = None,
        pooling: str | None = None,
        normalize: bool = False,
        threshold: float | None = None,
        iou: float | None = None,
        mean: tuple[float, ...] | None = None,
        std: tuple[float, ...] | None = None,
        engine_options: EngineOptions | None = None,
    ) -> None:
        """Load a model and its processor.

        Args:
            model: An engine, an ONNX file, which ONNX Runtime runs, or any `Runner`, which stays yours to close.
                A `LoadedModel` is for mgym's commands.
            task: What to answer, for a file that does not say. 'raw' gives any model's outputs.
            processor: The tokenizer or processor, as a folder or a Hub id. By default it is the one beside the model.
            source: The ONNX file that `model` was made from, whose processor and task then stand for its own.
            max_tokens: Where to cut texts. By default it is where the model's library does, or the engine's limit.
            batch_size: The most samples in one run. A packed engine ignores it.
            output_name: The output to use, of a model that has several.
            pooling: How to make an embedding of token vectors, such as 'mean' or 'cls'.
            normalize: Scale embeddings to length 1.
            threshold: The lowest score of a detection that is kept.
            iou: The overlap above which NMS drops the worse of two detections of one class.
            mean: What is subtracted from the pixels of an image with no processor.
            std: What those pixels are then divided by.
            engine_options: The SDK, the GPU and the plugins with which to load an engine.
        """
        for flag, number in (("--batch-size", batch_size), ("--seq-len", max_tokens)):
            if number is not None and number < 1:
                raise InputError(f"{flag} is {number}.", "Give 1 or more.")
        options = AnswerOptions(
            output_name=output_name, pooling=pooling, normalize=normalize, threshold=threshold, iou=iou
        )
        asked = task_named(task) if task else TaskName.EMBEDDING if pooling else None
        data_options = DataOptions(processor=os.fspath(processor) if processor else None, mean=mean, std=std)
        self._max_tokens = max_tokens
        self._batch_size = batch_size
        self._feeders: dict[Kind, Feeder] = {}
        self._is_closed = False
        self.truncated = 0
        self.warns_of_truncation = True
        with ExitStack() as cleanup:
            self._model = loaded = load_model(
                Path(model) if isinstance(model, str | os.PathLike) else model,
                Path(source) if source else None,
                data_options.processor,
                engine_options or EngineOptions(),
                cleanup,
            )
            self._data_options = loaded.with_build_statistics(data_options)
            self.task = asked or detect_task(loaded.recorded_task, loaded.signature, loaded.processor)
            if self.task is TaskName.RAW and not asked:
                _log.info("%s", _why_raw(loaded.recorded_task))
            options.check_used_by(self.task)
            self._task = TASKS[self.task](
                TaskSetup(signature=loaded.signature, processor=loaded.processor, options=options)
            )
            self.inputs = loaded.signature.inputs
            self.labels = self._task.labels
            self._kind = self._kind_of_samples()
            self._cleanup = cleanup.pop_all()

    @property
    def max_tokens(self) -> int | None:
        """The length at which texts are cut, or None for a model that takes no text."""
        feeder = self.feeder(self._kind) if self._kind is Kind.TEXT else None
        return feeder.max_tokens if isinstance(feeder, TextFeeder) else None

    @property
    def removed_inputs(self) -> RemovedInputs:
        """The inputs that were frozen when the engine was built. It is for mgym's commands, and may change."""
        manifest = self._model.manifest
        return RemovedInputs.frozen_at(manifest.edits.freeze if manifest else {})

    def __call__(self, samples: Any) -> Any:
        """Return a list of answers, or for embeddings an array with a row for each sample.

        Args:
            samples: Any iterable of samples. One text, path, image or dict by itself gives its one answer.
        """
        if self._is_one_sample(samples):
            return self([samples])[0]
        answers = list(self.stream(samples))
        return np.array(answers) if self.task is TaskName.EMBEDDING else answers

    def stream(self, samples: Iterable[Any], *, keep_going: bool = False) -> Iterator[Any]:
        """Yield the answers one by one, in constant memory. It reads up to a few thousand samples ahead.

        Args:
            samples: Texts or pairs; images as paths, bytes, Pillow images or arrays; recordings as paths or waveforms;
                or for any model, dicts of its inputs without the batch axis.
            keep_going: Yield a bad sample's `InputError` in its answer's place, instead of raising it.
        """
        remaining = iter([samples] if self._is_one_sample(samples) else samples)
        first = list(itertools.islice(remaining, 1))
        if not first:
            return
        with closing(self.results(itertools.chain(first, remaining), self.kind_of(first[0]))) as windows:
            answers = itertools.chain.from_iterable(window.answers() for window in windows)
            for index, answer in enumerate(answers):
                if isinstance(answer, InputError) and not keep_going:
                    raise InputError(f"Sample {index}: {answer.message}", answer.hint)
                yield answer

    def results(self, samples: Iterable[Any], kind: Kind) -> Generator[Results, None, None]:
        """Load the processor, and return a stream of each window's results. It is for mgym's commands, and may change.

        Args:
            samples: Samples of one kind. An `InputError` stands for one that could not be read.
            kind: What they are.
        """
        if self._is_closed:
            raise InputError("The pipeline is closed.", "Use it inside its `with` block, or load it again.")
        return self._results(samples, self.feeder(kind))

    def kind_of(self, sample: Any) -> Kind:
        """Return the `kind` to give `results` for samples like this one. It too is for mgym's commands.

        Args:
            sample: The first of the samples. Of arrays, only one of uint8 is an image's pixels.
        """
        if isinstance(sample, Mapping):
            return Kind.ARRAYS
        if isinstance(sample, np.ndarray) and self._kind is not Kind.AUDIO:
            return Kind.IMAGES if self._kind is Kind.IMAGES and sample.dtype == np.uint8 else Kind.ARRAYS
        return self._kind

    def feeder(self, kind: Kind) -> Feeder:
        """Load the processor, and return what prepares windows of samples. It too is for mgym's commands.

        Args:
            kind: What the samples are.
        """
        if kind not in self._feeders:
            self._feeders[kind] = self._new_feeder(kind)
        return self._feeders[kind]

    def run_window(self, feeder: Feeder, window: Window) -> Results:
        """Run the model on one window. It too is for mgym's commands.

        Args:
            feeder: The feeder that prepared it.
            window: The prepared samples.
        """
        runs, problems = [], window.problems
        try:
            runs = [(part.positions, feeder.run(part)) for part in window.parts]
        except InputError as error:
            # A sample that ran alone is to blame, as a recording is that is too short for the model.
            if window.size > 1:
                raise
            problems = {0: InputError(error.message, error.hint)}
        return Results(task=self._task, size=window.size, runs=runs, problems=problems, truncated=window.truncated)

    def close(self) -> None:
        """Free the engine and the threads. Answers already returned stay valid."""
        self._is_closed = True
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _results(self, samples: Iterable[Any], feeder: Feeder) -> Generator[Results, None, None]:
        prepared = overlapped(feeder.prepare, windows_of(samples, feeder.window_size), feeder.workers)
        with closing(prepared), closing(overlapped(partial(self.run_window, feeder), prepared)) as finished:
            for results in with_warnings(finished, feeder.truncation_note if self.warns_of_truncation else None):
                self.truncated += results.truncated
                yield results

    def _new_feeder(self, kind: Kind) -> Feeder:
        media = (Kind.TEXT, Kind.IMAGES, Kind.AUDIO)
        if kind in media and self._kind in media and kind is not self._kind:
            raise InputError(
                f"The samples are {kind}, and this model takes {self._kind}.",
                f"Give it {self._kind}, or its inputs as a .npz file.",
            )
        if kind is Kind.TEXT:
            return TextFeeder(self._model, self.task, batch_size=self._batch_size, max_tokens=self._max_tokens)
        if kind is Kind.IMAGES:
            return ImageFeeder(
                self._model, self._data_options, self._batch_size, self._cleanup, letterbox=self._task.letterboxes
            )
        if kind is Kind.AUDIO:
            return RecordingFeeder(self._model, joins_pieces=self.task is TaskName.CTC)
        return ArrayFeeder(self._model, self._batch_size)

    def _kind_of_samples(self) -> Kind:
        """Return what the model is made to take."""
        signature = self._model.signature
        if self.task is TaskName.CTC:
            return Kind.AUDIO
        if takes_tokens(signature):
            return Kind.TEXT
        if "sampling_rate" in self._model.processor.feature_settings():
            return Kind.AUDIO
        return Kind.IMAGES if any(len(spec.axes) == 4 for spec in signature.inputs) else Kind.ARRAYS

    def _is_one_sample(self, given: Any) -> bool:
        if isinstance(given, np.ndarray):
            is_image = self._kind is Kind.IMAGES and (given.ndim == 2 or given.shape[2:] in ((1,), (3,), (4,)))
            return is_image or (self._kind is Kind.AUDIO and given.ndim == 1 and given.dtype.kind == "f")
        return isinstance(given, str | bytes | Mapping) or not hasattr(given, "__iter__")


def _why_raw(recorded_task: str | None) -> str:
    if recorded_task:
        return f"A model that was exported for {recorded_task} gives raw outputs, and not answers."
    return "Nothing says what the model is for, so it gives raw outputs. --task gives answers."
