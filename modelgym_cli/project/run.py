"""Takes every target through the stages, and gives each one's outcome."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from modelgym_cli.api.identity import is_factory
from modelgym_cli.errors import InputError, MgymError, choices_hint, listing
from modelgym_cli.files.digests import Digests
from modelgym_cli.files.outputs import check_outputs, folder_lock
from modelgym_cli.formats.verify_record import last_verdict, record_verdict
from modelgym_cli.jobs.cluster import connected
from modelgym_cli.jobs.job import Outcome
from modelgym_cli.jobs.pools import survey
from modelgym_cli.project import seals
from modelgym_cli.project.baseline import read_baseline, regressions
from modelgym_cli.project.executor import Executor, LocalExecutor, remove_other_steps
from modelgym_cli.project.keys import Command
from modelgym_cli.project.publishing import is_published, publish
from modelgym_cli.project.reading import read_project
from modelgym_cli.project.report import reporting_errors, write_reports
from modelgym_cli.project.results import MakeResult, Status, TargetResult
from modelgym_cli.project.steps import OUTPUTS, Planner, Work
from modelgym_cli.project.target import Target
from modelgym_cli.settings.budget import Budget

_STEPS_FOLDER = ".mgym-steps"
_STAGES = {
    "export": "Exporting",
    "calibrate": "Calibrating",
    "build": "Building",
    "verify": "Verifying",
    "eval": "Evaluating",
    "bench": "Timing",
}
# The stages of `verify` that compare with the source. The others compare an engine with itself.
_AGAINST_SOURCE = ("graph", "engine")


@dataclass(frozen=True, kw_only=True)
class MakeRequest:
    """The arguments of `make`, which documents them."""

    file: Path
    names: Sequence[str]
    output: Path
    jobs: int | None
    step_timeout: float
    dry_run: bool
    no_engine: bool
    budget: Budget
    baseline: Path | None
    report: Path | None
    junit: Path | None
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise InputError(f"--jobs is {self.jobs}.", "Give 1 or more.")
        if not 0 < self.step_timeout <= math.inf:
            raise InputError(f"--step-timeout is {self.step_timeout}.", "Give a positive number of seconds.")


def make_project(request: MakeRequest, commands: Mapping[str, Command]) -> MakeResult:
    """Bring the targets up to date, and write the reports."""
    reports = [path for path in (request.report, request.junit) if path]
    check_outputs(reports, [path for path in (request.file, request.baseline) if path])
    with reporting_errors(request.report, request.junit):
        targets = read_project(request.file, commands, request.budget)
    if reports:
        check_outputs(reports, {path for target in targets for path in target.inputs})
    with reporting_errors(request.report, request.junit):
        result = _make(request, _named(targets, request.names), commands)
    write_reports(result, request.report, request.junit)
    return result


def _make(request: MakeRequest, targets: Sequence[Target], commands: Mapping[str, Command]) -> MakeResult:
    baseline = read_baseline(request.baseline) if request.baseline else None
    folder = request.output.absolute() / _STEPS_FOLDER
    check_outputs([folder / "digests"])
    with ExitStack() as stack:
        executor = stack.enter_context(_executor(request, folder))
        works = [Work(target=target, place=executor.place_named(target.gpu)) for target in targets]
        if not request.dry_run:
            # A second run waits here, and then finds the first one's work done.
            waiting = f"Another mgym make is using {request.output}. Waiting for it to end."
            stack.enter_context(folder_lock(folder, if_waiting=waiting))
        digests = Digests(folder / "digests")
        planner = Planner(folder, commands, digests, request.no_engine)
        run = _Run(request=request, executor=executor, planner=planner, digests=digests, baseline=baseline)
        result = run.all_stages(works)
        if not request.dry_run:
            is_whole = result.passed and not request.names
            digests.save(drop_unused=is_whole)
            if is_whole:
                remove_other_steps(folder, {step.key for work in works for step in work.steps.values()})
    return result


@contextmanager
def _executor(request: MakeRequest, folder: Path) -> Iterator[Executor]:
    if request.ray is None:
        yield LocalExecutor(folder, jobs=request.jobs, timeout=request.step_timeout)
        return
    with connected(request.ray) as ray:
        from modelgym_cli.project.cluster_executor import ClusterExecutor

        yield ClusterExecutor(folder, survey(ray), jobs=request.jobs, timeout=request.step_timeout)


def _named(targets: Sequence[Target], names: Sequence[str]) -> list[Target]:
    known = dict.fromkeys(target.name for target in targets)
    for name in names:
        if name not in known:
            raise InputError(f"The project has no model '{name}'.", choices_hint(name, known, "Models"))
    return [target for target in targets if not names or target.name in names]


@dataclass(frozen=True, kw_only=True)
class _Run:
    request: MakeRequest
    executor: Executor
    planner: Planner
    digests: Digests
    baseline: Mapping[str, TargetResult] | None
    uncompared: list[str] = field(default_factory=list)

    def all_stages(self, works: Sequence[Work]) -> MakeResult:
        for command in _STAGES:
            if command != "bench" or not self.request.no_engine:
                self._stage(command, [work for work in works if command in work.target.steps and not work.problem])
        targets = tuple(self._finish(work) for work in works)
        notes = []
        if self.request.no_engine:
            notes.append("No engine was run or timed. The checks took only the graphs, on the CPU.")
        if self.uncompared:
            notes.append(f"The baseline has nothing to compare with for {listing(self.uncompared)}.")
        return MakeResult(targets=targets, notes=tuple(notes))

    def _stage(self, command: str, works: Sequence[Work]) -> None:
        """Take these targets through one command. Those whose steps have the same key share one run."""
        waiting = [work for work in works if not self._recall(command, work) and not work.problem]
        for work in waiting:
            work.ran.append(command)
        if self.request.dry_run or not waiting:
            return
        steps = {work.steps[command].key: work.steps[command] for work in waiting}
        for step in steps.values():
            seals.discard(step)
        title = f"{_STAGES[command]} {listing(step.label for step in steps.values())}"
        outcomes = self.executor.run(title, list(steps.values()), alone=command == "bench")
        by_key = dict(zip(steps, outcomes, strict=True))
        self.planner.look_again()
        for work in waiting:
            with _failing(work, command):
                self._accept(command, work, by_key[work.steps[command].key])

    def _recall(self, command: str, work: Work) -> bool:
        """Plan a step, and return whether an earlier run has done it."""
        if self.request.dry_run and work.ran:
            return False
        with _failing(work, command):
            step = work.steps[command] = self.planner.step(command, work)
            always_runs = command == "export" and is_factory(work.target.source)
            if not always_runs and (outcome := self.executor.recall(step)) and seals.is_intact(step, self.digests):
                work.results[command] = outcome.result
        return command in work.results

    def _accept(self, command: str, work: Work, outcome: Outcome) -> None:
        if outcome.failure:
            raise outcome.to_error()
        if self.planner.step(command, work).key != work.steps[command].key:
            self.executor.forget(work.steps[command])
            raise InputError("An input changed while the step ran.", "Run again.")
        if outcome.result.get("parts"):
            raise InputError("The model has an encoder and a decoder.", "Give each an entry, with `component`.")
        seals.seal(work.steps[command], self.digests)
        work.results[command] = outcome.result
        if not outcome.result.get("passed", True):
            work.problem = f"{command}: {_why_failed(outcome.result)}."

    def _finish(self, work: Work) -> TargetResult:
        engine = self.request.output / work.target.folder / OUTPUTS["build"]
        result = _measured(work, engine)
        is_pending = self.request.dry_run and bool(work.ran)
        if not work.problem and not is_pending:
            self._hold_to_baseline(work, result)
        # An export that gives the same file again changes nothing.
        is_new = is_pending or work.ran not in ([], ["export"])
        if not work.problem and not is_pending:
            with _failing(work, "publishing"):
                is_new |= self._publish(work, engine)
        if work.problem:
            return replace(result, status=Status.FAILED, problem=work.problem)
        if is_new:
            return replace(result, status=Status.OUTDATED if self.request.dry_run else Status.BUILT)
        return result

    def _hold_to_baseline(self, work: Work, result: TargetResult) -> None:
        if self.baseline is None:
            return
        before = self.baseline.get(result.label)
        found = regressions(result, before, work.target.allowance) if before else {}
        if not found:
            self.uncompared.append(result.label)
        if problems := [problem for problem in found.values() if problem]:
            work.problem = f"baseline: {', and '.join(problems)}."
        if found.get("bench") and not self.request.dry_run:
            # A busy machine may be the cause, so the next run times it again.
            self.executor.forget(work.steps["bench"])

    def _publish(self, work: Work, engine: Path) -> bool:
        """Put the engine in its place, and return whether it was not there yet."""
        built = work.output_of("build")
        is_missing = not is_published(built, engine, self.digests)
        if self.request.dry_run:
            return is_missing
        if is_missing:
            try:
                publish(built, engine)
            except InputError:
                self.executor.forget(work.steps["build"])
                raise
        if work.results.get("verify", {}).get("engine_ran"):
            sha256 = self.digests.of_file(built)
            if "verify" in work.ran or last_verdict(engine, sha256, None) is None:
                # `package` asks for this record.
                record_verdict(engine, sha256, None, passed=True)
        return is_missing


@contextmanager
def _failing(work: Work, during: str) -> Iterator[None]:
    """Let an error cost this target alone."""
    try:
        yield
    except MgymError as error:
        work.problem = f"{during}: {error.message} {error.hint}".strip()
    except OSError as error:
        work.problem = f"{during}: {error}"


def _why_failed(check: Mapping[str, Any]) -> str:
    for stage in check.get("stages", ()):
        for output in stage["outputs"]:
            if not output["passed"]:
                return f"{stage['name']}, '{output['name']}': {output['problem']}"
    return str(check["problem"])


def _measured(work: Work, engine: Path) -> TargetResult:
    """Return a target's figures, with the status of one to which nothing happened."""
    verified, scored, timed = (work.results.get(command, {}) for command in ("verify", "eval", "bench"))
    stages = [stage for stage in verified.get("stages", ()) if stage["name"] in _AGAINST_SOURCE]
    errors = [output["relative_l2"] for stage in stages[-1:] for output in stage["outputs"]]
    timings = [timing for timing in timed.get("timings", ()) if timing["backend"] == "trt"]
    return TargetResult(
        name=work.target.name,
        precision=work.target.precision,
        engine=str(engine),
        status=Status.UNCHANGED,
        gpu=work.target.gpu,
        gpu_name=work.place.gpu.name if work.place.gpu else None,
        onnx=str(work.onnx) if "build" in work.steps else None,
        steps=tuple(work.ran),
        error=max((error for error in errors if error is not None), default=None),
        metric=scored.get("metric"),
        score=scored.get("candidate"),
        lower_is_better=scored.get("lower_is_better", False),
        latency_ms={str(timing["batch"]): (timing["gpu"] or timing["end_to_end"])["median"] for timing in timings},
        engine_ran=bool(verified.get("engine_ran") or scored.get("engine_ran") or timings),
    )
