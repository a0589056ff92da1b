"""Runs jobs in processes of their own, so that a crash or a hang costs one job, and keeps their results.

Each job has three files in the runner's folder: KEY.json is the job, KEY.result its stdout and KEY.log its stderr.
"""

import json
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from modelgym_cli import progress
from modelgym_cli.errors import MgymError, ToolError, UnavailableError
from modelgym_cli.files.outputs import atomic_write
from modelgym_cli.jobs.job import TASK_LINE, Job, Outcome
from modelgym_cli.jobs.process import PARENT_VARIABLE, signal_name

# The failure of a job that the deadline stopped, or kept from starting.
OUT_OF_TIME = "the time limit came first"
# Each step uses several threads, and holds a whole model.
CORES_FOR_A_JOB = 4

_POLL_SECONDS = 0.05
_LONGEST_LOG_QUOTE = 200


class Started(Protocol):
    """A job that has been started, here or elsewhere."""

    @property
    def job(self) -> Job:
        """The job, with the arguments that it was started with."""

    @property
    def is_over(self) -> bool:
        """Whether it has ended, or is to be given up."""

    def kill(self) -> None:
        """End it."""


@dataclass(frozen=True, kw_only=True)
class _Running:
    job: Job
    process: subprocess.Popen[bytes]
    timeout_at: float

    @property
    def is_over(self) -> bool:
        return self.process.poll() is not None or time.monotonic() > self.timeout_at

    def kill(self) -> None:
        """Kill the worker and whatever it started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@dataclass(frozen=True, kw_only=True)
class JobRunner:
    """Runs jobs on this machine, and repeats none whose result is in its folder."""

    folder: Path
    worker: Sequence[str]
    """The command that runs a job, to which the job file's path is added."""
    timeout: float
    """The seconds after which a job counts as hung."""
    place: Callable[[Job, Sequence[Job]], Job] = lambda job, running: job
    """Gives a job its last arguments as it starts, such as a GPU that the running jobs leave free. Its key stays."""
    working_folder: Path | None = None
    """Where the jobs run, if not in this process's folder."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """What is added to their environment."""

    def run(self, title: str, jobs: Sequence[Job], *, at_once: int = 1, deadline: float = math.inf) -> list[Outcome]:
        """Return each job's outcome, in order. `deadline` is a time on the `time.monotonic` clock."""
        outcomes = self.earlier_outcomes(jobs)
        waiting = [job for job in jobs if job.key not in outcomes]
        running: list[Started] = []
        try:
            with progress.task(title, len(waiting)) as advance:
                while (waiting or running) and time.monotonic() < deadline:
                    while waiting and len(running) < at_once:
                        running.append(self._start(self.place(waiting.pop(0), [each.job for each in running])))
                    time.sleep(_POLL_SECONDS)
                    for ended in _take_ended(running):
                        outcomes[ended.job.key] = self._finish(ended)
                        advance(1)
        finally:
            for each in running:
                each.kill()
        out_of_time = Outcome.of_error(ToolError(OUT_OF_TIME))
        return [outcomes.get(job.key, out_of_time) for job in jobs]

    def forget(self, job: Job) -> None:
        """Delete a job's result, so that it runs again."""
        self.path_of(job, "result").unlink(missing_ok=True)

    def log_of(self, job: Job) -> str:
        """Return what a job that has started wrote to stderr."""
        return self.path_of(job, "log").read_text(errors="replace")

    def path_of(self, job: Job, suffix: str) -> Path:
        """Return the job's file with the suffix json, result or log."""
        return self.folder / f"{job.key}.{suffix}"

    def earlier_outcomes(self, jobs: Sequence[Job]) -> dict[str, Outcome]:
        """Return the outcomes from an earlier run that still hold, by the job's key.

        A job that printed its whole result has finished, even if its runner did not live to see it.
        """
        outcomes = {}
        for job in jobs:
            try:
                outcome = Outcome(result=json.loads(self.path_of(job, "result").read_bytes()), is_resumed=True)
            except (OSError, ValueError):
                continue
            if _still_holds(job, outcome, self.timeout):
                outcomes[job.key] = outcome
        return outcomes

    def _start(self, job: Job) -> Started:
        job_file = self.path_of(job, "json")
        job.save(job_file)
        with self.path_of(job, "result").open("wb") as result, self.path_of(job, "log").open("wb") as log:
            process = subprocess.Popen(
                [*self.worker, job_file],
                stdin=subprocess.DEVNULL,
                stdout=result,
                stderr=log,
                start_new_session=True,
                cwd=self.working_folder,
                env={**os.environ, **self.variables, PARENT_VARIABLE: str(os.getpid())},
            )
        return _Running(job=job, process=process, timeout_at=time.monotonic() + self.timeout)

    def _finish(self, ended: Started) -> Outcome:
        assert isinstance(ended, _Running)
        exit_code = ended.process.poll()
        ended.kill()
        result_file = self.path_of(ended.job, "result")
        if exit_code is None:
            outcome = Outcome.of_error(ToolError(f"it was stopped after {self.timeout:g} s, taken for a hang"))
            _save_failure(result_file, outcome, hung_after=self.timeout)
            return outcome
        try:
            outcome = Outcome(result=json.loads(result_file.read_bytes()), exit_code=exit_code)
        except ValueError:
            outcome = Outcome.of_error(_cause_of_death(exit_code, self.log_of(ended.job)))
        # A lack of memory or disk may be gone next time. Any other failure would only come again.
        if outcome.failure and outcome.exit_code != UnavailableError.exit_code:
            _save_failure(result_file, outcome)
        return outcome


def _save_failure(result_file: Path, outcome: Outcome, hung_after: float | None = None) -> None:
    """Record a failure that would only come again, so that a later run need not wait for it."""
    with atomic_write(result_file) as file:
        file.write(json.dumps({**outcome.result, "lasting": True, "hung_after": hung_after}).encode())


def _take_ended(running: list[Started]) -> Iterator[Started]:
    """Remove and yield each job that has ended or timed out."""
    for each in list(running):
        if each.is_over:
            running.remove(each)
            yield each


def _still_holds(job: Job, earlier: Outcome, timeout: float) -> bool:
    if earlier.failure:
        has_more_time = timeout > (earlier.result.get("hung_after") or math.inf)
        return bool(earlier.result.get("lasting")) and not job.is_retried and not has_more_time
    return job.makes is None or job.makes.exists()


def _cause_of_death(exit_code: int, log: str) -> MgymError:
    """Explain why a worker ended with no result."""
    if exit_code >= 0:
        last_line = log.strip().rpartition("\n")[2]
        return ToolError(f"it crashed: {last_line[:_LONGEST_LOG_QUOTE]}")
    task = log.rpartition(TASK_LINE)[2].partition("\n")[0] if TASK_LINE in log else ""
    during = f" during: {task}" if task else ""
    if exit_code == -signal.SIGKILL:
        return UnavailableError(
            f"it was killed{during}, most likely for want of memory", "Free some, or use smaller shapes."
        )
    return ToolError(f"it crashed with {signal_name(-exit_code)}{during}")
