"""Builds, checks and times candidates in rounds, each round guided by the one before."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from modelgym_cli.jobs.job import Job, Outcome
from modelgym_cli.jobs.runner import OUT_OF_TIME
from modelgym_cli.settings.budget import Budget
from modelgym_cli.settings.build import BuildSpec
from modelgym_cli.tuning import candidates
from modelgym_cli.tuning.accuracy import Accuracy
from modelgym_cli.tuning.candidates import FP16, FP16_MEASURED, FP32, Pin
from modelgym_cli.tuning.labelled import LabelledCheck, drop_between
from modelgym_cli.tuning.results import Candidate, CandidateStatus
from modelgym_cli.tuning.schedule import Schedule
from modelgym_cli.tuning.workload import Workload, save_feeds
from modelgym_cli.tuning.workspace import Workspace

# A candidate must be this much faster to displace a simpler one, since timings vary by about as much.
_TIMING_NOISE = 0.02
# Building may take this share of the time left, and checking the same share of the rest.
_SHARE_OF_TIME = 0.6


@dataclass(kw_only=True)
class Trial:
    """A candidate as the user sees it, with what only the search needs to know about it."""

    candidate: Candidate
    spec: BuildSpec
    is_ragged: bool = False
    """Whether its check showed that `Engine.run_ragged` serves it."""
    is_verified: bool = False
    """Whether it has passed `verify`, which the time limit may prevent."""

    @property
    def is_pending(self) -> bool:
        """Whether it is still in the running."""
        return self.candidate.status == CandidateStatus.PENDING


@dataclass(kw_only=True)
class Search:
    """One search over the builds of an ONNX file."""

    model: Path
    base: BuildSpec
    """The shapes, SDK and GPU that every candidate shares."""
    budget: Budget
    mask: str | None
    """The name of the input that marks padding, if there is one."""
    workspace: Workspace
    schedule: Schedule
    builds_at_once: int
    tries_fitted_gelu: bool = False
    """Whether the model has a GELU that this SDK would not fit by default."""
    labelled: LabelledCheck | None = None
    source_score: Mapping[str, Any] = field(default_factory=dict)
    """The result of the source's `score` step, if there is labelled data."""
    trials: dict[str, Trial] = field(default_factory=dict)
    """Every candidate so far, by name, in the order tried."""
    notes: list[str] = field(default_factory=list)

    def run(self, workload: Workload, pins: Sequence[Pin]) -> Trial | None:
        """Return the fastest candidate that is within the budget and passes `verify`, if any is."""
        self._prepare(workload)
        # Ranges measured on generated inputs would say nothing about real ones.
        quantize = not workload.is_generated
        if not quantize:
            self.notes.append("With no --data, only float precisions were tried, on generated inputs.")
        pack = self.mask is not None and workload.has_mixed_lengths(self.mask)
        self._try(candidates.first_round(self.base, self.workspace.calibration, pins, quantize=quantize, pack=pack))
        if self.tries_fitted_gelu:
            self._try(candidates.fitted_gelu(self.base))
        if self._is_inaccurate(FP16) and self._is_inaccurate(FP16_MEASURED):
            self._try(self._more_accurate_builds())
        fastest = self._fastest()
        if fastest and pins and not self._is_pinned(fastest) and not fastest.spec.shapes.pack:
            self._try(candidates.pinned(fastest.candidate.name, fastest.spec, pins))
        winner = self._fastest_that_verifies()
        if winner:
            self._declare(winner)
        return winner

    def _prepare(self, workload: Workload) -> None:
        """Save the samples where jobs can read them, with the outputs that they should give."""
        workspace = self.workspace
        save_feeds(workspace.calibration, workload.calibration)
        save_feeds(workspace.checked, workload.checked)
        arguments = {
            "model": str(self.model),
            "inputs": str(workspace.checked),
            "outputs": str(workspace.expected),
            "with_shapes": True,
        }
        job = Job(step="reference", arguments=arguments, makes=workspace.expected, is_retried=True)
        self.schedule.run_required("Running the model on the CPU", job, doing="running the model on the CPU")
        if self.labelled:
            job = self.labelled.job(self.model, self.base, None, workspace.stamp)
            self.source_score = self.schedule.run_required("Scoring the model", job, doing="scoring the model").result
            if self.source_score["at_chance"]:
                self.notes.append(self.source_score["at_chance"])

    def _is_inaccurate(self, name: str) -> bool:
        return self.trials[name].candidate.status == CandidateStatus.INACCURATE

    def _is_pinned(self, trial: Trial) -> bool:
        return bool(candidates.added_pins(trial.spec, self.base))

    def _more_accurate_builds(self) -> dict[str, BuildSpec]:
        specs = candidates.mixed(self.base, self.workspace.calibration, self._sensitive_nodes())
        if self._is_inaccurate(FP32):
            specs |= candidates.exact(self.base)
        return specs

    def _sensitive_nodes(self) -> list[list[str]]:
        """Return sets of globs that, kept in fp32, should bring fp16 within the budget."""
        target = self.budget.max_error
        if target is None:
            # Agreement and cosine give no error to aim for, so aim well under what fp16 has.
            target = (self.trials[FP16].candidate.error or math.inf) / 2
        arguments = {"model": str(self.model), "inputs": str(self.workspace.calibration), "max_error": min(target, 1)}
        job = Job(step="sensitivity", arguments=arguments, depends_on=self.workspace.stamp)
        (outcome,) = self.schedule.run("Measuring which nodes lose most in fp16", [job], share=1 - _SHARE_OF_TIME)
        if outcome.failure:
            self.notes.append(f"Sensitivity was not measured: {outcome.failure}.")
            return []
        return list(outcome.result["keep"])

    def _try(self, specs: Mapping[str, BuildSpec]) -> None:
        """Build, check and time the candidates that have not been tried yet."""
        new = {
            name: Trial(candidate=Candidate(name, candidates.own_flags(spec, self.base)), spec=spec)
            for name, spec in specs.items()
            if name not in self.trials
        }
        self.trials |= new
        trials = list(new.values())
        at_once = self.builds_at_once
        for trial, built in self._run_each("Building", trials, self._build_job, at_once=at_once, share=_SHARE_OF_TIME):
            trial.candidate.bytes = built.result["bytes"]
            trial.candidate.resumed = built.is_resumed
        for trial, found in self._run_each("Checking", trials, self._check_job, at_once=at_once, share=_SHARE_OF_TIME):
            self._judge(trial, Accuracy(**found.result))
        if self.labelled:
            self._hold_to_gate(self.labelled, trials)
        for trial, timed in self._run_each("Timing", trials, self._time_job, at_once=1, share=1):
            trial.candidate.latency_ms = timed.result["latency_ms"]
            trial.candidate.throughput = timed.result["throughput"]

    def _run_each(
        self, verb: str, trials: Sequence[Trial], job_for: Callable[[Trial], Job], *, at_once: int, share: float
    ) -> Iterator[tuple[Trial, Outcome]]:
        """Run a job for each pending trial. Yield those whose job succeeded, and mark the others as lost."""
        pending = [trial for trial in trials if trial.is_pending]
        if not pending:
            return
        title = f"{verb} {', '.join(trial.candidate.name for trial in pending)}"
        outcomes = self.schedule.run(title, [job_for(trial) for trial in pending], at_once=at_once, share=share)
        for trial, outcome in zip(pending, outcomes, strict=True):
            if outcome.failure == OUT_OF_TIME:
                trial.candidate.lose(CandidateStatus.SKIPPED, OUT_OF_TIME)
            elif outcome.failure:
                trial.candidate.lose(CandidateStatus.FAILED, outcome.failure)
            else:
                yield trial, outcome

    def _build_job(self, trial: Trial) -> Job:
        engine = self.workspace.engine_for(trial.spec)
        arguments = {"model": str(self.model), "engine": str(engine), "spec": trial.spec.to_json()}
        return Job(step="build", arguments=arguments, makes=engine)

    def _check_job(self, trial: Trial) -> Job:
        inputs, outputs = str(self.workspace.checked), str(self.workspace.expected)
        return self._engine_job(
            "check",
            trial,
            inputs=inputs,
            outputs=outputs,
            mask=self.mask,
            model=str(self.model),
            budget=asdict(self.budget),
        )

    def _time_job(self, trial: Trial) -> Job:
        mask = self.mask if trial.is_ragged else None
        return self._engine_job("time", trial, inputs=str(self.workspace.checked), mask=mask)

    def _engine_job(self, step: str, trial: Trial, **arguments: object) -> Job:
        engine = str(self.workspace.engine_for(trial.spec))
        return Job(step=step, arguments={"engine": engine, **arguments, "loading": asdict(trial.spec.engine_options)})

    def _judge(self, trial: Trial, accuracy: Accuracy) -> None:
        candidate = trial.candidate
        trial.is_ragged = accuracy.ragged
        if accuracy.problem:
            candidate.lose(CandidateStatus.INACCURATE, accuracy.problem)
            return
        candidate.error = accuracy.relative_l2
        candidate.agreement = accuracy.agreement
        candidate.cosine = accuracy.cosine
        candidate.sample_errors = tuple(accuracy.sample_errors)
        if miss := self.budget.miss(accuracy.relative_l2, accuracy.agreement, accuracy.cosine):
            candidate.lose(CandidateStatus.INACCURATE, miss)

    def _hold_to_gate(self, check: LabelledCheck, trials: Sequence[Trial]) -> None:
        def job_for(trial: Trial) -> Job:
            return check.job(self.model, self.base, self.workspace.engine_for(trial.spec), self.workspace.stamp)

        at_once = self.builds_at_once
        for trial, found in self._run_each("Scoring", trials, job_for, at_once=at_once, share=_SHARE_OF_TIME):
            drop = drop_between(self.source_score, found.result)
            trial.candidate.score = found.result["score"]
            trial.candidate.drop = drop if math.isfinite(drop) else None
            if miss := check.gate.miss(self.source_score["metric"], drop):
                trial.candidate.lose(CandidateStatus.INACCURATE, miss)

    def _pending(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.is_pending]

    def _fastest(self) -> Trial | None:
        """Return the earliest pending trial that is as fast as any, within the timing's noise."""
        pending = self._pending()
        if not pending:
            return None
        least = min(map(_latency, pending))
        return next(trial for trial in pending if _latency(trial) <= least * (1 + _TIMING_NOISE))

    def _fastest_that_verifies(self) -> Trial | None:
        while fastest := self._fastest():
            self._verify(fastest)
            if fastest.is_pending:
                return fastest
        return None

    def _verify(self, trial: Trial) -> None:
        """Mark the trial as lost if it fails `verify`. The data has only some shapes, and that tries the rest."""
        candidate = trial.candidate
        job = self._engine_job(
            "verify",
            trial,
            model=str(self.model),
            ignore_output=self.budget.ignore_output,
            reading=asdict(self.base.precision.data_options),
        )
        (outcome,) = self.schedule.run(f"Verifying {candidate.name}", [job])
        if outcome.failure == OUT_OF_TIME:
            self.notes.append("The time limit came before mgym verify had run on the winner. Run it yourself.")
        elif outcome.failure:
            candidate.lose(CandidateStatus.FAILED, outcome.failure)
        elif not outcome.result["passed"]:
            candidate.lose(CandidateStatus.INACCURATE, f"it fails mgym verify: {_first_problem(outcome)}")
        else:
            trial.is_verified = True

    def _declare(self, winner: Trial) -> None:
        winner.candidate.status = CandidateStatus.WON
        for loser in self._pending():
            loser.candidate.lose(CandidateStatus.SLOWER, _why_slower(loser, winner))
        if winner.is_ragged and self._is_pinned(winner):
            self.notes.append(
                "Its exact-shape profiles serve batches padded to their lengths, as Engine.run_ragged pads them."
            )


def _latency(trial: Trial) -> float:
    """Return the latency of a trial that came through a round, and so has been timed."""
    assert trial.candidate.latency_ms is not None
    return trial.candidate.latency_ms


def _first_problem(verification: Outcome) -> str:
    failed_stage = next(stage for stage in verification.result["stages"] if not stage["passed"])
    return next(str(output["problem"]) for output in failed_stage["outputs"] if output["problem"])


def _why_slower(loser: Trial, winner: Trial) -> str:
    ratio = _latency(loser) / (_latency(winner) or 1)
    if ratio > 1 + _TIMING_NOISE:
        return f"it takes {ratio:.2f} times as long"
    return "it is no faster, within the timing's noise"
