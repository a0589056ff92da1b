"""Measures which parts of a graph lose most in fp16, by simulating it with each part left in fp32."""

import functools
import glob
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.formats.rewrite_report import Measurements
from modelgym_cli.graph.analysis.magnitudes import Magnitudes
from modelgym_cli.graph.editing import MOVES_VALUES, op_of
from modelgym_cli.graph.repair.normalize import normalize
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.tensor_error import ErrorTally
from modelgym_cli.rewriting.calibration.observe import observe
from modelgym_cli.rewriting.pipeline import rewrite
from modelgym_cli.settings.precision import PrecisionSettings
from modelgym_cli.tensors.feeds import Feed

_MOST_PARTS = 12
# A real engine rounds inside its kernels too, so the simulation must leave it room.
_SHARES_OF_BUDGET = (0.7, 0.35)
_NUMBERED_BLOCK = re.compile(r".*?[./]\d+[./]")


def nodes_to_keep(path: Path, feeds: Sequence[Feed], max_error: float) -> list[list[str]]:
    """Sets of globs for `--keep-fp32`, the smallest first."""
    source = Source.open(path)
    normalize(source.model)
    measured = Measurements(observe(source.model, source.signature, feeds).extreme_amax())
    parts, exact = _parts(source.model), CpuModel.exact(source.model)
    expected = [exact.run(feed) for feed in feeds]
    del exact

    @functools.cache
    def error(globs: tuple[str, ...]) -> float:
        fresh = Source.open(path)
        rewrite(fresh, PrecisionSettings(keep_fp32=globs), measured=measured)
        model, tallies = CpuModel.rounded(fresh.model), {name: ErrorTally(name) for name in expected[0]}
        for feed, outputs in zip(feeds, expected, strict=True):
            for name, array in model.run(feed).items():
                tallies[name].add("", outputs[name], array, len(array) if array.ndim else None)
        results = [tally.judge(float("inf")) for tally in tallies.values()]
        return max(result.relative_l2 or 0 if result.passed else float("inf") for result in results)

    ranked = sorted(parts, key=error)
    found: list[list[str]] = []
    for aim in (max_error * share for share in _SHARES_OF_BUDGET):
        count = next((n for n in range(1, len(ranked) + 1) if error(_joined(ranked[:n])) <= aim), 0)
        kept = ranked[:count]
        # Two parts may help only together, and those ranked between them not at all.
        for part in kept[:-1]:
            if error(_joined(rest := [each for each in kept if each is not part])) <= aim:
                kept = rest
        if kept and (globs := list(_joined(kept))) not in found:
            found.append(globs)
    return found


def _joined(parts: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(pattern for part in parts for pattern in part)


def _parts(model: ir.Model) -> list[tuple[str, ...]]:
    """Runs of numbered blocks, or of nodes where names show none, and then the commonest operators."""
    activations = Magnitudes(model).activations
    nodes = [node for node in model.graph if activations.intersection(node.outputs)]
    blocks = [_NUMBERED_BLOCK.match(node.name or "") for node in nodes]
    names = [
        glob.escape(found[0]) + "*" if found else node.name or "" for node, found in zip(nodes, blocks, strict=True)
    ]
    names = list(dict.fromkeys(names))
    size = -(-len(names) // _MOST_PARTS) or 1
    operators = Counter(op_of(node) for node in nodes if op_of(node) not in MOVES_VALUES | {"Conv", "Gemm", "MatMul"})
    return [tuple(names[start : start + size]) for start in range(0, len(names), size)] + [
        (operator,) for operator, _ in operators.most_common(4) if "::" not in operator
    ]
