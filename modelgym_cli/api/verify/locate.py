"""Finds the first node at which the source and the rewritten graph diverge, by bisecting the graph."""

import logging
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import onnx_ir as ir

from modelgym_cli import progress
from modelgym_cli.api.compile import compile_model
from modelgym_cli.api.verify.cases import Case
from modelgym_cli.api.verify.results import Location
from modelgym_cli.api.verify.under_test import ModelUnderTest
from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.cpu.reference import Reference
from modelgym_cli.errors import MgymError
from modelgym_cli.formats.manifest import Manifest
from modelgym_cli.formats.rewrite_report import Measurements
from modelgym_cli.graph.analysis.magnitudes import is_float
from modelgym_cli.graph.cloning import clone_model
from modelgym_cli.graph.precision.masks import MASK_MAGNITUDE
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.scorecard import Criteria, Scorecard
from modelgym_cli.metrics.tensor_error import ErrorTally
from modelgym_cli.rewriting.calibration.observe import observe
from modelgym_cli.rewriting.recipe import Recipe
from modelgym_cli.settings.builder import BuilderSettings
from modelgym_cli.settings.engine import EngineOptions
from modelgym_cli.tensors.engine_io import EngineIo, widened
from modelgym_cli.tensors.feeds import Array, Feed
from modelgym_cli.trt.builder.compiler import Compiler
from modelgym_cli.trt.runtime.engine import open_engine
from modelgym_cli.trt.sdk import load_sdk

_log = logging.getLogger(__name__)

# Runs a rewritten graph once: in the simulation, or as an engine that is built for the purpose.
RunGraph = Callable[[ir.Model, Feed], Feed]

# A value at or below this is a mask's, whose exact size the rewrite changes on purpose.
_MASKED = -MASK_MAGNITUDE[ir.DataType.FLOAT16] / 2
# The sets of nodes to try in fp32, as (nodes before the first wrong one, nodes from it on).
_WINDOWS = ((0, 1), (1, 3), (4, 12))
_HIDDEN_BY_FUSION = (
    "Exposing the tensors after this node hid the fault: that changes how TensorRT fuses the nodes here. "
    "The fault is in a fused kernel at or near it."
)


@dataclass(frozen=True, kw_only=True)
class Failure:
    """An output that is over its limit on one case."""

    case: Case
    output: str
    limit: float
    criteria: Criteria
    io: EngineIo = field(default_factory=EngineIo)
    """How the case's inputs become the rewritten graph's."""


@dataclass(frozen=True, kw_only=True)
class _Trial:
    output_is_wrong: bool
    exposed_is_wrong: bool
    """Whether any of the inner tensors that the trial exposed is wrong."""


def simulate(model: ir.Model, feed: Feed) -> Feed:
    """Run a rewritten graph on the CPU, with its rounding simulated."""
    return CpuModel.rounded(model).run(feed)


def run_as_engine(recipe: Recipe, manifest: Manifest | None, options: EngineOptions) -> RunGraph:
    """Return a function that builds a graph with the settings of the engine under test, and runs it once."""
    assert recipe.profile is not None
    settings = BuilderSettings.from_effective(manifest.settings if manifest else {}, options.plugins)
    profiles = manifest.profiles if manifest else (recipe.profile,)
    sdk = load_sdk(options.sdk, prefer=manifest.sdk["name"] if manifest else None)

    def run(model: ir.Model, feed: Feed) -> Feed:
        with Compiler(sdk, settings, tf32=recipe.settings.tf32, device=options.device) as compiler:
            plan = compile_model(compiler, model, profiles)
        with open_engine(plan, options, manifest) as engine:
            return ModelUnderTest(runner=engine, description="the rebuilt engine").run(feed)

    return run


class Locator:
    """Compares the source graph with what `run` makes of the rewritten one, on one failing case.

    Every trial works on clones of the source that is already open, so the file is not parsed again.
    """

    def __init__(self, source: Source, recipe: Recipe, run: RunGraph, failure: Failure) -> None:
        self._source = source
        self._recipe = recipe
        self._run = run
        self._failure = failure
        self._trials = 0
        self._count_trials: Callable[[int], None] = lambda trials: None
        self._reference = source.clone().model
        normalize(self._reference)
        self._judge = Reference(source, failure.criteria.tolerances.noise, failure.criteria.budget)
        self._expected = self._judge.run(failure.case.feed)
        self._rewritten = recipe.apply(source)
        self._live = _LiveTensors(self._reference, _tensors_by_name(self._rewritten.model))

    def locate_in_graph(self, other_cases: Iterable[Case]) -> Location:
        """Locate a fault of the precision. The other cases help to find every node that overflows."""
        with progress.task("Locating the fault") as self._count_trials:
            position, hidden = self._bisect()
            return self._location(position, hidden, self._out_of_range_nodes(other_cases))

    def locate_in_engine(self) -> Location:
        """Locate a fault of the engine, if building it again repeats the fault."""
        with progress.task("Locating the fault") as self._count_trials:
            if not self._trial(self._rewritten.model).output_is_wrong:
                remark = "An engine built again from the same graph and settings is right. Build it again."
                return Location(node=None, op=None, trials=self._trials, remark=remark)
            position, hidden = self._bisect()
            return self._location(position, hidden, out_of_range=[])

    def _bisect(self) -> tuple[int, bool]:
        """Return the position of the first node after which a tensor is wrong, and whether exposing hid the fault."""
        low, high = 0, len(self._live.nodes) - 1
        while low < high:
            middle = (low + high) // 2
            trial = self._trial(self._rewritten.model, self._live.after(self._live.nodes[middle]))
            if trial.exposed_is_wrong:
                high = middle
            elif trial.output_is_wrong:
                low = middle + 1
            else:
                # Exposing these tensors broke up the fused kernel that is at fault, so that kernel spans this node.
                return middle, True
        return low, False

    def _location(self, position: int, hidden: bool, out_of_range: list[str]) -> Location:
        """Describe the node at `position`, with the first of a few sets of nodes that fixes the failure in fp32."""
        names = [node.name or "" for node in self._live.nodes]
        candidates = [names[max(0, position - before) : position + after] for before, after in _WINDOWS]
        if out_of_range:
            candidates.insert(0, out_of_range)
        fix = next((nodes for nodes in candidates if self._is_fixed_by(nodes)), None)
        keep_fp32 = fix or candidates[0]
        node = self._live.nodes[position]
        return Location(
            node=node.name,
            op=node.op_type,
            trials=self._trials,
            hidden=hidden,
            keep_fp32=tuple(keep_fp32),
            suggestion=" ".join(f"--keep-fp32 {shlex.quote(name)}" for name in keep_fp32),
            mends=fix is not None,
            remark=_HIDDEN_BY_FUSION if hidden else "",
        )

    def _is_fixed_by(self, fp32_nodes: Sequence[str]) -> bool:
        try:
            graph = self._recipe.keeping_fp32(fp32_nodes).apply(self._source)
            return not self._trial(graph.model).output_is_wrong
        except MgymError as error:
            _log.debug("%s", error.message)
            return False

    def _out_of_range_nodes(self, other_cases: Iterable[Case]) -> list[str]:
        """Return the nodes that --calib-data would have kept in fp32, had it been given the check's own inputs."""
        feeds = chain([self._failure.case.feed], (case.feed for case in other_cases if not case.optional))
        amax = observe(self._reference, self._source.signature, feeds).extreme_amax()
        measurements = replace(self._recipe.measurements or Measurements(), peaks=amax)
        kept = replace(self._recipe, measurements=measurements).apply(self._source).report.kept
        already_kept = {node.name for node in self._rewritten.report.kept}
        in_source = {node.name for node in self._reference.graph}
        lineage = self._rewritten.repaired.lineage
        names = (lineage.origin_of(node.name).nodes[0] for node in kept if node.name not in already_kept)
        return [name for name in dict.fromkeys(names) if name in in_source]

    def _trial(self, rewritten: ir.Model, exposed: Sequence[str] = ()) -> _Trial:
        self._trials += 1
        self._count_trials(1)
        feed = self._failure.case.feed
        expected = CpuModel.exact(_clone_with_outputs(self._reference, exposed)).run(feed) if exposed else {}
        actual = widened(self._run(_clone_with_outputs(rewritten, exposed), self._failure.io.to_engine(feed)))
        return _Trial(
            output_is_wrong=self._still_fails(actual),
            exposed_is_wrong=any(self._differs(*_without_masks(expected[name], actual[name])) for name in exposed),
        )

    def _still_fails(self, actual: Feed) -> bool:
        failure = self._failure
        expected = self._judge.settle(failure.case.feed, self._expected, actual)
        scorecard = Scorecard(failure.output, expected, failure.criteria)
        scorecard.add(failure.case.name, expected, actual)
        return not scorecard.judge(failure.limit).passed

    def _differs(self, expected: Array, actual: Array) -> bool:
        tally = ErrorTally("")
        tally.add("", expected, actual, self._failure.case.batch)
        return not tally.judge(self._failure.limit).passed


class _LiveTensors:
    """Knows which float tensors are live after each node. Whatever has gone wrong by then is in one of them."""

    def __init__(self, source: ir.Model, comparable: Mapping[str, ir.Value]) -> None:
        """Follow only the tensors in `comparable`, which are those that the rewritten graph has too."""
        self._position = {node: index for index, node in enumerate(source.graph)}
        self._live_during: dict[str, range] = {}
        self.nodes: list[ir.Node] = []
        """The nodes that make such a tensor, in order."""
        for node, position in self._position.items():
            values = [value for value in node.outputs if value.name in comparable]
            # The source has no types after an operator that ONNX lacks, but the repaired graph has.
            values = [value for value in values if is_float(value if value.type else comparable[value.name or ""])]
            if values:
                self.nodes.append(node)
            for value in values:
                self._live_during[value.name or ""] = range(position, max(position + 1, self._last_use(value)))

    def _last_use(self, value: ir.Value) -> int:
        end = len(self._position)
        if value.is_graph_output():
            return end
        # A reader inside a subgraph has no position here.
        return max((self._position.get(reader, end) for reader in value.consumers()), default=0)

    def after(self, node: ir.Node) -> list[str]:
        """Return the names of the tensors that this node has made, or that a later one still reads."""
        return [name for name, positions in self._live_during.items() if self._position[node] in positions]


def _tensors_by_name(model: ir.Model) -> dict[str, ir.Value]:
    tensors = {}
    for node in model.graph:
        for value in node.outputs:
            tensors[value.name or ""] = value
    return tensors


def _clone_with_outputs(model: ir.Model, names: Sequence[str]) -> ir.Model:
    clone = clone_model(model)
    tensors = _tensors_by_name(clone)
    clone.graph.outputs.extend([tensors[name] for name in names if not tensors[name].is_graph_output()])
    return clone


def _without_masks(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Set the positions that both sides have masked to zero."""
    if expected.size != actual.size:
        return expected, actual
    # A speed rewrite may have flattened the tensor.
    actual = actual.astype(np.float32).reshape(expected.shape)
    overflowed = np.isinf(actual) & np.isfinite(expected)
    masked = (expected <= _MASKED) & (actual <= _MASKED) & ~overflowed
    return np.where(masked, 0, expected), np.where(masked, 0, actual)
