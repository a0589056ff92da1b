"""Turns .wav files into a model's input: the waveform itself, or its processor's features."""

import wave
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from modelgym_cli.data.processor import Processor, read_settings
from modelgym_cli.errors import InputError, first_line, require
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import fill_batch
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.tensors.signature import Signature

AUDIO_SUFFIXES = (".wav",)


def audio_batches(
    paths: Iterable[Path], signature: Signature, processor: Processor, batch: AxisRange, ranges: Mapping[str, AxisRange]
) -> Iterator[Feed]:
    """One recording a run, since models without a mask would hear the padding."""
    config = processor.required("preprocessor_config.json", "Audio")
    settings = read_settings(config)
    rate = settings.get("sampling_rate", 16000)
    spec = signature.inputs[0]
    if len(spec.axes) == 2:
        axis = spec.axes[1]
        lengths = AxisRange(axis, axis, axis) if isinstance(axis, int) else ranges.get(spec.axis_name(1))
        for path in paths:
            samples = _read_wav(path, rate)[: lengths.max if lengths else None]
            if settings.get("do_normalize"):
                samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
            padding = (0, max(0, (lengths.min if lengths else 0) - len(samples)))
            masks = {each.name: np.pad(np.ones(len(samples), np.int64), padding) for each in signature.inputs[1:]}
            feed = {spec.name: np.pad(samples, padding), **masks}
            yield fill_batch({name: array[None] for name, array in feed.items()}, batch)
        return
    transformers = require("transformers", "export", "Making spectrograms")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(config.parent)
    for path in paths:
        features = extractor(_read_wav(path, rate), sampling_rate=rate, return_tensors="np")
        feed = {each.name: features[each.name] for each in signature.inputs[1:] if each.name in features}
        yield fill_batch({spec.name: features[extractor.model_input_names[0]], **feed}, batch)


def _read_wav(path: Path, rate: int) -> Array:
    """Mono, from -1 to 1, at this rate."""
    try:
        with wave.open(str(path)) as file:
            width, channels, own_rate = file.getsampwidth(), file.getnchannels(), file.getframerate()
            data = np.frombuffer(file.readframes(file.getnframes()), np.uint8).reshape(-1, width)
        if not data.size or not own_rate or width > 4:
            raise ValueError("it holds no sound")
        # Placed at the top of 32 bits, every width reads alike. Only 8-bit samples are unsigned.
        padded = np.pad(data ^ 0x80 if width == 1 else data, ((0, 0), (4 - width, 0)))
        samples: Array = (padded.view("<i4") / 2**31).reshape(-1, channels).mean(axis=1)
    except (wave.Error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.", "Save it as 16-bit PCM WAV.") from error
    if own_rate != rate:
        count = max(1, round(len(samples) * rate / own_rate))
        samples = np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)
    return samples.astype(np.float32)
