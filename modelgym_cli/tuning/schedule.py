"""Runs a search's jobs within its time limit and the machine's memory."""

import math
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from modelgym_cli.compat.python import Self
from modelgym_cli.errors import UnavailableError
from modelgym_cli.jobs.job import Job, Outcome
from modelgym_cli.jobs.pools import Pool
from modelgym_cli.jobs.runner import OUT_OF_TIME, JobRunner

_WORKER = (sys.executable, "-m", "modelgym_cli.tuning.trial")
# This much of the time limit is kept back, to write the winner and the report.
_SECONDS_TO_FINISH = 2
# At its peak, a build holds this many copies of the model, and this many bytes more.
_MODEL_COPIES_PER_BUILD = 5
_EXTRA_BYTES_PER_BUILD = 2**30


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A job runner, and the time by which all its jobs must end."""

    runner: JobRunner
    deadline: float
    """A time on the `time.monotonic` clock."""

    @classmethod
    def in_folder(cls, folder: Path, *, trial_timeout: float, deadline: float, pool: Pool | None = None) -> Self:
        """Return a schedule that runs the steps of `tuning.trial`, and keeps their results in `folder`.

        With `pool`, they run on the cluster that has it.
        """
        if pool is None:
            return cls(runner=JobRunner(folder=folder, worker=_WORKER, timeout=trial_timeout), deadline=deadline)
        from modelgym_cli.jobs.cluster_runner import ClusterRunner
        from modelgym_cli.tuning.needs import needs_of

        runner = ClusterRunner(folder=folder, worker=_WORKER, timeout=trial_timeout, needs=partial(needs_of, pool=pool))
        return cls(runner=runner, deadline=deadline)

    def run(self, title: str, jobs: Sequence[Job], *, at_once: int = 1, share: float = 1) -> list[Outcome]:
        """Run jobs within a share of the time that is left, and return their outcomes."""
        now = time.monotonic()
        return self.runner.run(title, jobs, at_once=at_once, deadline=now + share * (self.deadline - now))

    def run_required(self, title: str, job: Job, *, doing: str) -> Outcome:
        """Run a job that the whole search depends on, and raise its error if it fails."""
        (outcome,) = self.run(title, [job])
        if outcome.failure == OUT_OF_TIME:
            raise UnavailableError(f"The time limit came while {doing}.", "Raise --time-limit. The search resumes.")
        if outcome.failure:
            raise outcome.to_error()
        return outcome


def deadline_after(time_limit: float | None) -> float:
    """Return when the last job must end, for a search that starts now."""
    if time_limit is None:
        return math.inf
    return time.monotonic() + time_limit - min(_SECONDS_TO_FINISH, time_limit / 10)


def builds_at_once(model_files: Sequence[Path], *, times_kernels: bool) -> int:
    """Return how many builds fit side by side in half the cores and half the memory."""
    # TensorRT times kernels as it builds, and a second build would disturb that. RTX does not.
    if times_kernels:
        return 1
    model_bytes = sum(file.stat().st_size for file in model_files)
    bytes_per_build = _MODEL_COPIES_PER_BUILD * model_bytes + _EXTRA_BYTES_PER_BUILD
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cores = len(os.sched_getaffinity(0))
    return max(1, min(cores // 2, memory // 2 // bytes_per_build))
