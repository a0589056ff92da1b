"""Finds the first node at which two results part, by bisecting the graph."""

import logging
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modelgym_cli import progress
from modelgym_cli.api.verify.cases import Case
from modelgym_cli.api.verify.expectation import Recipe
from modelgym_cli.api.verify.results import Location
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.errors import MgymError
from modelgym_cli.formats.rewrite_report import Measurements
from modelgym_cli.graph.analysis.magnitudes import is_float
from modelgym_cli.graph.precision.masks import MASK_MAGNITUDE
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.tensor_error import ErrorTally
from modelgym_cli.rewriting.calibration.observe import observe
from modelgym_cli.tensors.feeds import Array, Feed

_log = logging.getLogger(__name__)

# Runs a graph on one input: the simulation, or a build and a run of a real engine.
Runner = Callable[[ir.Model, Feed], Feed]
# At or below this a value is a mask's, whose exact size the rewrite changes on purpose.
_MASKED = -MASK_MAGNITUDE[ir.DataType.FLOAT16] / 2


def simulate(model: ir.Model, feed: Feed) -> Feed:
    return CpuModel.rounded(model).run(feed)


class Locator:
    """Compares the source graph with what `run` makes of the rewritten one, on one failing case."""

    def __init__(self, recipe: Recipe, run: Runner, case: Case, output: str, limit: float) -> None:
        self._recipe, self._run, self._case, self._output, self._limit = recipe, run, case, output, limit
        self.trials = 0
        source = self._source()
        present = {value.name for node in recipe.make()[0].graph for value in node.outputs}
        self._nodes = [
            node for node in source.graph if any(is_float(value) and value.name in present for value in node.outputs)
        ]
        self._cuts = _Cuts(source, present)

    def _source(self) -> ir.Model:
        model = Source.open(self._recipe.path).model
        normalize(model)
        return model

    def locate(self, cases: Iterable[Case], is_engine: bool) -> Location:
        with progress.task("Locating the fault"):
            if is_engine and not self._trial(self._recipe, [])[0]:
                remark = "An engine built again from the same graph and settings is right. Build it again."
                return Location(None, None, self.trials, remark=remark)
            # The first position after which something is off lies in low..high.
            low, high, hidden = 0, len(self._nodes) - 1, False
            while low < high:
                middle = (low + high) // 2
                still_fails, parted = self._trial(self._recipe, self._cuts.after(self._nodes[middle]))
                if not still_fails and not parted:
                    # Exposing these tensors broke up the fused kernel that is at fault, so it spans this point.
                    low, high, hidden = middle, middle, True
                else:
                    low, high = (low, middle) if parted else (middle + 1, high)
            node = self._nodes[low]
            names, mends = self._remedy(low, [] if is_engine else self._out_of_range(cases))
        remark = (
            "Exposing the tensors after this node hid the fault: that changes how TensorRT fuses the nodes here. "
            "The fault is in a fused kernel at or near it."
        )
        flags = " ".join(f"--keep-fp32 {shlex.quote(name)}" for name in names)
        return Location(
            node.name, node.op_type, self.trials, hidden, tuple(names), flags, mends, remark if hidden else ""
        )

    def _trial(self, recipe: Recipe, tensors: Sequence[str]) -> tuple[bool, bool]:
        """Whether the output is still wrong with these tensors exposed, and whether any of them is."""
        self.trials += 1
        feed = self._case.feed
        expected = CpuModel.exact(_exposing(self._source(), tensors)).run(feed)
        actual = self._run(_exposing(recipe.make()[0], tensors), feed)
        return (
            self._differs(expected[self._output], actual[self._output]),
            any(self._differs(*_unmasked(expected[name], actual[name])) for name in tensors),
        )

    def _differs(self, expected: Array, actual: Array) -> bool:
        tally = ErrorTally("")
        tally.add("", expected, actual, self._case.batch)
        return not tally.judge(self._limit).passed

    def _out_of_range(self, cases: Iterable[Case]) -> list[str]:
        """The nodes that --calib-data would have kept, had it been given the check's own inputs."""
        signature = Source.open(self._recipe.path).signature
        feeds = (
            case.feed for group in ([self._case], cases) for case in group if not case.optional or case is self._case
        )
        peaks = observe(self._source(), signature, feeds).extreme_amax()
        measured = replace(self._recipe.measured or Measurements(), peaks=peaks)
        known = {node.name for node in self._source().graph} - {node.name for node in self._recipe.make()[1].kept}
        return [node.name for node in replace(self._recipe, measured=measured).make()[1].kept if node.name in known]

    def _remedy(self, first: int, out_of_range: list[str]) -> tuple[list[str], bool]:
        """The fewest nodes, of the sets tried, that mend the failing case in fp32."""
        names = [node.name or "" for node in self._nodes]
        windows = [
            names[first : first + 1],
            names[max(0, first - 1) : first + 3],
            names[max(0, first - 4) : first + 12],
        ]
        for candidate in [out_of_range, *windows] if out_of_range else windows:
            try:
                if not self._trial(self._recipe.keeping_fp32(candidate), [])[0]:
                    return candidate, True
            except MgymError as error:
                _log.debug("%s", error.message)
        return out_of_range or windows[0], False


class _Cuts:
    """The tensors that are alive after each node. Whatever has gone wrong by then is in one of them."""

    def __init__(self, source: ir.Model, present: set[str | None]) -> None:
        self._order = {node: index for index, node in enumerate(source.graph)}
        self._spans = {
            value.name or "": (index, self._last_use(value))
            for node, index in self._order.items()
            for value in node.outputs
            if is_float(value) and value.name in present
        }

    def _last_use(self, value: ir.Value) -> int:
        end = len(self._order)
        return end if value.is_graph_output() else max((self._order.get(n, end) for n in value.consumers()), default=0)

    def after(self, node: ir.Node) -> list[str]:
        at = self._order[node]
        return [name for name, (made, used) in self._spans.items() if made <= at < used or made == at]


def _exposing(model: ir.Model, names: Sequence[str]) -> ir.Model:
    values = {value.name: value for node in model.graph for value in node.outputs}
    model.graph.outputs.extend([values[name] for name in names if not values[name].is_graph_output()])
    return model


def _unmasked(expected: Array, actual: Array) -> tuple[Array, Array]:
    if expected.size != actual.size:
        return expected, actual
    # A speed rewrite may have flattened it.
    actual = actual.astype(np.float32).reshape(expected.shape)
    masked = (expected <= _MASKED) & (actual <= _MASKED) & (np.isfinite(actual) | np.isinf(expected))
    return np.where(masked, 0, expected), np.where(masked, 0, actual)
