"""Compares a converted graph with its source on a few samples, as `verify` would but to a tighter limit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from modelgym_cli.cpu.model import CpuModel
from modelgym_cli.cpu.reference import Reference
from modelgym_cli.graph.precision.summary import effective_precision
from modelgym_cli.graph.randomness import seed_random_nodes
from modelgym_cli.graph.source import Source
from modelgym_cli.metrics.expected import Expected
from modelgym_cli.metrics.results import OutputResult
from modelgym_cli.metrics.scorecard import Criteria, Scorecard
from modelgym_cli.metrics.tolerances import Tolerances, tolerances_for
from modelgym_cli.rewriting.calibration.reservoir import bytes_in
from modelgym_cli.tensors.feeds import Feed

# A language model's logits take hundreds of megabytes for one sample.
_MOST_OUTPUT_BYTES = 256 * 2**20
# An engine moves a score further than the simulation does, so fewer of the simulation's changes pass for close calls.
_SHARE_OF_NOISE = 1 / 2


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """How each output of a simulated graph compared with the source's."""

    outputs: tuple[OutputResult, ...]

    @property
    def passed(self) -> bool:
        """Whether every output kept to its limits."""
        return all(output.passed for output in self.outputs)

    @property
    def worst(self) -> OutputResult:
        """The output that failed by most, or else that is furthest off."""
        return max(self.outputs, key=lambda output: (not output.passed, output.relative_l2 or 0))


class SimulationCheck:
    """Holds the source's results on some samples, against which any number of graphs can be judged."""

    def __init__(self, source: Source, samples: Sequence[Feed], precision: str) -> None:
        """Run the source. `precision` is the narrowest type of the graphs to come."""
        source = source.clone()
        seed_random_nodes(source.model, 0)
        self._reference = Reference(source, _tolerances(precision).noise)
        self._runs: list[tuple[Feed, Expected]] = []
        room = _MOST_OUTPUT_BYTES
        for feed in samples:
            expected = self._reference.run(feed)
            self._runs.append((feed, expected))
            room -= bytes_in(expected.outputs)
            if room < 0:
                break

    @property
    def samples(self) -> int:
        """The number of samples that a graph is judged on."""
        return sum(expected.batch or 1 for _, expected in self._runs)

    def judge(self, converted: ir.Model, share_of_limit: float) -> Verdict:
        """Simulate a graph's rounding, which uses the graph up, and hold it to a share of its precision's limit."""
        tolerances = _tolerances(effective_precision(converted))
        seed_random_nodes(converted, 0)
        simulation = CpuModel.rounded(converted)
        scorecards: dict[str, Scorecard] = {}
        for number, (feed, expected) in enumerate(self._runs, start=1):
            actual = simulation.run(feed)
            settled = self._reference.settle(feed, expected, actual)
            for name, array in settled.outputs.items():
                # Where the source itself gives NaN there is no right result.
                if array.dtype.kind == "f" and np.isnan(array).any():
                    continue
                if name not in scorecards:
                    scorecards[name] = Scorecard(name, settled, Criteria(tolerances=tolerances))
                scorecards[name].add(f"sample {number}", settled, actual)
        limit = share_of_limit * tolerances.ceiling
        return Verdict(outputs=tuple(scorecard.judge(limit) for scorecard in scorecards.values()))


def _tolerances(precision: str) -> Tolerances:
    engine = tolerances_for(precision, tf32=True)
    return replace(engine, noise=engine.noise * _SHARE_OF_NOISE)
