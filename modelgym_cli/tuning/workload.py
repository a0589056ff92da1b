"""Splits the samples into those that calibrate and those that judge, and keeps both as plain files."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelgym_cli.data.numpy_files import save_arrays
from modelgym_cli.data.synthetic import generate
from modelgym_cli.errors import InputError
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.data import DataOptions, DataSource
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.batching import ONE_ROW, batch_range, batch_size, chunks, engine_batch, fill_batch
from modelgym_cli.tensors.engine_io import EngineIo
from modelgym_cli.tensors.feeds import Feed, profile_shapes, shapes_of
from modelgym_cli.tensors.padding import concatenate_padded, real_lengths, single_samples
from modelgym_cli.tensors.profiles import Profile, best_profile
from modelgym_cli.tensors.signature import Signature

_MOST_CALIBRATION_SAMPLES = 64
_GENERATED_BATCHES = 6


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The batches of a search. No sample is in both lists."""

    calibration: list[Feed]
    checked: list[Feed]
    """The batches on which accuracy and speed are measured."""
    calibration_samples: int
    checked_samples: int
    is_generated: bool
    digest: str
    """A hash of the samples and of how they are batched."""

    @property
    def batch(self) -> int:
        """The number of rows in the first checked batch."""
        first_input = next(iter(self.checked[0].values()))
        return len(first_input) if first_input.ndim else 1

    def has_mixed_lengths(self, mask: str) -> bool:
        """Return whether the samples are real texts that differ in length, by the padding mask of this name."""
        lengths = {int(length) for feed in self.checked for length in real_lengths(feed[mask])}
        return not self.is_generated and len(lengths) > 1


def split_samples(
    source: Source,
    profile: Profile,
    data: DataSource | None,
    options: DataOptions,
    limit: int,
    io: EngineIo | None = None,
) -> Workload:
    """Read up to `limit` samples, or generate some if there is no data, and split them at random.

    They are in the source's form, with only such images as an engine with this `io` can be given.
    """
    signature = source.signature
    rows = engine_batch(signature, profile)
    io = io or EngineIo()
    if data is None:
        feeds = map(io.with_photographs, _generate(signature, profile))
    else:
        feeds = map(io.with_whole_pixels, source.reader(options, profile, rows, io).read(data, limit))
    # A sample that came twice could land on both sides.
    distinct = {_digest(sample): sample for sample in single_samples(feeds, signature)}
    samples = list(distinct.values())
    if len(samples) < 2:
        raise InputError("The data has under two different samples.", "Give some to calibrate on and others to check.")
    random.Random(0).shuffle(samples)
    split = min(_MOST_CALIBRATION_SAMPLES, len(samples) // 2)
    calibration, checked = samples[:split], samples[split:]
    if batch_range(signature.inputs) == ONE_ROW:
        rows_each = 1
        calibration = _batch(calibration, signature, profile)
        checked = _batch(checked, signature, profile)
    else:
        # The model's batches cannot be taken apart, so each of these "samples" is a whole one.
        rows_each = batch_size(signature, shapes_of(samples[0])) or 1
    for feed in checked:
        # This raises for a batch that no engine could run, before any is built.
        best_profile([profile], profile_shapes(feed, signature.inputs))
    return Workload(
        calibration=calibration,
        checked=checked,
        calibration_samples=split * rows_each,
        checked_samples=(len(samples) - split) * rows_each,
        is_generated=data is None,
        digest=hashlib.sha256(f"{''.join(distinct)}{rows}".encode()).hexdigest(),
    )


def _generate(signature: Signature, profile: Profile) -> Iterator[Feed]:
    rng = np.random.default_rng(0)
    shapes = {name: bounds.opt for name, bounds in profile.items()}
    for _ in range(_GENERATED_BATCHES):
        yield generate(signature, shapes, rng)


def _digest(sample: Feed) -> str:
    digest = hashlib.sha256()
    for array in sample.values():
        digest.update(str(array.shape).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _batch(samples: Sequence[Feed], signature: Signature, profile: Profile) -> list[Feed]:
    """Join samples into batches of the profile's opt size.

    With a padding mask, each batch is padded to its longest row. Without one, only equal shapes share a batch.
    """
    rows = engine_batch(signature, profile)
    if signature.padding_mask:
        groups = [list(samples)]
        smallest = {name: bounds.min[1:] for name, bounds in profile.items()}
    else:
        groups = [list(alike) for _, alike in itertools.groupby(sorted(samples, key=_shapes), key=_shapes)]
        smallest = dict.fromkeys(profile, ())
    batches = []
    for group in groups:
        for chunk in chunks(group, rows.opt):
            batches.append(fill_batch(_join(chunk, smallest), rows))
    return batches


def _shapes(sample: Feed) -> list[Shape]:
    return [array.shape for array in sample.values()]


def _join(samples: Sequence[Feed], smallest: dict[str, Shape]) -> Feed:
    return {name: concatenate_padded([sample[name] for sample in samples], smallest[name]) for name in samples[0]}


def save_feeds(folder: Path, feeds: Iterable[Feed]) -> None:
    """Save each batch as a numbered .npz file."""
    for index, feed in enumerate(feeds):
        save_arrays(folder / f"{index:05}.npz", feed)


def load_feeds(folder: Path) -> Iterator[Feed]:
    """Yield the batches that `save_feeds` saved, in order."""
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as arrays:
            yield dict(arrays)
