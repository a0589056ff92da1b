"""Tallies one stage's errors over all the cases, and decides each stage's limit and what a failure is blamed on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from modelgym_cli.api.verify.cases import Case
from modelgym_cli.api.verify.expectation import Expectation
from modelgym_cli.api.verify.results import Blame, StageName, StageResult
from modelgym_cli.api.verify.tolerances import PADDING_LIMIT, SIMULATION_ALLOWANCE
from modelgym_cli.metrics.tensor_error import ErrorTally, Tolerance
from modelgym_cli.tensors.feeds import Feed


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """One run of one stage. The outputs are empty unless a failure is to be saved."""

    case: Case
    expected: Feed
    actual: Feed


class Stage:
    """One comparison, such as the engine against the source, tallied for each output."""

    def __init__(self, name: StageName, description: str, tolerance: Tolerance | None, keep_outputs: bool) -> None:
        self.name = name
        self.tallies: dict[str, ErrorTally] = {}
        self._description = description
        self._tolerance = tolerance
        self._keep_outputs = keep_outputs
        self._worst_severity: dict[str, float] = {}
        self._worst_run: dict[str, Evidence] = {}

    def add(self, case: Case, expected: Feed, actual: Feed) -> None:
        """Tally one run, and remember it for each output on which it is the worst so far."""
        if self._keep_outputs:
            evidence = Evidence(case=case, expected=expected, actual=actual)
        else:
            evidence = Evidence(case=case, expected={}, actual={})
        for name in expected:
            tally = self.tallies.setdefault(name, ErrorTally(name, self._tolerance))
            severity = tally.add(case.name, expected[name], actual[name], case.batch)
            if severity > self._worst_severity.get(name, -1):
                self._worst_severity[name] = severity
                self._worst_run[name] = evidence

    def evidence(self, output: str) -> Evidence:
        """Return the run on which this output was furthest off."""
        return self._worst_run[output]

    def worst_error(self, output: str) -> float | None:
        """Return the worst sample's relative L2 error, or None if the output has none."""
        return self.tallies[output].worst_error() if output in self.tallies else None

    def judge(self, limit_for: Callable[[str], float]) -> StageResult:
        """Hold each output to its limit."""
        outputs = tuple(tally.judge(limit_for(name)) for name, tally in self.tallies.items())
        return StageResult(self.name, self._description, outputs)


def judge_stages(
    stages: Mapping[StageName, Stage], expectation: Expectation, export_limit: float
) -> tuple[list[StageResult], list[Blame]]:
    """Return the result of each stage that ran, and the causes of those that failed."""
    judge = _Judge(stages, expectation, export_limit)
    results: list[StageResult] = []
    blame: list[Blame] = []
    for stage in stages.values():
        # A graph that is only similar to the engine's sets the engine's limit, and is not itself under test.
        is_only_a_yardstick = stage.name == StageName.GRAPH and expectation.recipe is None
        if not stage.tallies or is_only_a_yardstick:
            continue
        result = judge.result_of(stage)
        results.append(result)
        if not result.passed and (cause := judge.blame_for(stage)) not in blame:
            blame.append(cause)
    return results, blame


class _Judge:
    """Holds the graph to what the precision may cost, and the engine to what the graph really costs."""

    def __init__(self, stages: Mapping[StageName, Stage], expectation: Expectation, export_limit: float) -> None:
        self._stages = stages
        self._tolerances = expectation.tolerances
        self._is_engines_own_graph = expectation.recipe is not None
        self._export_limit = export_limit
        self._graph = stages.get(StageName.GRAPH)
        self._failed_in_graph = _failed_outputs(self.result_of(self._graph)) if self._graph else set()

    def result_of(self, stage: Stage) -> StageResult:
        return stage.judge(lambda output: self._limit(stage.name, output))

    def _limit(self, stage: StageName, output: str) -> float:
        if stage == StageName.SOURCE:
            return self._export_limit
        if stage == StageName.GRAPH:
            return self._tolerances.ceiling
        if stage == StageName.PADDING:
            # Masked values add exactly nothing, so only the engine's run-to-run variation can move the result.
            variation = self._stages[StageName.REPEATS].worst_error(output) or 0
            return max(PADDING_LIMIT, SIMULATION_ALLOWANCE * variation)
        engine_limit = min(self._tolerances.ceiling, self._explained_error(output))
        if stage in (StageName.ENGINE, StageName.ONNX):
            return engine_limit
        # An engine against itself may differ by reordered rounding, and by no more.
        return engine_limit / SIMULATION_ALLOWANCE

    def _explained_error(self, output: str) -> float:
        """Return the error that the simulated rounding accounts for."""
        simulated = self._graph.worst_error(output) if self._graph else None
        if simulated is None or (output in self._failed_in_graph and not self._is_engines_own_graph):
            return self._tolerances.ceiling
        return max(self._tolerances.floor, SIMULATION_ALLOWANCE * simulated)

    def blame_for(self, stage: Stage) -> Blame:
        if stage.name == StageName.SOURCE:
            return Blame.EXPORT
        if stage.name == StageName.GRAPH:
            return Blame.PRECISION
        if stage.name not in (StageName.ENGINE, StageName.ONNX):
            return Blame.ENGINE
        unexplained = _failed_outputs(stage.judge(self._explained_error))
        if self._is_engines_own_graph:
            unexplained -= self._failed_in_graph
        return Blame(stage.name) if unexplained else Blame.PRECISION


def _failed_outputs(result: StageResult) -> set[str]:
    return {output.name for output in result.outputs if not output.passed}
