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
from modelgym_cli.settings.shapes import AxisRange
from modelgym_cli.tensors.batching import batch_range, batch_size, chunks, engine_batch, fill_batch
from modelgym_cli.tensors.feeds import Feed, profile_shapes
from modelgym_cli.tensors.padding import single_samples
from modelgym_cli.tensors.profiles import Profile, best_profile

_MOST_CALIBRATION = 64
_GENERATED_BATCHES = 6


@dataclass(frozen=True)
class Workload:
    calibration: list[Feed]
    checked: list[Feed]
    counts: tuple[int, int]
    """The samples in each."""
    digest: str


def split_samples(
    source: Source, profile: Profile, data: DataSource | None, options: DataOptions, limit: int
) -> Workload:
    signature, rng = source.signature, np.random.default_rng(0)
    rows = engine_batch(signature, profile)
    if data is None:
        shapes = {name: bounds.opt for name, bounds in profile.items()}
        feeds: Iterable[Feed] = (generate(signature, shapes, rng) for _ in range(_GENERATED_BATCHES))
    else:
        feeds = source.reader(options, profile, rows).read(data, limit)
    # A sample that came twice could land on both sides.
    distinct = {_digest(sample): sample for sample in single_samples(feeds, signature)}
    samples = list(distinct.values())
    if len(samples) < 2:
        raise InputError("The data has under two different samples.", "Give some to calibrate on and others to check.")
    random.Random(0).shuffle(samples)
    split = min(_MOST_CALIBRATION, len(samples) // 2)
    is_split = batch_range(signature.inputs, AxisRange(1, 1, 1)) == AxisRange(1, 1, 1)
    shortest = {name: bounds.min for name, bounds in profile.items()} if signature.padding_mask else None
    sides = [list(_batches(side, rows, shortest)) if is_split else side for side in (samples[:split], samples[split:])]
    for feed in sides[1]:
        best_profile([profile], profile_shapes(feed, signature.inputs))
    each = 1 if is_split else batch_size(signature, {name: array.shape for name, array in samples[0].items()}) or 1
    digest = hashlib.sha256("".join(distinct).encode() + str(rows).encode()).hexdigest()
    return Workload(sides[0], sides[1], (split * each, (len(samples) - split) * each), digest)


def _digest(sample: Feed) -> str:
    return hashlib.sha256(
        b"".join(str(array.shape).encode() + array.tobytes() for array in sample.values())
    ).hexdigest()


def _batches(samples: Sequence[Feed], rows: AxisRange, shortest: dict[str, tuple[int, ...]] | None) -> Iterator[Feed]:
    """With a mask, each is padded to its longest row. Without one, only equal shapes share a batch."""

    def shapes(sample: Feed) -> list[tuple[int, ...]]:
        return [] if shortest else [array.shape for array in sample.values()]

    for _, alike in itertools.groupby(sorted(samples, key=shapes), shapes):
        for group in chunks(alike, rows.opt):
            feed = {}
            for name in group[0]:
                arrays = [sample[name] for sample in group]
                widest = np.max(
                    [*(each.shape for each in arrays), *([(1, *shortest[name][1:])] if shortest else [])], 0
                )
                feed[name] = np.concatenate([np.pad(a, [(0, n) for n in widest - a.shape]) for a in arrays])
            yield fill_batch(feed, rows)


def save_feeds(folder: Path, feeds: Iterable[Feed]) -> None:
    for index, feed in enumerate(feeds):
        save_arrays(folder / f"{index:05}.npz", feed)


def load_feeds(folder: Path) -> Iterator[Feed]:
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as arrays:
            yield dict(arrays)
