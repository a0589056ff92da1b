"""Tallies one stage's errors over all the cases, and decides each stage's limit and what a failure is blamed on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from modelgym_cli.api.verify.cases import Case
from modelgym_cli.api.verify.expectation import Expectation
from modelgym_cli.api.verify.results import Blame, StageName, StageResult
from modelgym_cli.metrics.expected import Expected
from modelgym_cli.metrics.results import OutputResult
from modelgym_cli.metrics.scorecard import Criteria, Scorecard
from modelgym_cli.metrics.tolerances import (
    NORMALIZATION_LIMIT,
    PADDING_ALLOWANCE,
    PADDING_LIMIT,
    ROUNDING_ALLOWANCE,
    ROUNDING_CEILING,
    SHARE_AGAINST_ITSELF,
    SIMULATION_ALLOWANCE,
    tolerances_for,
)
from modelgym_cli.settings.budget import Budget
from modelgym_cli.tensors.feeds import Feed

_AGAINST_THE_SOURCE = (StageName.GRAPH, StageName.ENGINE, StageName.ONNX)
_PACKING_STAGES = (StageName.NEIGHBOURS, StageName.COMPANY)


@dataclass(frozen=True, kw_only=True)
class StageRun:
    """One run of one stage. The outputs are empty unless a failure is to be saved."""

    case: Case
    expected: Feed
    actual: Feed


class Stage:
    """One comparison, such as the engine against the source, with a scorecard for each output."""

    def __init__(self, name: StageName, description: str, criteria: Criteria, keep_outputs: bool) -> None:
        self.name = name
        self.scorecards: dict[str, Scorecard] = {}
        self.baseline: Stage | None = None
        """For the dequantization stage, the errors that rounding alone causes. They set its limit."""
        self._description = description
        # The budget says what may be lost against the source, and not how far an engine may stray from itself.
        self._criteria = criteria if name in _AGAINST_THE_SOURCE else replace(criteria, budget=Budget())
        if name == StageName.DEQUANTIZATION:
            # --atol and --rtol are for the engine too. Here the file's noise is the only fair limit.
            self._criteria = replace(self._criteria, allclose=None)
        self._keep_outputs = keep_outputs
        self._worst_severity: dict[str, float] = {}
        self._worst_runs: dict[str, StageRun] = {}

    def add(self, case: Case, expected: Expected, actual: Feed) -> None:
        """Tally one run, and remember it for each output on which it is the worst so far."""
        if self._keep_outputs:
            this_run = StageRun(case=case, expected=expected.unsettled or expected.outputs, actual=actual)
        else:
            this_run = StageRun(case=case, expected={}, actual={})
        for name in expected.outputs:
            if name not in self.scorecards:
                self.scorecards[name] = Scorecard(name, expected, self._criteria)
            severity = self.scorecards[name].add(case.name, expected, actual)
            if severity > self._worst_severity.get(name, -1):
                self._worst_severity[name] = severity
                self._worst_runs[name] = this_run

    def worst_run(self, output: str) -> StageRun:
        """Return the run on which this output was furthest off."""
        return self._worst_runs[output]

    def worst_error(self, output: str) -> float | None:
        """Return the worst sample's relative L2 error, or None if the output has none."""
        return self.scorecards[output].worst_error() if output in self.scorecards else None

    def judge(self, limit_for: Callable[[str], float]) -> StageResult:
        """Hold each output to its limit."""
        outputs = tuple(scorecard.judge(limit_for(name)) for name, scorecard in self.scorecards.items())
        return StageResult(self.name.value, self._description, outputs)


def judge_stages(
    stages: Mapping[StageName, Stage], expectation: Expectation, export_limit: float
) -> tuple[list[StageResult], list[Blame]]:
    """Return the result of each stage that ran, and the causes of those that failed."""
    judge = _Judge(stages, expectation, export_limit)
    results: list[StageResult] = []
    blame: list[Blame] = []
    for stage in stages.values():
        if not stage.scorecards:
            continue
        # A graph that is only similar to the engine's sets the engine's limit, and is not itself under test.
        if stage.name == StageName.GRAPH and not expectation.simulates_same_graph:
            continue
        result = judge.result_of(stage)
        results.append(result)
        if not result.passed:
            cause = judge.blame_for(stage, result)
            if cause not in blame:
                blame.append(cause)
    if Blame.NORMALIZATION in blame:
        # With other inputs than the source's, the graph is bound to give other outputs.
        blame = [cause for cause in blame if cause != Blame.PRECISION]
    return results, blame


class _Judge:
    """Sets each stage's limit on relative L2 error, and names the cause of a failure.

    The simulated graph gets the precision's ceiling. The engine gets a multiple of that graph's measured error, kept
    between the precision's floor and ceiling. The ONNX file gets `export_limit` against PyTorch.
    """

    def __init__(self, stages: Mapping[StageName, Stage], expectation: Expectation, export_limit: float) -> None:
        self._stages = stages
        self._expectation = expectation
        self._tolerances = expectation.tolerances
        self._export_limit = export_limit
        self._graph_stage = stages.get(StageName.GRAPH)
        self._failed_in_graph = set()
        if self._graph_stage:
            outputs = self.result_of(self._graph_stage).outputs
            self._failed_in_graph = {output.name for output in outputs if not output.passed}

    def result_of(self, stage: Stage) -> StageResult:
        return stage.judge(lambda output: self._limit(stage.name, output))

    def _limit(self, stage: StageName, output: str) -> float:
        if stage == StageName.SOURCE:
            return self._export_limit
        if stage == StageName.NORMALIZATION:
            return NORMALIZATION_LIMIT
        if baseline := self._stages[stage].baseline:
            allowed = ROUNDING_ALLOWANCE * (baseline.worst_error(output) or 0)
            # Even where 8-bit rounding changes nothing, the two sides differ by fp32's own error.
            floor = tolerances_for("fp32", tf32=False).floor
            return min(max(allowed, floor), ROUNDING_CEILING)
        if stage == StageName.GRAPH:
            return self._tolerances.ceiling
        if stage in (StageName.PADDING, StageName.NEIGHBOURS):
            # Masked values add exactly nothing, so only the engine's run-to-run variation can move the result.
            repeats = self._stages.get(StageName.REPEATS)
            variation = repeats.worst_error(output) if repeats else None
            return max(PADDING_LIMIT, PADDING_ALLOWANCE * (variation or 0))
        engine_limit = min(self._tolerances.ceiling, self._rounding_limit(output))
        # COMPANY regroups the texts, so another profile's kernels run, and they round differently.
        if stage in (StageName.ENGINE, StageName.ONNX, StageName.COMPANY):
            return engine_limit
        return engine_limit * SHARE_AGAINST_ITSELF

    def _rounding_limit(self, output: str) -> float:
        """Return the largest error that rounding can explain, going by the simulated graph."""
        simulated = self._graph_stage.worst_error(output) if self._graph_stage else None
        # If a similar graph fails, it says nothing of an engine that may have been built with more care.
        if simulated is None or (output in self._failed_in_graph and not self._expectation.simulates_same_graph):
            return self._tolerances.ceiling
        return max(self._tolerances.floor, SIMULATION_ALLOWANCE * simulated)

    def blame_for(self, stage: Stage, result: StageResult) -> Blame:
        """Return the cause of a stage's failure."""
        if stage.name == StageName.SOURCE:
            return Blame.EXPORT
        if stage.name == StageName.NORMALIZATION:
            return Blame.NORMALIZATION
        if stage.name == StageName.DEQUANTIZATION:
            return Blame.DEQUANTIZATION
        if stage.name == StageName.GRAPH:
            return Blame.PRECISION
        if stage.name in _PACKING_STAGES:
            return Blame.PACKING
        if stage.name not in _AGAINST_THE_SOURCE:
            return Blame.ENGINE
        if all(self._is_due_to_precision(stage, output) for output in result.outputs if not output.passed):
            return Blame.PRECISION
        return Blame.ENGINE if stage.name == StageName.ENGINE else Blame.ONNX

    def _is_due_to_precision(self, stage: Stage, output: OutputResult) -> bool:
        """Return whether any right engine at this precision could have failed in this way."""
        if self._expectation.simulates_same_graph and output.name in self._failed_in_graph:
            return True
        scorecard = stage.scorecards[output.name]
        limit = self._rounding_limit(output.name)
        if not scorecard.judge_values(limit).passed:
            return False
        if scorecard.judge(limit, Budget()).passed:
            # It missed only the ceiling or the user's budget.
            return True
        # Predictions, such as top-1 classes, changed. Blame the precision if the error is near the simulation's.
        simulated = self._graph_stage.worst_error(output.name) if self._graph_stage else None
        return simulated is not None and (output.relative_l2 or 0) <= SIMULATION_ALLOWANCE * simulated
