"""Decides when an input is padded up to a pinned shape: where that is faster, and is shown to change nothing."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modelgym_cli.errors import InputError
from modelgym_cli.settings.shapes import Shape
from modelgym_cli.tensors.feeds import Feed, shapes_of
from modelgym_cli.tensors.packing import is_packed
from modelgym_cli.tensors.profiles import Profile, is_exact
from modelgym_cli.tensors.signature import TensorSpec
from modelgym_cli.trt.runtime.pad_axes import BATCH, SEQUENCE, PadAxis, corner, find_pad_axes
from modelgym_cli.trt.runtime.pad_proof import NoProof, OutputAxes, Run, prove_padding
from modelgym_cli.trt.runtime.ragged import find_mask
from modelgym_cli.trt.runtime.ragged_shapes import run_cost

_log = logging.getLogger(__name__)

# What a row that is no text is taken to cost, in tokens: about an image's patches.
_TOKENS_IN_A_ROW = 200
# Filler is also copied to the GPU and back. This many bytes take about as long as a token does.
_BYTES_IN_A_TOKEN = 5000
# After this many inputs that prove nothing, the model is taken to be one on which nothing can be proved.
_MOST_DEGENERATE_INPUTS = 8
_SHAPES_REMEMBERED = 4096


@dataclass(frozen=True, kw_only=True)
class _Route:
    """A pinned shape that some input's shape can be padded to."""

    placeholders: Feed
    """Arrays of the pinned shapes that take no memory."""
    sizes: Mapping[PadAxis, int]
    """The pinned size of each axis that grows."""
    cost: float


@dataclass(frozen=True, kw_only=True)
class Padding:
    """How one input is run at a pinned shape."""

    placeholders: Feed
    """Arrays of the pinned shapes that take no memory."""
    real_sizes: Sequence[tuple[OutputAxes, int]]
    """For each padded axis, where the outputs have it, and the caller's size."""

    def cut(self, outputs: Feed) -> Feed:
        """Return copies of the outputs without their padding."""
        results = {}
        for name, array in outputs.items():
            real = {index: size for axes, size in self.real_sizes for index in axes[name]}
            shape = tuple(real.get(index, size) for index, size in enumerate(array.shape))
            results[name] = corner(array, shape).copy()
        return results


class Padder:
    """Chooses the padding for each of an engine's inputs, and remembers which axes are safe to pad."""

    def __init__(
        self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], profiles: Sequence[Profile]
    ) -> None:
        self._outputs = outputs
        self._general = profiles[0]
        self._mask = _mask_of(inputs)
        self._axes = find_pad_axes(inputs, self._general, self._mask) if _may_be_padded(inputs, outputs) else []
        self._others = profiles[1:]
        pins = [{name: bounds.opt for name, bounds in each.items()} for each in self._others if is_exact(each)]
        # A proof runs the shapes on the way to a pin, so the general profile must take them.
        self._pins = [pin for pin in pins if self._axes and _admits(self._general, pin)]
        self._routes: dict[tuple[Shape, ...], list[_Route]] = {}
        self._safe: dict[tuple[PadAxis, int], OutputAxes] = {}
        """By the axis and its pinned size, since a model may work otherwise past some length."""
        self._unsafe: set[PadAxis] = set()
        self._degenerate: list[Feed] = []
        """Inputs that ran unpadded because they proved nothing. They always will, so that their results repeat."""

    def choose(self, feed: Feed, run: Run) -> Padding | None:
        """Return how to pad the feed, or None to run it as it is. `run` serves any proof that is still needed."""
        if not self._pins:
            return None
        for route in self._routes_for(feed):
            if not self._is_open(route, feed):
                continue
            if any(_same_bytes(feed, earlier) for earlier in self._degenerate):
                return None
            outcome = self._prove(route, feed, run)
            if outcome == NoProof.DEGENERATE:
                return None
            if outcome is None:
                real_sizes = [(self._safe[axis, size], axis.size_in(feed)) for axis, size in route.sizes.items()]
                return Padding(placeholders=route.placeholders, real_sizes=real_sizes)
        return None

    def _is_open(self, route: _Route, feed: Feed) -> bool:
        if not self._unsafe.isdisjoint(route.sizes):
            return False
        if self._mask and any(axis.index == SEQUENCE for axis in route.sizes):
            # A token with no real one to attend to attends to all the padding, as in an empty or left-padded text.
            return bool(feed[self._mask][:, 0].all())
        return True

    def _prove(self, route: _Route, feed: Feed, run: Run) -> NoProof | None:
        """Prove each of the route's axes that has no verdict yet, one after the other. None means that all are safe."""
        if self._safe.keys() >= set(route.sizes.items()):
            return None
        padded = feed
        for axis, size in route.sizes.items():
            outcome = self._safe.get((axis, size)) or prove_padding(run, padded, axis, size, self._mask)
            if isinstance(outcome, NoProof):
                self._note_failure(outcome, axis, feed)
                return outcome
            self._safe[axis, size] = outcome
            padded = axis.padded(padded, size)
        return None

    def _note_failure(self, outcome: NoProof, axis: PadAxis, feed: Feed) -> None:
        if outcome == NoProof.DEGENERATE:
            self._degenerate.append({name: array.copy() for name, array in feed.items()})
        if outcome == NoProof.UNSAFE or len(self._degenerate) >= _MOST_DEGENERATE_INPUTS:
            _log.debug("Axis %d is not shown to be safe to pad, so it never will be padded.", axis.index)
            self._unsafe.add(axis)

    def _routes_for(self, feed: Feed) -> list[_Route]:
        """Return the routes that cost less than the general profile does, the cheapest first."""
        key = tuple(array.shape for array in feed.values())
        if key not in self._routes:
            if len(self._routes) >= _SHAPES_REMEMBERED:
                self._routes.clear()
            self._routes[key] = self._find_routes(feed)
        return self._routes[key]

    def _find_routes(self, feed: Feed) -> list[_Route]:
        shapes = shapes_of(feed)
        has_own_profile = any(_admits(profile, shapes) for profile in self._others)
        if has_own_profile or not _admits(self._general, shapes) or not all(array.size for array in feed.values()):
            return []
        plain_cost = run_cost(self._tokens(feed), is_exact=False)
        routes = [route for pin in self._pins if (route := self._route_to(pin, feed)) and route.cost < plain_cost]
        return sorted(routes, key=lambda route: route.cost)

    def _route_to(self, pin: Mapping[str, Shape], feed: Feed) -> _Route | None:
        """Return the route to this pin, or None if padding does not reach it."""
        shapes = shapes_of(feed)
        sizes = {}
        for axis in self._axes:
            size = pin[axis.inputs[0]][axis.index]
            real_sizes = {shapes[name][axis.index] for name in axis.inputs}
            if len(real_sizes) == 1 and real_sizes.pop() < size:
                sizes[axis] = size
                shapes = {name: axis.resized(name, shape, size) for name, shape in shapes.items()}
        if shapes != pin:
            return None
        padded = {name: np.broadcast_to(np.zeros((), array.dtype), pin[name]) for name, array in feed.items()}
        copying = (self._bytes(padded) - self._bytes(feed)) / _BYTES_IN_A_TOKEN
        return _Route(placeholders=padded, sizes=sizes, cost=run_cost(self._tokens(padded), is_exact=True) + copying)

    def _rows_and_length(self, feed: Feed) -> Shape:
        if self._mask:
            return feed[self._mask].shape
        return self._axes[BATCH].size_in(feed), _TOKENS_IN_A_ROW

    def _tokens(self, feed: Feed) -> int:
        return math.prod(self._rows_and_length(feed))

    def _bytes(self, feed: Feed) -> int:
        """Estimate what a run copies. An output's first dynamic axis is taken for rows, and any other for tokens."""
        rows, length = self._rows_and_length(feed)
        total = sum(array.nbytes for array in feed.values())
        for spec in self._outputs:
            shape = [
                size if isinstance(size, int) else length if index else rows for index, size in enumerate(spec.axes)
            ]
            total += math.prod(shape) * np.dtype(spec.dtype).itemsize
        return total


def _may_be_padded(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
    """A packed plan rounds its own shapes. An integer result, such as a class, can hide a change from the proof."""
    has_shape_input = any(spec.holds_shape for spec in inputs)
    return not has_shape_input and not is_packed(inputs) and all(spec.is_float for spec in outputs)


def _mask_of(inputs: Sequence[TensorSpec]) -> str | None:
    try:
        return find_mask(inputs, None).name
    except InputError:
        return None


def _admits(profile: Profile, shapes: Mapping[str, Shape]) -> bool:
    return all(profile[name].admits(shape) for name, shape in shapes.items())


def _same_bytes(feed: Feed, other: Feed) -> bool:
    return shapes_of(feed) == shapes_of(other) and all(feed[name].tobytes() == other[name].tobytes() for name in feed)
