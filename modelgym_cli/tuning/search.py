"""Builds, checks and times candidates in rounds, each round guided by the one before."""

import hashlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelgym_cli.jobs.runner import OUT_OF_TIME, Job, JobRunner, Outcome
from modelgym_cli.tuning import candidates
from modelgym_cli.tuning.results import Budget, Candidate

# A candidate must be this much faster to displace a simpler one, since timings vary by about as much.
_MARGIN = 0.02
# Of the time left, what building may take. Checking may take as much of the rest.
_SHARE_OF_TIME = 0.6


@dataclass
class Search:
    model: Path
    folder: Path
    stamp: str
    """Changes with the model, the samples, the SDK and the GPU."""
    budget: Budget
    common_flags: Sequence[str]
    loading: Mapping[str, Any]
    mask: str | None
    runner: JobRunner
    at_once: int
    deadline: float
    tried: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_ragged: dict[str, bool] = field(default_factory=dict)

    @property
    def calibration(self) -> Path:
        return self.folder / "calibration"

    def engine_of(self, candidate: Candidate) -> Path:
        key = hashlib.sha256("\0".join([self.stamp, *self.common_flags, *candidate.flags]).encode()).hexdigest()
        return self.folder / f"{key[:16]}.engine"

    def run(self, has_data: bool, pins: Sequence[str]) -> Candidate | None:
        self._try(candidates.first_round(self.calibration, has_data, pins))
        missed = [each.name for each in self.tried if each.status == "inaccurate"]
        if {"fp16", "fp16 measured"} <= set(missed):
            exact = [Candidate("fp32 exact", ("--precision=fp32", "--no-tf32"))] if "fp32" in missed else []
            self._try([*self._mixed(), *exact])
        best = self._fastest()
        if (
            best
            and pins
            and not any(each.name == f"{best.name} pinned" for each in self.tried)
            and pins[0] not in best.flags
        ):
            self._try([Candidate(f"{best.name} pinned", (*best.flags, *pins))])
        while (best := self._fastest()) and not self._verified(best):
            pass
        for other in (each for each in self.tried if each.status == "pending" and best and each is not best):
            other.lose("slower", _why_slower(other, best))
        if best:
            best.status = "won"
        return best

    def outcomes(self, title: str, jobs: Sequence[Job], at_once: int = 1, share: float = 1) -> list[Outcome]:
        now = time.monotonic()
        return self.runner.run(title, jobs, at_once, now + share * (self.deadline - now))

    def _mixed(self) -> list[Candidate]:
        # Agreement gives no error to aim for, so aim well under what fp16 has.
        aim = self.budget.max_error or (self.tried[0].error or math.inf) / 2
        arguments = {"model": str(self.model), "inputs": str(self.calibration), "max_error": min(aim, 1)}
        job = Job("sensitivity", arguments, self.stamp)
        (found,) = self.outcomes("Measuring which nodes lose most in fp16", [job], share=1 - _SHARE_OF_TIME)
        if found.failure:
            self.notes.append(f"Sensitivity was not measured: {found.failure}.")
        return candidates.mixed(self.calibration, found.result.get("keep", []))

    def _try(self, fresh: Sequence[Candidate]) -> None:
        self.tried += fresh
        jobs = {
            each.name: Job(
                "command",
                {"words": ["build", str(self.model), *each.flags, *self.common_flags, f"--output={engine}"]},
                makes=engine,
            )
            for each in fresh
            for engine in [self.engine_of(each)]
        }
        for each, outcome in self._step("Building", jobs, self.at_once, _SHARE_OF_TIME):
            each.bytes, each.resumed = outcome.result["bytes"], outcome.is_resumed
        jobs = {
            each.name: self._on_engine("check", each, outputs=str(self.folder / "expected")) for each in _alive(fresh)
        }
        for each, outcome in self._step("Checking", jobs, self.at_once, _SHARE_OF_TIME):
            found = outcome.result
            self.is_ragged[each.name] = found["ragged"]
            if not found["problem"]:
                each.error, each.agreement = found["relative_l2"], found["agreement"]
                each.sample_errors = tuple(found["sample_errors"])
            if miss := found["problem"] or self.budget.miss(found["relative_l2"], found["agreement"]):
                each.lose("inaccurate", miss)
        jobs = {each.name: self._on_engine("time", each) for each in _alive(fresh)}
        for each, outcome in self._step("Timing", jobs, 1, 1):
            each.latency_ms, each.throughput = outcome.result["latency_ms"], outcome.result["throughput"]

    def _on_engine(self, step: str, candidate: Candidate, **more: str) -> Job:
        mask = self.mask if self.is_ragged.get(candidate.name, True) else None
        arguments = {"engine": str(self.engine_of(candidate)), "inputs": str(self.folder / "checked"), **more}
        return Job(step, {**arguments, "mask": mask, "loading": self.loading})

    def _step(
        self, verb: str, jobs: Mapping[str, Job], at_once: int, share: float
    ) -> Iterator[tuple[Candidate, Outcome]]:
        """Yields the candidates whose job succeeded, and marks the others."""
        outcomes = self.outcomes(f"{verb} {', '.join(jobs)}", list(jobs.values()), at_once, share) if jobs else []
        by_name = {each.name: each for each in self.tried}
        for name, outcome in zip(jobs, outcomes, strict=True):
            if outcome.failure:
                by_name[name].lose("skipped" if outcome.failure == OUT_OF_TIME else "failed", outcome.failure)
            else:
                yield by_name[name], outcome

    def _fastest(self) -> Candidate | None:
        times = [(each.latency_ms, each) for each in _alive(self.tried) if each.latency_ms is not None]
        least = min((latency for latency, _ in times), default=0)
        return next((each for latency, each in times if latency <= least * (1 + _MARGIN)), None)

    def _verified(self, candidate: Candidate) -> bool:
        """The data has only some shapes. `verify` tries the rest of the profile."""
        target = [f"--{name}={value}" for name, value in self.loading.items()]
        job = Job("command", {"words": ["verify", str(self.model), str(self.engine_of(candidate)), *target]})
        (outcome,) = self.outcomes(f"Verifying {candidate.name}", [job])
        if outcome.failure == OUT_OF_TIME:
            self.notes.append("The time limit came before mgym verify had run on the winner. Run it yourself.")
        elif outcome.failure:
            candidate.lose("failed", outcome.failure)
        elif not outcome.result["passed"]:
            problems = (output["problem"] for stage in outcome.result["stages"] for output in stage["outputs"])
            candidate.lose("inaccurate", f"it fails mgym verify: {next(filter(None, problems))}")
        return candidate.status == "pending"


def _alive(candidates: Sequence[Candidate]) -> list[Candidate]:
    return [each for each in candidates if each.status == "pending"]


def _why_slower(loser: Candidate, winner: Candidate | None) -> str:
    ratio = (loser.latency_ms or 0) / ((winner and winner.latency_ms) or 1)
    return (
        f"it takes {ratio:.2f} times as long" if ratio > 1 + _MARGIN else "it is no faster, within the timing's noise"
    )
