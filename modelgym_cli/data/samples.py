"""Reads the samples that --data and --calib-data name, in any format."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelgym_cli.data.audio import audio_batches
from modelgym_cli.data.frozen import check_frozen_arrays
from modelgym_cli.data.images import image_batches
from modelgym_cli.data.numpy_files import read_arrays
from modelgym_cli.data.processor import Processor
from modelgym_cli.data.sources import Kind, find_samples
from modelgym_cli.data.text import Truncation, tokenized
from modelgym_cli.data.text_records import read_records
from modelgym_cli.data.tool_files import read_polygraphy, read_test_data_set
from modelgym_cli.errors import InputError
from modelgym_cli.files.stdin import STDIN, keep_stdin
from modelgym_cli.settings.data import DataOptions, DataSource
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import CPU_BATCH, batch_range, batch_size, first_rows, per_sample_inputs
from modelgym_cli.tensors.engine_io import EngineIo
from modelgym_cli.tensors.feeds import Feed, conform, shapes_of
from modelgym_cli.tensors.frozen import RemovedInputs
from modelgym_cli.tensors.multiples import check_multiples
from modelgym_cli.tensors.signature import Signature

_log = logging.getLogger(__name__)


_OPTIONS_USED = {
    Kind.IMAGES: ("processor", "mean", "std"),
    Kind.AUDIO: ("processor",),
    Kind.TEXT: ("column", "processor"),
}


@dataclass(frozen=True)
class SampleReader:
    """Reads samples for one model."""

    signature: Signature
    processor: Processor
    options: DataOptions = field(default_factory=DataOptions)
    ranges: Mapping[str, AxisRange] = field(default_factory=dict)
    """What text and images are fitted to, on each dynamic axis."""
    batch: AxisRange = CPU_BATCH
    io: EngineIo = field(default_factory=EngineIo)
    """Normalizes arrays of pixels that were saved for an engine with a uint8 input."""
    removed: RemovedInputs = field(default_factory=RemovedInputs)
    """The inputs that samples may still hold, though `--freeze` or `--cut-at` took them from the model."""
    _truncation: Truncation = field(default_factory=Truncation, init=False, repr=False, compare=False)

    @property
    def truncated(self) -> int:
        """The number of texts that the latest `read` has cut to fit so far."""
        return sum(self._truncation.is_cut)

    def read(self, source: DataSource, limit: int | None = None, *, warn_truncated: bool = True) -> Iterator[Feed]:
        """Yield batches in the model's own types, read as they are needed, up to `limit` samples.

        At the end it warns of texts that were cut, unless the caller will report `truncated` itself.
        """
        truncation = self._truncation
        truncation.is_cut.clear()
        label = str(source) if isinstance(source, str | os.PathLike) else "The data"
        if label == str(STDIN):
            label = "Standard input"
        per_sample = per_sample_inputs(self.signature.inputs)
        batch = batch_range(per_sample, self.batch)
        count = 0
        for sample in self._raw_samples(source):
            feed = self._as_feed(sample, label)
            if batch and limit:
                feed |= first_rows({spec.name: feed[spec.name] for spec in per_sample}, max(limit - count, batch.min))
            count += len(feed[per_sample[0].name]) if batch else 1
            if limit:
                del truncation.is_cut[limit:]
            yield feed
            if limit and count >= limit:
                break
        if not count:
            raise InputError(f"{label} holds no samples.", "Give at least one.")
        if warn_truncated and self.truncated:
            _log.warning(
                "Texts cut to %d tokens: %d of %d in %s. %s",
                truncation.max_tokens,
                self.truncated,
                len(truncation.is_cut),
                label,
                truncation.hint,
            )

    def count(self, source: DataSource, limit: int | None = None) -> int | None:
        """Return how many samples `read` will yield, without decoding or tokenizing them. Only files can be counted."""
        if not isinstance(source, str | os.PathLike) or Path(source) == STDIN:
            return None
        count = 0
        for samples in self._sample_counts(Path(source)):
            count += samples
            if limit and count >= limit:
                return limit
        return count

    def _sample_counts(self, path: Path) -> Iterable[int]:
        """Return the number of samples in each file, row or batch."""
        kind, files = find_samples(path, model_zoo=True)
        if kind in (Kind.IMAGES, Kind.AUDIO):
            return [len(files)]
        if kind is Kind.TEXT:
            return (1 for file in files for _ in read_records(file, self.options.column))
        feeds = self._read_files(kind, files)
        return (batch_size(self.signature, shapes_of(self._as_feed(feed, str(path)))) or 1 for feed in feeds)

    def _raw_samples(self, source: DataSource) -> Iterable[Any]:
        if isinstance(source, str | os.PathLike):
            return self._read_path(Path(source))
        if isinstance(source, Mapping):
            return [source]
        return source

    def _as_feed(self, sample: Any, label: str) -> Feed:
        try:
            named = self.removed.taken_from(self._named(sample))
            feed = conform(self.io.to_source(named), self.signature.inputs, round_floats=True)
            check_multiples(feed, self.signature.inputs, self.signature.axis_limits)
        except InputError as error:
            raise InputError(f"{label}: {error.message}", error.hint) from None
        return feed

    def _named(self, sample: Any) -> Mapping[str, Any]:
        if isinstance(sample, Mapping):
            return sample
        if len(self.signature.inputs) == 1 and hasattr(sample, "__array__"):
            return {self.signature.inputs[0].name: sample}
        raise InputError(f"A sample is a {type(sample).__name__}.", "Yield dicts of {input name: array}.")

    def _read_path(self, path: Path) -> Iterator[Feed]:
        if path == STDIN:
            # Calibration and checks may go through their samples more than once.
            keep_stdin()
        kind, files = find_samples(path, model_zoo=True)
        if kind is Kind.MODEL_ZOO:
            return self._read_files(kind, files)
        # For an engine with a uint8 input, the options for images also say what its arrays of pixels stand for.
        used = _OPTIONS_USED.get(Kind.IMAGES if self.io.image else kind, ())
        for name, value in vars(self.options).items():
            if value is not None and name not in used:
                _log.warning("--%s has no effect on %s, which holds %s.", name, path, kind)
        return self._read_files(kind, _interleave_folders(files))

    def _read_files(self, kind: Kind, files: Sequence[Path]) -> Iterator[Feed]:
        inputs = self.signature.inputs
        if kind is Kind.MODEL_ZOO:
            return (read_test_data_set(folder, self.removed.among or inputs) for folder in files)
        if kind is Kind.ARRAYS:
            check_frozen_arrays(files, self.removed)
            rows = batch_range(per_sample_inputs(inputs), self.batch)
            return itertools.chain.from_iterable(read_arrays(file, inputs, rows) for file in files)
        if kind is Kind.POLYGRAPHY:
            return itertools.chain.from_iterable(read_polygraphy(file) for file in files)
        batch = batch_range(inputs, self.batch)
        if batch is None:
            raise InputError(
                f"The model's inputs share no batch axis, so {kind} cannot fill them.", "Give a .npz file."
            )
        if kind is Kind.IMAGES:
            return image_batches(files, self.signature, self.options, self.processor, batch, self.ranges)
        if kind is Kind.AUDIO:
            return audio_batches(files, self.signature, self.processor, batch, self.ranges)
        records = itertools.chain.from_iterable(read_records(file, self.options.column) for file in files)
        return tokenized(records, self.signature, self.processor, batch, self.ranges, self._truncation)


def _interleave_folders(files: Sequence[Path]) -> list[Path]:
    """Take one file from each subfolder in turn, so that the first few samples are not all of one class."""
    by_folder: dict[Path, list[Path]] = {}
    for file in files:
        by_folder.setdefault(file.parent, []).append(file)
    interleaved = []
    for one_from_each in itertools.zip_longest(*by_folder.values()):
        interleaved += [file for file in one_from_each if file is not None]
    return interleaved
