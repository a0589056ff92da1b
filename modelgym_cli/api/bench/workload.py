"""Decides the shapes that a benchmark runs, and generates their inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelgym_cli.data.synthetic import generate
from modelgym_cli.errors import InputError, listing
from modelgym_cli.formats.manifest import read_manifest
from modelgym_cli.settings.shapes import LARGEST_SIZE, AxisRange, ShapeSettings
from modelgym_cli.tensors.axes import AxisRole, axis_roles
from modelgym_cli.tensors.batching import batch_size, shapes_at
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.tensors.profiles import Profile, axis_ranges, resolve_within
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


def make_workload(
    signature: Signature, shapes: ShapeSettings, engines: Sequence[Path], batch_sizes: Sequence[int]
) -> Workload:
    """Generate inputs at each batch size. Other axes take their opt size, within the first engine's profiles."""
    profile = resolve_within(signature, shapes, _built_profiles(signature, engines))[0]
    ranges = axis_ranges(signature.inputs, profile)
    roles = axis_roles(signature.inputs)
    batch_axes = [axis for axis in ranges if roles[axis] is AxisRole.BATCH]
    sizes = {axis: ranges[axis].opt for axis in ranges if axis not in batch_axes}
    opt_batch = batch_size(signature, {name: bounds.opt for name, bounds in profile.items()}) or 1
    if batch_axes:
        batches = _dynamic_batch_sizes(batch_sizes, ranges[batch_axes[0]]) or [opt_batch]
    else:
        batches = _fixed_batch_sizes(batch_sizes, opt_batch)
    rng = np.random.default_rng(0)
    feeds = {}
    for batch in batches:
        input_shapes = shapes_at(signature, profile, sizes | dict.fromkeys(batch_axes, batch))
        feeds[batch] = [generate(signature, input_shapes, rng) for _ in range(_FEEDS_PER_BATCH_SIZE)]
    return Workload(sizes=sizes, feeds=feeds)


def _built_profiles(signature: Signature, engines: Sequence[Path]) -> Sequence[Profile]:
    """Return the first engine's profiles, if it has a manifest with this model's inputs."""
    manifest = read_manifest(engines[0]) if engines else None
    if manifest and {spec.name for spec in manifest.inputs} == {spec.name for spec in signature.inputs}:
        return manifest.profiles
    return ()


def _dynamic_batch_sizes(asked: Sequence[int], allowed: AxisRange) -> Sequence[int]:
    if not all(1 <= size <= LARGEST_SIZE for size in asked):
        raise InputError(f"--batch-sizes is {listing(asked)}.", "Give sizes of 1 or more.")
    return asked or [size for size in _DEFAULT_BATCH_SIZES if allowed.min <= size <= allowed.max]


def _fixed_batch_sizes(asked: Sequence[int], fixed: int) -> Sequence[int]:
    if any(size != fixed for size in asked):
        raise InputError(f"--batch-sizes is {listing(asked)}.", f"The model's batch is fixed at {fixed}.")
    return [fixed]
