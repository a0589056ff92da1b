"""Measures which parts of a graph lose most in fp16, by simulating it with each part left in fp32."""

import glob
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.formats.rewrite_report import Measurements
from modelgym_cli.graph.analysis.magnitudes import Magnitudes
from modelgym_cli.graph.editing import MOVES_VALUES, op_of
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.tensor_error import ErrorTally
from modelgym_cli.rewriting.calibration.observe import observe
from modelgym_cli.rewriting.pipeline import rewrite
from modelgym_cli.rewriting.repairs import repair_source
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.tensors.batching import chunks
from modelgym_cli.tensors.feeds import Feed
from modelgym_cli.trt.sdk import ANY_SDK

# Some of a graph's nodes, as globs for `keep_fp32`.
_Part = tuple[str, ...]

_MOST_RUNS_OF_NODES = 12
_MOST_OPERATORS = 4
_WEIGHT_LAYERS = frozenset({"Conv", "Gemm", "MatMul"})
# A real engine rounds inside its kernels too, so the simulation must leave it room.
_SHARES_OF_BUDGET = (0.7, 0.35)
# The start of a name such as /encoder/layer.3/attention/MatMul, up to and with its number.
_NUMBERED_BLOCK = re.compile(r".*?[./]\d+[./]")


def nodes_to_keep(path: Path, feeds: Sequence[Feed], max_error: float) -> list[list[str]]:
    """Return sets of globs for `keep_fp32` that bring the simulated error under `max_error`, the smallest first."""
    simulation = _Simulation(Source.open(path), feeds)
    most_sensitive_first = sorted(simulation.parts, key=lambda part: simulation.error_keeping([part]))
    glob_sets: list[list[str]] = []
    for share in _SHARES_OF_BUDGET:
        globs = list(_globs_of(_fewest_parts(simulation, most_sensitive_first, share * max_error)))
        if globs and globs not in glob_sets:
            glob_sets.append(globs)
    return glob_sets


class _Simulation:
    """Runs fp16 rewrites of one model on the CPU, and compares them with the model itself."""

    def __init__(self, source: Source, feeds: Sequence[Feed]) -> None:
        self._source = source.clone()
        repair_source(self._source, ANY_SDK.repairs, None, check=False)
        self._feeds = feeds
        self._errors: dict[tuple[str, ...], float] = {}
        model = self._source.clone().model
        self._measured = Measurements(observe(model, source.signature, feeds).extreme_amax())
        self.parts = _split_into_parts(model)
        exact = CpuModel.exact(model)
        self._expected = [exact.run(feed) for feed in feeds]

    def error_keeping(self, parts: Sequence[_Part]) -> float:
        """Return the worst sample's relative L2 error with these parts in fp32. A NaN counts as infinite."""
        globs = _globs_of(parts)
        if globs not in self._errors:
            self._errors[globs] = self._simulate(globs)
        return self._errors[globs]

    def _simulate(self, keep_fp32: tuple[str, ...]) -> float:
        rewritten = self._source.clone()
        rewrite(rewritten, PrecisionSettings(keep_fp32=keep_fp32), measured=self._measured)
        model = CpuModel.rounded(rewritten.model)
        tallies = {name: ErrorTally(name) for name in self._expected[0]}
        for feed, expected in zip(self._feeds, self._expected, strict=True):
            for name, actual in model.run(feed).items():
                rows = len(actual) if actual.ndim else None
                tallies[name].add("", expected[name], actual, rows)
        results = [tally.judge(math.inf) for tally in tallies.values()]
        if not all(result.passed for result in results):
            return math.inf
        return max(result.relative_l2 or 0 for result in results)


def _fewest_parts(simulation: _Simulation, ranked: Sequence[_Part], max_error: float) -> list[_Part]:
    """Add parts in order until the error is small enough, and drop those that prove needless.

    The result is empty if all the parts together are not enough.
    """
    kept = []
    for part in ranked:
        kept.append(part)
        if simulation.error_keeping(kept) <= max_error:
            break
    else:
        return []
    # Two parts may help only together, and those ranked between them not at all.
    for part in kept[:-1]:
        others = [other for other in kept if other is not part]
        if simulation.error_keeping(others) <= max_error:
            kept = others
    return kept


def _globs_of(parts: Sequence[_Part]) -> tuple[str, ...]:
    return tuple(itertools.chain.from_iterable(parts))


def _split_into_parts(model: ir.Model) -> list[_Part]:
    """Return the parts to try in fp32: runs of neighbouring nodes, and then all nodes of one operator."""
    activations = Magnitudes(model).activations
    nodes = [node for node in model.graph if activations.intersection(node.outputs)]
    return _runs_of_nodes(nodes) + _commonest_operators(nodes)


def _runs_of_nodes(nodes: Sequence[ir.Node]) -> list[_Part]:
    globs = list(dict.fromkeys(map(_block_or_name, nodes)))
    run_length = max(1, math.ceil(len(globs) / _MOST_RUNS_OF_NODES))
    return [tuple(run) for run in chunks(globs, run_length)]


def _block_or_name(node: ir.Node) -> str:
    """Return a glob for the numbered block that the node is in, or the node's name if that shows none."""
    name = node.name or ""
    block = _NUMBERED_BLOCK.match(name)
    return f"{glob.escape(block[0])}*" if block else name


def _commonest_operators(nodes: Sequence[ir.Node]) -> list[_Part]:
    left_out = MOVES_VALUES | _WEIGHT_LAYERS
    counts = Counter(op_of(node) for node in nodes if op_of(node) not in left_out)
    return [(operator,) for operator, _ in counts.most_common(_MOST_OPERATORS) if "::" not in operator]
