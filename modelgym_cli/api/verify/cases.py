"""The inputs that a check runs: the user's data, or generated ones at shapes from across each profile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modelgym_cli.api.verify.input_ranges import calibrated_ranges, fit_to_ranges
from modelgym_cli.api.verify.request import VerifyRequest
from modelgym_cli.data.synthetic import generate
from modelgym_cli.formats.rewrite_report import Measurements
from modelgym_cli.graph.randomness import random_nodes
from modelgym_cli.graph.source import Source
from modelgym_cli.settings.data import data_files
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.axes import AxisRole, axis_roles
from modelgym_cli.tensors.batching import batch_size, engine_batch, shapes_at
from modelgym_cli.tensors.engine_io import EngineIo
from modelgym_cli.tensors.feeds import Feed, profile_shapes, shapes_of
from modelgym_cli.tensors.profiles import Profile, axis_ranges, best_profile
from modelgym_cli.tensors.signature import Signature, ValueRange

# A fixed shape gives only one case, which is too few samples to know an output's usual size.
_DEFAULT_SAMPLES = 8
_AXES_IN_A_NAME = 4


@dataclass(frozen=True, kw_only=True)
class Case:
    """The inputs of one run."""

    name: str
    feed: Feed
    batch: int | None
    """The number of samples, if the inputs have a batch axis."""
    optional: bool = False
    """Whether it is skipped if the source rejects its shapes, which mgym picked from inside a profile."""


@dataclass(frozen=True, kw_only=True)
class _PlannedCase:
    name: str
    shapes: Mapping[str, Shape]
    optional: bool = False


class Cases:
    """The cases of one check. They are made one at a time, so that memory does not grow with their number."""

    def __init__(
        self,
        request: VerifyRequest,
        source: Source,
        profiles: Sequence[Profile],
        measurements: Measurements | None,
        io: EngineIo,
    ) -> None:
        self._request = request
        self._signature = source.signature
        self._profiles = profiles
        self._planned: list[_PlannedCase] = []
        self._reader = None
        self._io = io
        self.has_rounded_pixels = False
        """Whether the data had images that an engine with a uint8 input cannot be given as they are."""
        self.ranges: dict[str, ValueRange] = {}
        """The ranges that generated inputs are fitted to, because the graph was calibrated for them."""
        if request.data is not None:
            self._reader = source.reader(
                request.data_options, profiles[0], engine_batch(source.signature, profiles[0]), io
            )
            return
        self._planned = _plan_cases(source.signature, profiles, request.samples)
        if random_nodes(source.model):
            # A case that only one side ran would put their random numbers out of step.
            self._planned = [case for case in self._planned if not case.optional]
        # A uint8 image spans 0 to 255, whatever the calibration saw.
        if measurements is not None and io.image is None:
            self.ranges = calibrated_ranges(source, measurements, self._generate(0))

    @property
    def truncated(self) -> int:
        """The number of texts that were cut to fit."""
        return self._reader.truncated if self._reader else 0

    def count_samples(self) -> int | None:
        """Return the number of samples in all the cases. A caller's iterable cannot be counted."""
        if self._reader and self._request.data is not None:
            return self._reader.count(self._request.data, self._request.samples)
        return sum(batch_size(self._signature, case.shapes) or 1 for case in self._planned)

    @property
    def can_repeat(self) -> bool:
        """Whether they can be gone through again. A caller's iterable may be used up."""
        return self._request.data is None or bool(data_files(self._request.data))

    def __iter__(self) -> Iterator[Case]:
        request, signature = self._request, self._signature
        for index, planned in enumerate(self._planned):
            yield _named_case(signature, planned.name, self._generate(index), planned.optional)
        if self._reader and request.data is not None:
            feeds = self._reader.read(request.data, request.samples, warn_truncated=False)
            for number, feed in enumerate(feeds, start=1):
                # This refuses data that no profile takes.
                best_profile(self._profiles, profile_shapes(feed, signature.inputs))
                yield _named_case(signature, f"data batch {number}", self._round_to_uint8_pixels(feed), optional=False)

    def _generate(self, index: int) -> Feed:
        rng = np.random.default_rng([self._request.seed, index])
        feed = generate(self._signature, self._planned[index].shapes, rng)
        return fit_to_ranges(self._io.with_photographs(feed), self.ranges)

    def _round_to_uint8_pixels(self, feed: Feed) -> Feed:
        rounded = self._io.with_whole_pixels(feed)
        if image := self._io.image:
            quarter_step = min(map(abs, image.scale)) / 4
            self.has_rounded_pixels |= not np.allclose(rounded[image.name], feed[image.name], rtol=0, atol=quarter_step)
        return rounded


def _named_case(signature: Signature, name: str, feed: Feed, optional: bool) -> Case:
    """Make a case whose name also gives the sizes of its dynamic axes."""
    sizes = {}
    for spec in signature.inputs:
        for index, axis in spec.dynamic_axes().items():
            sizes[axis] = f"{axis}={feed[spec.name].shape[index]}"
    if sizes:
        name += f" ({', '.join(list(sizes.values())[:_AXES_IN_A_NAME])})"
    return Case(name=name, feed=feed, batch=batch_size(signature, shapes_of(feed)), optional=optional)


def _plan_cases(signature: Signature, profiles: Sequence[Profile], samples: int | None) -> list[_PlannedCase]:
    """Cover each profile, and then add cases at the opt shape until there are `samples` samples."""
    planned: list[_PlannedCase] = []
    for index, profile in enumerate(profiles):
        prefix = f"profile {index} " if len(profiles) > 1 else ""
        for case in _across_profile(signature, profile, prefix):
            if all(case.shapes != earlier.shapes for earlier in planned):
                planned.append(case)

    opt_shapes = planned[0].shapes
    samples_so_far = sum(batch_size(signature, case.shapes) or 1 for case in planned)
    missing = (samples or _DEFAULT_SAMPLES) - samples_so_far
    more = math.ceil(missing / (batch_size(signature, opt_shapes) or 1))
    # The first case at the opt shape is planned already.
    for number in range(2, 2 + more):
        planned.append(_PlannedCase(name=f"opt #{number}", shapes=opt_shapes))
    return planned


def _across_profile(signature: Signature, profile: Profile, prefix: str) -> Iterator[_PlannedCase]:
    """Yield the profile's own three shapes, and then sizes between them, for which TensorRT picks other kernels."""
    for bound in ("opt", "min", "max"):
        shapes = {name: getattr(bounds, bound) for name, bounds in profile.items()}
        yield _PlannedCase(name=prefix + bound, shapes=shapes)
    for name, batch, odd in (("batch 1", 1, False), ("batch 2", 2, False), ("odd sizes", 3, True)):
        sizes = _sizes_within(signature, profile, batch, odd)
        yield _PlannedCase(name=prefix + name, shapes=shapes_at(signature, profile, sizes), optional=True)


def _sizes_within(signature: Signature, profile: Profile, batch: int, odd: bool) -> dict[str, int]:
    """Return a size for each axis: `batch` for the batch, and for the others opt, or an odd size below opt."""
    roles = axis_roles(signature.inputs)
    sizes = {}
    for axis, allowed in axis_ranges(signature.inputs, profile).items():
        if roles[axis] == AxisRole.BATCH:
            wanted = batch
        elif odd:
            # Far from opt and not a multiple of any tile, so that kernels have a remainder to handle.
            wanted = (allowed.opt * 3 // 5) | 1
        else:
            wanted = allowed.opt
        valid = signature.limit_of(axis).at_least(wanted)
        sizes[axis] = min(max(valid, allowed.min), allowed.max)
    return sizes
