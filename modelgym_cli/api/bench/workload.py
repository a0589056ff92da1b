"""Decides the shapes that a benchmark runs, and generates or reads their inputs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelgym_cli.data.synthetic import generate
from modelgym_cli.errors import InputError, listing
from modelgym_cli.formats.manifest import Manifest, read_manifest
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.bench import check_batch_sizes
from modelgym_cli.settings.data import DataOptions, DataSource
from modelgym_cli.settings.shapes import AxisRange, ShapeSettings
from modelgym_cli.tensors.axes import AxisRole, axis_roles
from modelgym_cli.tensors.batching import ONE_ROW, batch_range, batch_size, shapes_at
from modelgym_cli.tensors.engine_io import EngineIo
from modelgym_cli.tensors.feeds import Feed, shapes_of
from modelgym_cli.tensors.padding import concatenate_padded, single_samples
from modelgym_cli.tensors.profiles import Profile, axis_ranges
from modelgym_cli.tensors.resolving import resolve_within
from modelgym_cli.tensors.signature import Signature

_DEFAULT_BATCH_SIZES = (1, 8, 32)
_FEEDS_PER_BATCH_SIZE = 4


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The inputs that every back end is given."""

    sizes: dict[str, int]
    """The size of every dynamic axis but the batch."""
    feeds: dict[int, list[Feed]]
    """The feeds that take turns, by batch size."""
    data_note: str | None = None
    """What the real samples were like. None for generated inputs."""


def make_workload(
    source: Source,
    shapes: ShapeSettings,
    engines: Sequence[Path],
    batch_sizes: Sequence[int],
    data: DataSource | None,
    data_options: DataOptions,
) -> Workload:
    """Read or generate inputs at each batch size, within the first engine's profiles.

    In generated inputs, the other axes take their opt size.
    """
    signature = source.signature
    manifest = _first_manifest(signature, engines)
    io = manifest.io if manifest else EngineIo()
    profile = resolve_within(signature, shapes, manifest.source_profiles if manifest else ())[0]
    ranges = axis_ranges(signature.inputs, profile)
    roles = axis_roles(signature.inputs)
    batch_axes = [axis for axis in ranges if roles[axis] is AxisRole.BATCH]
    sizes = {axis: ranges[axis].opt for axis in ranges if axis not in batch_axes}
    opt_batch = batch_size(signature, {name: bounds.opt for name, bounds in profile.items()}) or 1
    if batch_axes:
        batches = _dynamic_batch_sizes(batch_sizes, ranges[batch_axes[0]]) or [opt_batch]
    else:
        batches = _fixed_batch_sizes(batch_sizes, opt_batch)
    if data is not None:
        read = source.reader(data_options, profile, io=io).read(data, max(batches) * _FEEDS_PER_BATCH_SIZE)
        return _from_samples(list(single_samples(read, signature)), signature, profile, batches, list(sizes))
    rng = np.random.default_rng(0)
    feeds = {}
    for batch in batches:
        input_shapes = shapes_at(signature, profile, sizes | dict.fromkeys(batch_axes, batch))
        feeds[batch] = [
            io.with_photographs(generate(signature, input_shapes, rng)) for _ in range(_FEEDS_PER_BATCH_SIZE)
        ]
    return Workload(sizes=sizes, feeds=feeds)


def _from_samples(
    samples: Sequence[Feed], signature: Signature, profile: Profile, batches: Sequence[int], axes: Sequence[str]
) -> Workload:
    """Join the samples into batches in their own order, going round again if there are too few."""
    if not samples:
        raise InputError("Every row of the data is all padding.", "Give texts that have tokens.")
    feeds: dict[int, list[Feed]] = {}
    if batch_range(signature.inputs) == ONE_ROW:
        for batch in batches:
            turns = itertools.cycle(samples)
            feeds[batch] = [_join(list(itertools.islice(turns, batch)), profile) for _ in range(_FEEDS_PER_BATCH_SIZE)]
    else:
        # The model's batches cannot be taken apart, so each of these "samples" is a whole one.
        for feed in samples[:_FEEDS_PER_BATCH_SIZE]:
            feeds.setdefault(batch_size(signature, shapes_of(feed)) or 1, []).append(feed)
    sizes = dict.fromkeys(axes, 0)
    for feed, spec in itertools.product(itertools.chain(*feeds.values()), signature.inputs):
        for index, axis in spec.dynamic_axes().items():
            if axis in sizes:
                sizes[axis] = max(sizes[axis], feed[spec.name].shape[index])
    return Workload(sizes=sizes, feeds=feeds, data_note=_describe(samples, signature))


def _join(samples: Sequence[Feed], profile: Profile) -> Feed:
    return {name: concatenate_padded([each[name] for each in samples], profile[name].min[1:]) for name in samples[0]}


def _describe(samples: Sequence[Feed], signature: Signature) -> str:
    if signature.padding_mask is None:
        return "The inputs were real samples."
    lengths = np.concatenate([np.count_nonzero(each[signature.padding_mask.name], axis=1) for each in samples])
    return (
        f"The inputs were real texts of {lengths.min()} to {lengths.max()} tokens, and {lengths.mean():.1f} on "
        "average. Each batch was padded to its longest."
    )


def _first_manifest(signature: Signature, engines: Sequence[Path]) -> Manifest | None:
    """Return the first engine's manifest, if it has one with this model's inputs."""
    manifest = read_manifest(engines[0]) if engines else None
    if manifest and {spec.name for spec in manifest.inputs} == {spec.name for spec in signature.inputs}:
        return manifest
    return None


def _dynamic_batch_sizes(asked: Sequence[int], allowed: AxisRange) -> Sequence[int]:
    check_batch_sizes(asked)
    return asked or [size for size in _DEFAULT_BATCH_SIZES if allowed.min <= size <= allowed.max]


def _fixed_batch_sizes(asked: Sequence[int], fixed: int) -> Sequence[int]:
    if any(size != fixed for size in asked):
        raise InputError(f"--batch-sizes is {listing(asked)}.", f"The model's batch is fixed at {fixed}.")
    return [fixed]
