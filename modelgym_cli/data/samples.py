"""The one reader behind --data and --calib-data."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelgym_cli.data.audio import AUDIO_SUFFIXES, audio_batches
from modelgym_cli.data.images import IMAGE_SUFFIXES, image_batches
from modelgym_cli.data.numpy_files import NPY_MAGIC, read_arrays
from modelgym_cli.data.processor import Processor
from modelgym_cli.data.text import tokenized
from modelgym_cli.data.text_records import TEXT_SUFFIXES, read_records
from modelgym_cli.data.tool_files import read_polygraphy, read_test_data_set
from modelgym_cli.errors import InputError, listing
from modelgym_cli.files.inputs import read_head
from modelgym_cli.settings.data import DataOptions, DataSource
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import CPU_BATCH, batch_range, first_rows
from modelgym_cli.tensors.feeds import Feed, conform
from modelgym_cli.tensors.signature import Signature

_log = logging.getLogger(__name__)

# In a folder the first kind present is the data, so a labels.txt beside images is passed over.
_KINDS = {
    "arrays": (".npz", ".npy"),
    "images": IMAGE_SUFFIXES,
    "audio": AUDIO_SUFFIXES,
    "text": TEXT_SUFFIXES,
    "polygraphy": (".json",),
}
_FORMATS = "Give .npz, .npy, Polygraphy's .json, .txt, .jsonl, .csv, images, .wav, or a folder of one of them."


@dataclass(frozen=True)
class SampleReader:
    """Reads samples for one model."""

    signature: Signature
    processor: Processor
    options: DataOptions = field(default_factory=DataOptions)
    ranges: Mapping[str, AxisRange] = field(default_factory=dict)
    """What text and images are fitted to, on each dynamic axis."""
    batch: AxisRange = CPU_BATCH

    def read(self, source: DataSource, limit: int | None = None) -> Iterator[Feed]:
        """Batches in the model's own types, read as they are needed, up to `limit` samples."""
        label = "The data"
        if isinstance(source, str | os.PathLike):
            label, source = str(source), self._read_path(Path(source))
        batch = batch_range(self.signature.inputs, self.batch)
        count = 0
        for sample in [source] if isinstance(source, Mapping) else source:
            try:
                feed = conform(self._named(sample), self.signature.inputs, round_floats=True)
            except InputError as error:
                raise InputError(f"{label}: {error.message}", error.hint) from None
            if batch and limit:
                feed = first_rows(feed, max(limit - count, batch.min))
            count += len(next(iter(feed.values()))) if batch else 1
            yield feed
            if limit and count >= limit:
                return
        if not count:
            raise InputError(f"{label} holds no samples.", "Give at least one.")

    def _named(self, sample: Any) -> Mapping[str, Any]:
        if isinstance(sample, Mapping):
            return sample
        if len(self.signature.inputs) == 1 and hasattr(sample, "__array__"):
            return {self.signature.inputs[0].name: sample}
        raise InputError(f"A sample is a {type(sample).__name__}.", "Yield dicts of {input name: array}.")

    def _read_path(self, path: Path) -> Iterator[Feed]:
        inputs = self.signature.inputs
        if path.is_dir() and (sets := sorted(file.parent for file in path.rglob("input_0.pb"))):
            return (read_test_data_set(folder, inputs) for folder in sets)
        kind, files = _files_in(path) if path.is_dir() else (_kind_of(path), [path])
        batch = batch_range(inputs, self.batch)
        used = {"text": ("column", "processor"), "images": ("processor", "mean", "std"), "audio": ("processor",)}
        for name, value in vars(self.options).items():
            if value is not None and name not in used.get(kind, ()):
                _log.warning("--%s has no effect on %s, which holds %s.", name, path, kind)
        if kind == "arrays":
            return itertools.chain.from_iterable(read_arrays(file, inputs, batch) for file in files)
        if kind == "polygraphy":
            return itertools.chain.from_iterable(map(read_polygraphy, files))
        if batch is None:
            raise InputError(
                f"The model's inputs share no batch axis, so {kind} cannot fill them.", "Give a .npz file."
            )
        if kind == "images":
            return image_batches(files, self.signature, self.options, self.processor, batch, self.ranges)
        if kind == "audio":
            return audio_batches(files, self.signature, self.processor, batch, self.ranges)
        records = itertools.chain.from_iterable(read_records(file, self.options.column) for file in files)
        return tokenized(records, self.signature, self.processor, batch, self.ranges)


def _kind_of(path: Path) -> str:
    if read_head(path, "data file").startswith((NPY_MAGIC, b"PK\x03\x04")) and path.suffix.lower() != ".pt":
        return "arrays"
    for kind, suffixes in _KINDS.items():
        if path.suffix.lower() in suffixes:
            return kind
    raise InputError(f"mgym does not read samples from a file like {path}.", _FORMATS)


def _files_in(folder: Path) -> tuple[str, Sequence[Path]]:
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    ]
    for kind, suffixes in _KINDS.items():
        if chosen := [file for file in files if file.suffix.lower() in suffixes]:
            if others := [file.name for file in files if file.suffix.lower() not in suffixes]:
                _log.info("Reading %d files of %s from %s, and not %s", len(chosen), kind, folder, listing(others))
            return kind, _across_classes(chosen)
    raise InputError(f"The folder {folder} holds no samples.", _FORMATS)


def _across_classes(files: Sequence[Path]) -> list[Path]:
    """One from each subfolder in turn, so that the first few samples are not all of one class."""
    folders: dict[Path, list[Path]] = {}
    for file in files:
        folders.setdefault(file.parent, []).append(file)
    return [file for group in itertools.zip_longest(*folders.values()) for file in group if file]
