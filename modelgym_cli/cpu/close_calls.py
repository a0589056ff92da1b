"""Finds the other results that are as right as the source's, because it made a decision at its boundary.

The source is run again with the inputs of its thresholds, roundings and rankings nudged by the precision's noise.
Whatever that changes may differ. Nothing else may.
"""

import logging
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.errors import InputError, ToolError
from modelgym_cli.graph.analysis.decisions import (
    RANKINGS,
    Decision,
    find_decisions,
    may_decide,
    picks_rows,
    ranking_behind,
    rectifies_an_output,
)
from modelgym_cli.graph.editing import HALF_TYPES, ancestors, inputs_of
from modelgym_cli.graph.precision.branches import deciding_ifs, take_branches
from modelgym_cli.graph.precision.nudges import Controls, add_nudges
from modelgym_cli.graph.precision.probes import exposed
from modelgym_cli.graph.precision.retype import to_fp32
from modelgym_cli.graph.randomness import random_nodes
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.boundaries import settle_among, settle_between, settle_indices, settle_tables
from modelgym_cli.metrics.scale import LOGIT_UNIT, logit, spread
from modelgym_cli.tensors.feeds import Array, Feed

_log = logging.getLogger(__name__)

# Scores that carry no rounding error are nudged by this much of their spread, which lets exact ties go either way.
_TIE_BREAK = 1e-6
# A probability is also rounded where its logit is far out, by about this share of the noise.
_PROBABILITY_RESOLUTION = 1 / 32
# A Relu that lets through less than this share of its input leaves only values that lay near its boundary.
_SPARSE = 0.1
# Peaks that a TopK picks from are also nudged by these shares of the noise.
_PEAK_SHARES = (1 / 4, 1 / 16, 1 / 64)
# Normally distributed scores stay within this many times their median size.
_TAIL = 8


@dataclass(frozen=True, kw_only=True)
class _Alternatives:
    """The source's results on one input, with its decisions nudged."""

    plain: Feed
    """With no nudge. It also holds each decision's scores."""
    widths: dict[Decision, Array]
    nudged: list[Feed]
    reversed: Feed


class CloseCalls:
    """Settles a model's outputs. It costs nothing until an output that follows a decision differs."""

    def __init__(self, source: Source, noise: float) -> None:
        self._source = source
        self._noise = noise
        self._last: tuple[Feed, _Alternatives] | None = None
        self._by_branches: dict[tuple[bool, ...], _SteerableModel] = {}
        graph = source.model.graph
        self._has_branches = bool(deciding_ifs(source.model))
        self._may_decide = self._has_branches or any(map(may_decide, graph))
        self._rectified = {node.outputs[0].name for node in graph if rectifies_an_output(node)}
        # Extra runs would draw other random numbers than the run under test did.
        self._can_repeat = not random_nodes(source.model)

    @cached_property
    def _conditions(self) -> tuple[CpuModel, list[str]]:
        """A model that also gives the conditions of the Ifs that hold decisions, and their names."""
        model = self._source.clone().model
        conditions = [inputs_of(node)[0] for node in deciding_ifs(model)]
        with exposed(model, conditions):
            return CpuModel.exact(model), [value.name or "" for value in conditions]

    def _steerable(self, feed: Feed) -> "_SteerableModel":
        """Return the steerable model, with the branches that the source takes on this input."""
        taken: tuple[bool, ...] = ()
        if self._has_branches:
            session, names = self._conditions
            results = session.run(feed)
            taken = tuple(bool(results[name].item()) for name in names)
        if taken not in self._by_branches:
            self._by_branches[taken] = _SteerableModel(self._source, taken)
        return self._by_branches[taken]

    def settle(self, feed: Feed, expected: Feed, actual: Feed) -> Feed:
        """Return the nearest right value of each output that a close call can change."""
        differing = {name for name, array in expected.items() if self._may_settle(name, array, actual[name])}
        if not differing:
            return {}
        try:
            steerable = self._steerable(feed)
            if not differing & steerable.decided.keys():
                return {}
            if self._last is None or self._last[0] is not feed:
                self._last = feed, steerable.run(feed, self._noise)
        except (InputError, ToolError) as error:
            # A nudged index can be out of range, for one. The source's own result then stands alone.
            _log.debug("%s", error.message)
            return {}
        return self._settle(steerable, expected, actual, self._last[1])

    def _may_settle(self, name: str, expected: Array, actual: Array) -> bool:
        """Return whether an output differs, and a decision could be why."""
        if not self._can_repeat or not (self._may_decide or (name in self._rectified and _is_sparse(expected))):
            return False
        if expected.shape != actual.shape or expected.dtype.kind != "f":
            return not np.array_equal(expected, actual)
        return not np.allclose(actual.astype(np.float32), expected, rtol=self._noise / 4, atol=0)

    def _settle(self, steerable: "_SteerableModel", expected: Feed, actual: Feed, found: _Alternatives) -> Feed:
        settled = {}
        row_groups: dict[object, dict[str, int]] = {}
        for name in filter(steerable.decided.__contains__, expected):
            want, got = expected[name], actual[name]
            others = [run[name] for run in found.nudged]
            if name in steerable.indices and want.shape == got.shape and want.size:
                decision = steerable.indices[name]
                scores = found.plain[steerable.score_names[decision]]
                widths = _width_of_each(scores, found.widths[decision])
                settled[name] = settle_indices(want, got, scores, widths, decision.axis)
            elif (axis := _row_axis(want, others, found.reversed[name])) is not None:
                pickers = frozenset(filter(picks_rows, steerable.decided[name]))
                row_groups.setdefault((pickers, want.shape[: axis + 1]), {})[name] = axis
            elif all(array.shape == want.shape for array in (*others, got)):
                is_choice = any(node.op_type in RANKINGS for node in steerable.decided[name])
                settled[name] = (settle_among if is_choice else settle_between)(want, others, got)
        for axes in row_groups.values():
            settled |= settle_tables(axes, expected, found.nudged, actual, self._noise)
        return settled


def _is_sparse(values: Array) -> bool:
    return bool((values > 0).sum() < _SPARSE * values.size)


def _width_of_each(scores: Array, coefficients: Array) -> Array:
    """Compute what the nudged graph does: `a + b * x * (1 - x)`."""
    if not coefficients[1]:
        return np.broadcast_to(coefficients[0], scores.shape)
    widths: Array = coefficients[0] + coefficients[1] * scores * (1 - scores)
    return widths


def _row_axis(expected: Array, others: list[Array], reversed_picks: Array) -> int | None:
    """Return the axis that holds picked rows: the one whose size varies, or that flips when the picks are reversed."""
    if any(array.ndim != expected.ndim for array in others):
        return None
    varying = [axis for axis, size in enumerate(expected.shape) if any(each.shape[axis] != size for each in others)]
    if varying or reversed_picks.shape != expected.shape:
        return varying[0] if len(varying) == 1 else None
    changed = (~np.isclose(expected, reversed_picks, rtol=1e-3)).sum()
    for axis in range(expected.ndim):
        # Tied scores keep a few rows from flipping.
        if (~np.isclose(np.flip(expected, axis), reversed_picks, rtol=1e-3)).sum() < changed / 4:
            return axis
    return None


class _SteerableModel:
    """The source, with inputs that nudge its decisions."""

    def __init__(self, source: Source, branches: tuple[bool, ...]) -> None:
        self._model = model = source.clone().model
        take_branches(model, branches)
        normalize(model)
        to_fp32(model, HALF_TYPES | {ir.DataType.DOUBLE})
        self._decisions = find_decisions(model)
        by_node = {decision.node: decision for decision in self._decisions}
        pickers = set(filter(picks_rows, model.graph))
        self.decided: dict[str, frozenset[ir.Node]] = {}
        """The outputs that follow decisions, each with the nodes that make them."""
        self.indices: dict[str, Decision] = {}
        """The outputs that are a ranking's own indices."""
        self.score_names: dict[Decision, str] = {}
        for output in model.graph.outputs:
            behind = ancestors([output.producer()])
            if deciding := behind & (by_node.keys() | pickers):
                self.decided[output.name or ""] = frozenset(deciding)
            if ranking := ranking_behind(output):
                self.indices[output.name or ""] = by_node[ranking]

    @cached_property
    def _loaded(self) -> tuple[CpuModel, Controls]:
        controls = add_nudges(self._model, self._decisions)
        self.score_names = {decision: decision.scores.name or "" for decision in self._decisions}
        with exposed(self._model, (value for each in self._decisions for value in (each.scores, each.clamped))):
            return CpuModel(self._model), controls

    def run(self, feed: Feed, noise: float) -> _Alternatives:
        """Run once to see the scores, twice with each set of nudges, and once with picked rows reversed."""
        session, controls = self._loaded

        def steered(widths: dict[Decision, Array], *, is_second: bool = False, reverse: bool = False) -> Feed:
            steering = {controls.second_round: np.array(is_second), controls.reverse: np.array(reverse)}
            for decision, name in controls.widths.items():
                # A threshold is pushed one way and then the other. A ranking always holds its winners back.
                sign = -1 if is_second and not decision.is_ranking else 1
                steering[name] = sign * widths.get(decision, np.zeros(3))
            return session.run(feed | steering)

        plain = steered({})
        widths = {
            each: _coefficients(each, plain[name], plain[each.clamped.name or ""], noise)
            for each, name in self.score_names.items()
        }
        nudged = []
        for chosen in _combinations(widths):
            nudged += [steered(chosen), steered(chosen, is_second=True)]
        return _Alternatives(plain=plain, widths=widths, nudged=nudged, reversed=steered({}, reverse=True))


def _combinations(widths: dict[Decision, Array]) -> list[dict[Decision, Array]]:
    """Return the sets of decisions to nudge together. Picking a row and giving it a label are separate close calls."""
    of_pickers = {decision: width for decision, width in widths.items() if picks_rows(decision.node)}
    of_others = {decision: width for decision, width in widths.items() if decision not in of_pickers}
    # A second TopK would hold back the very rows that the first one's close calls let in.
    alone = [{decision: width} for decision, width in of_pickers.items()] if len(of_pickers) == 2 else []
    if not (of_pickers and of_others):
        return [*alone, widths]
    # An engine flips only the closest few peaks. Flipping all within reach would crowd those out of the picked rows.
    of_peaks = {decision: width for decision, width in of_others.items() if decision.extremum}
    closest = [{decision: width * share for decision, width in of_peaks.items()} for share in _PEAK_SHARES if of_peaks]
    return [*alone, *closest, widths, of_others, of_pickers]


def _coefficients(decision: Decision, scores: Array, clamped: Array, noise: float) -> Array:
    """Return how far rounding may move a decision's scores. A probability's error arises in its logit."""
    if scores.dtype.kind != "f" or (rectifies_an_output(decision.node) and not _is_sparse(scores)):
        return np.zeros(3)
    if not decision.is_computed:
        return np.array([_TIE_BREAK * spread(scores), 0, 0])
    if decision.is_probability:
        return np.array([noise * _PROBABILITY_RESOLUTION, noise * max(spread(logit(scores)), 1), noise])
    scale = spread(scores, LOGIT_UNIT if decision.is_ranking else math.inf)
    if decision.clamp and scores.size:
        # A long tail that the clamp cuts off, such as an exponential's, says nothing of the other scores' errors.
        scale = min(scale, max(spread(clamped), _TAIL * float(np.median(np.abs(scores)))))
    return np.array([noise * scale, 0, noise])
