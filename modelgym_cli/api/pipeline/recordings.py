"""Feeds recordings to a model one at a time, and a long one in overlapping pieces where the task can join them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modelgym_cli.api.pipeline.feeder import Feeder, Part, Window, attempt, split_problems
from modelgym_cli.api.pipeline.model import LoadedModel
from modelgym_cli.data.audio import AudioEncoder, read_audio
from modelgym_cli.errors import InputError
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tasks.task import Batch
from modelgym_cli.tensors.batching import ONE_ROW, fill_batch
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import AxisLimit

# Attention's memory grows with the square of the length, so even a model with no limit gets pieces of this length.
_SECONDS_IN_A_PIECE = 30
# This share at each end of a piece is only context, as in transformers' pipeline.
_CONTEXT_SHARE = 1 / 6
_NO_LIMIT = 2**31 - 1


class _Piece(NamedTuple):
    """A stretch of a recording, and the part of it whose frames are kept. All count the recording's samples."""

    start: int
    end: int
    keep_from: int
    keep_to: int


class RecordingFeeder(Feeder):
    """Takes paths, and mono waveforms at the model's own sampling rate."""

    window_size = 1

    def __init__(self, model: LoadedModel, *, joins_pieces: bool) -> None:
        """With `joins_pieces`, the outputs count frames, so those of a long recording can be put end to end."""
        super().__init__(model.runner)
        self._rows = model.rows(1, 1) or ONE_ROW
        self._encoder = encoder = AudioEncoder(model.signature, model.processor, _ranges(model))
        self._joins_pieces = joins_pieces
        self._longest = encoder.longest or _NO_LIMIT
        if joins_pieces:
            self._longest = min(self._longest, max(encoder.shortest, _SECONDS_IN_A_PIECE * encoder.rate))
        self.truncation_note = f"{self._longest / encoder.rate:.3g} s. Split them, or make the model take more."
        self._samples_in_a_frame = int(np.prod(model.processor.config().get("conv_stride") or 1))

    def prepare(self, samples: Sequence[Any]) -> Window:
        positions, recordings, problems = split_problems([attempt(self._waveform, sample) for sample in samples])
        parts = [Part(positions=positions, feed={}, samples=[recording]) for recording in recordings]
        truncated = 0 if self._joins_pieces else sum(len(recording) > self._longest for recording in recordings)
        return Window(size=len(samples), parts=parts, problems=problems, truncated=truncated)

    def run(self, part: Part) -> Batch:
        [recording] = part.samples
        if not self._joins_pieces:
            return Batch(feed={}, outputs=self._run_on(recording))
        kept: dict[str, list[Array]] = {}
        for piece in self._pieces(len(recording)):
            heard = max(piece.end - piece.start, self._encoder.shortest)
            for name, frames in self._run_on(recording[piece.start : piece.end]).items():
                kept.setdefault(name, []).append(frames[:, _kept_frames(piece, heard, frames.shape[1])])
        return Batch(feed={}, outputs={name: np.concatenate(frames, axis=1) for name, frames in kept.items()})

    def _run_on(self, recording: Array) -> Feed:
        return self._outputs(fill_batch(self._encoder.feed(recording), self._rows), 1)

    def _pieces(self, length: int) -> Iterator[_Piece]:
        """Yield pieces whose kept parts cover the recording once. Each starts on a whole frame."""
        context = int(self._longest * _CONTEXT_SHARE)
        step = self._longest - 2 * context
        step -= step % self._samples_in_a_frame if step > self._samples_in_a_frame else 0
        start = keep_from = 0
        while start + self._longest < length:
            keep_to = start + context + step
            yield _Piece(start, start + self._longest, keep_from, keep_to)
            start, keep_from = start + step, keep_to
        yield _Piece(start, length, keep_from, length)

    def _waveform(self, sample: Any) -> Array:
        if isinstance(sample, str | os.PathLike):
            return read_audio(Path(sample), self._encoder.rate)
        waveform = np.asarray(sample)
        if waveform.ndim != 1 or waveform.dtype.kind != "f" or not waveform.size:
            raise InputError(
                f"A recording is {waveform.dtype} {list(waveform.shape)}.",
                f"Give a path, or one channel of floats from -1 to 1 at {self._encoder.rate} Hz.",
            )
        return waveform.astype(np.float32)


def _kept_frames(piece: _Piece, heard: int, frames: int) -> slice:
    """Return which of the frames that a model made of `heard` samples, padding included, are to be kept."""
    first, last = (round((sample - piece.start) * frames / heard) for sample in (piece.keep_from, piece.keep_to))
    return slice(first, last)


def _ranges(model: LoadedModel) -> dict[str, AxisRange]:
    """Return an engine's ranges, or a file's own limits and not the defaults that a build would take."""
    if model.runner.profiles:
        return dict(model.ranges())
    ranges = {}
    for axis in model.signature.inputs[0].dynamic_axes().values():
        limit = model.signature.axis_limits.get(axis, AxisLimit())
        ranges[axis] = AxisRange(limit.min, limit.min, limit.max or _NO_LIMIT)
    return ranges
