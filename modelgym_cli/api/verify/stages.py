"""One comparison, kept over all the cases, and how the stages share out the blame."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from modelgym_cli.api.verify.cases import Case
from modelgym_cli.api.verify.results import StageResult
from modelgym_cli.api.verify.tolerances import PADDING_LIMIT, SIMULATION_ALLOWANCE, Limits
from modelgym_cli.metrics.tensor_error import ErrorTally, Tolerance
from modelgym_cli.tensors.feeds import Feed


@dataclass(frozen=True)
class Evidence:
    case: Case
    expected: Feed
    actual: Feed


class Stage:
    def __init__(self, name: str, description: str, tolerance: Tolerance | None, keep_outputs: bool) -> None:
        self.name, self._description = name, description
        self._tolerance, self._keep_outputs = tolerance, keep_outputs
        self.tallies: dict[str, ErrorTally] = {}
        self._worst: dict[str, tuple[float, Evidence]] = {}

    def add(self, case: Case, expected: Feed, actual: Feed) -> None:
        evidence = Evidence(case, expected, actual) if self._keep_outputs else Evidence(case, {}, {})
        for name, array in expected.items():
            tally = self.tallies.setdefault(name, ErrorTally(name, self._tolerance))
            badness = tally.add(case.name, array, actual[name], case.batch)
            if name not in self._worst or badness > self._worst[name][0]:
                self._worst[name] = badness, evidence

    def evidence(self, output: str) -> Evidence:
        """The case on which this output was furthest off."""
        return self._worst[output][1]

    def judge(self, limit: Callable[[str], float]) -> StageResult:
        outputs = tuple(tally.judge(limit(name)) for name, tally in self.tallies.items())
        return StageResult(self.name, self._description, outputs)


def judge_stages(
    stages: Mapping[str, Stage], limits: Limits, source_limit: float, graph_is_own: bool
) -> tuple[Sequence[StageResult], Sequence[str]]:
    """The graph is held to what the precision may cost, and the engine to what the graph really costs."""
    graph = stages.get("graph")
    simulation = graph.judge(lambda _: limits.loss) if graph else None
    lost = {output.name for output in simulation.outputs if not output.passed} if simulation else set()

    def explained(output: str) -> float:
        worst = graph.tallies[output].worst_errors() if graph else None
        if not worst or (output in lost and not graph_is_own):
            return limits.loss
        return max(limits.noise, SIMULATION_ALLOWANCE * worst[0][0])

    def jitter(output: str) -> float:
        """Masked values add exactly nothing, so only an engine's own unsteadiness can move the result."""
        repeats = stages["repeats"].tallies.get(output)
        worst = repeats.worst_errors() if repeats else None
        return max(PADDING_LIMIT, SIMULATION_ALLOWANCE * worst[0][0] if worst else 0)

    results, blame = [], []
    for name, stage in stages.items():
        cause = "engine"
        if not stage.tallies or (stage is graph and not graph_is_own):
            continue
        if name == "source":
            result, cause = stage.judge(lambda _: source_limit), "export"
        elif stage is graph:
            result, cause = stage.judge(lambda _: limits.loss), "precision"
        elif name in ("engine", "onnx"):
            result = stage.judge(lambda output: min(limits.loss, explained(output)))
            beyond = {output.name for output in stage.judge(explained).outputs if not output.passed}
            cause = name if beyond - (lost if graph_is_own else set()) else "precision"
        elif name == "padding":
            result = stage.judge(jitter)
        else:
            # An engine against itself may differ by reordered rounding, and by no more.
            result = stage.judge(lambda output: min(limits.loss, explained(output)) / SIMULATION_ALLOWANCE)
        results.append(result)
        if not result.passed:
            blame.append(cause)
    return results, list(dict.fromkeys(blame))
