"""Turns audio files into a model's input: the waveform itself, or its processor's features."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modelgym_cli.data.processor import Processor
from modelgym_cli.errors import InputError, first_line, require
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import fill_batch
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature

_log = logging.getLogger(__name__)

AUDIO_SUFFIXES = (".flac", ".mp3", ".ogg", ".wav")
_DEFAULT_RATE = 16_000
# A rate outside this range comes from a damaged header, and resampling from it could exhaust the memory.
_PLAUSIBLE_RATES = range(100, 10_000_000)
_HINT = "Give an undamaged WAV, FLAC, OGG or MP3 file."


def audio_batches(
    paths: Iterable[Path], signature: Signature, processor: Processor, batch: AxisRange, ranges: Mapping[str, AxisRange]
) -> Iterator[Feed]:
    """Yield one recording a batch, since a model without a mask would hear the padding."""
    encoder = AudioEncoder(signature, processor, ranges)
    for path in paths:
        recording = read_audio(path, encoder.rate)
        if encoder.longest and len(recording) > encoder.longest:
            _log.info("Only the first %.3g s of %s fit the model.", encoder.longest / encoder.rate, path)
        yield fill_batch(encoder.feed(recording), batch)


class AudioEncoder:
    """Turns one recording into a batch of one for a model.

    Attributes:
        rate: The sampling rate that the model takes.
        shortest: The number of samples to which a shorter recording is padded.
        longest: The number at which a longer one is cut, if there is one.
    """

    def __init__(self, signature: Signature, processor: Processor, ranges: Mapping[str, AxisRange]) -> None:
        self._input, *self._others = signature.inputs
        if not self._input.is_float:
            raise InputError(
                f"The data is audio, but the model takes tokens or other integers in '{self._input.name}'.",
                "Audio goes to a speech model's encoder. Give a decoder its inputs in a .npz file.",
            )
        self._settings = processor.feature_settings()
        if not self._settings:
            processor.required("preprocessor_config.json", "Audio")
        self.rate: int = self._settings.get("sampling_rate", _DEFAULT_RATE)
        self.shortest = 0
        self.longest: int | None = None
        self._extractor: Any = None
        if len(self._input.axes) == 2:
            axis = self._input.axes[1]
            lengths = AxisRange(axis, axis, axis) if isinstance(axis, int) else ranges.get(self._input.axis_name(1))
            if lengths:
                self.shortest, self.longest = lengths.min, lengths.max
        else:
            folder = processor.required("preprocessor_config.json", "Audio").parent
            transformers = require("transformers", "export", "Making spectrograms")
            self._extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
            self.longest = _longest_for_spectrogram(self._settings, self.rate)

    def feed(self, recording: Array) -> Feed:
        """Return the model's inputs. Beside a waveform, every other input is a mask."""
        if self._extractor is not None:
            return self._spectrogram_feed(recording)
        samples = recording[: self.longest]
        if self._settings.get("do_normalize"):
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        padding = (0, max(0, self.shortest - len(samples)))
        feed = {self._input.name: np.pad(samples, padding)[None]}
        for mask in self._others:
            feed[mask.name] = np.pad(np.ones(len(samples), np.int64), padding)[None]
        return feed

    def _spectrogram_feed(self, recording: Array) -> Feed:
        features = self._extractor(recording, sampling_rate=self.rate, return_tensors="np")
        feed = {self._input.name: features[self._extractor.model_input_names[0]]}
        for other in self._others:
            if other.name in features:
                feed[other.name] = features[other.name]
        return feed


def _longest_for_spectrogram(settings: Mapping[str, Any], rate: int) -> int | None:
    """Return the samples that an extractor keeps. Whisper's states seconds, and AST's frames of 10 ms."""
    if "chunk_length" in settings:
        return int(settings["chunk_length"] * rate)
    return settings["max_length"] * rate // 100 if "max_length" in settings else None


def read_audio(path: Path, rate: int) -> Array:
    """Return a recording as mono float32 samples from -1 to 1, at this sampling rate."""
    soundfile = require("soundfile", "data", "Reading audio")
    try:
        # As bytes, since soundfile cannot encode a name that is not UTF-8.
        channels, file_rate = soundfile.read(bytes(path), always_2d=True)
    except soundfile.LibsndfileError as error:
        raise InputError(f"Cannot read {path}: {error.error_string}", _HINT) from error
    except (ValueError, MemoryError) as error:  # A damaged header can state any length.
        raise InputError(f"Cannot read {path}: {first_line(error)}.", _HINT) from error
    if file_rate not in _PLAUSIBLE_RATES:
        raise InputError(f"Cannot read {path}: it states a sampling rate of {file_rate} Hz.", _HINT)
    samples: Array = channels.mean(axis=1)
    if file_rate != rate:
        samples = require("soxr", "data", "Resampling audio").resample(samples, file_rate, rate)
    if not samples.size:
        raise InputError(f"Cannot read {path}: it holds no sound.", _HINT)
    return samples.astype(np.float32)
