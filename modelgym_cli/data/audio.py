"""Turns audio files into a model's input: the waveform itself, or its processor's features."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from modelgym_cli.data.processor import Processor, read_settings
from modelgym_cli.errors import InputError, first_line, require
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import fill_batch
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature

AUDIO_SUFFIXES = (".flac", ".mp3", ".ogg", ".wav")
_DEFAULT_RATE = 16_000
# A rate outside this range comes from a damaged header, and resampling from it could exhaust the memory.
_PLAUSIBLE_RATES = range(100, 10_000_000)
_HINT = "Give an undamaged WAV, FLAC, OGG or MP3 file."


def audio_batches(
    paths: Iterable[Path], signature: Signature, processor: Processor, batch: AxisRange, ranges: Mapping[str, AxisRange]
) -> Iterator[Feed]:
    """Yield one recording a batch, since a model without a mask would hear the padding."""
    config = processor.required("preprocessor_config.json", "Audio")
    settings = read_settings(config)
    rate = settings.get("sampling_rate", _DEFAULT_RATE)
    recordings = (read_audio(path, rate) for path in paths)
    if len(signature.inputs[0].axes) == 2:
        feeds = _waveform_feeds(recordings, signature, ranges, normalize=bool(settings.get("do_normalize")))
    else:
        feeds = _spectrogram_feeds(recordings, signature, config.parent, rate)
    for feed in feeds:
        yield fill_batch(feed, batch)


def _waveform_feeds(
    recordings: Iterable[Array], signature: Signature, ranges: Mapping[str, AxisRange], normalize: bool
) -> Iterator[Feed]:
    """Cut or pad each recording to a length that the model takes. Every input after the first is a mask."""
    spec, *masks = signature.inputs
    axis = spec.axes[1]
    lengths = AxisRange(axis, axis, axis) if isinstance(axis, int) else ranges.get(spec.axis_name(1))
    shortest = lengths.min if lengths else 0
    longest = lengths.max if lengths else None
    for recording in recordings:
        samples = recording[:longest]
        if normalize:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        padding = (0, max(0, shortest - len(samples)))
        feed = {spec.name: np.pad(samples, padding)[None]}
        for mask in masks:
            feed[mask.name] = np.pad(np.ones(len(samples), np.int64), padding)[None]
        yield feed


def _spectrogram_feeds(recordings: Iterable[Array], signature: Signature, folder: Path, rate: int) -> Iterator[Feed]:
    transformers = require("transformers", "export", "Making spectrograms")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    spec, *others = signature.inputs
    for recording in recordings:
        features = extractor(recording, sampling_rate=rate, return_tensors="np")
        feed = {spec.name: features[extractor.model_input_names[0]]}
        for other in others:
            if other.name in features:
                feed[other.name] = features[other.name]
        yield feed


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
