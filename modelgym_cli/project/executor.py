"""The one place where steps are run. Everything else in this folder only says which."""

import logging
import os
import shutil
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from modelgym_cli.errors import UnavailableError, listing
from modelgym_cli.jobs.job import Job, Outcome
from modelgym_cli.jobs.pools import Pool
from modelgym_cli.jobs.runner import CORES_FOR_A_JOB, JobRunner
from modelgym_cli.trt.cuda import Gpu, all_gpus, names_gpu

_log = logging.getLogger(__name__)

WORKER = (sys.executable, "-m", "modelgym_cli.jobs.command")
_WARNING = "Warning: "
_MOST_CPU_JOBS = 4


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a target's engine is built and run."""

    gpu: Gpu | None
    pool: Pool | None = None
    """The cluster's nodes. None means this machine."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One `mgym` command."""

    key: str
    """A file name that is the same for two steps with the same inputs."""
    label: str
    """The target that asked for it."""
    words: tuple[str, ...]
    gpu: Gpu | None
    """The kind of GPU that it must run on."""
    makes: Path | None
    pool: Pool | None = None
    """The cluster's nodes that it must run on."""
    paths: tuple[tuple[str, str], ...] = ()
    """The words that may name local files, each after the key or the argument that it is the value of."""


@dataclass(frozen=True, kw_only=True)
class StepJob(Job):
    """The job that runs a step."""

    of: Step
    is_alone: bool = False
    device: int | None = None

    @property
    def key(self) -> str:
        return self.of.key


class Executor(ABC):
    """Runs steps as jobs, and remembers those that passed."""

    _runner: JobRunner
    _jobs: int
    """How many steps are started at once."""
    _timings: int
    """The same for steps that run alone."""

    @abstractmethod
    def place_named(self, name: str | None) -> Place:
        """Return what a name in `gpus` means, or raise UnavailableError. None asks for the default."""

    def recall(self, step: Step) -> Outcome | None:
        """Return the outcome of an earlier run in which the step passed, if its output is still there."""
        outcome = self._runner.earlier_outcomes([_job(step)]).get(step.key)
        return outcome if outcome and outcome.result.get("passed", True) else None

    def run(self, title: str, steps: Sequence[Step], *, alone: bool) -> list[Outcome]:
        """Return each step's outcome. With `alone`, no other step runs on a step's machine meanwhile."""
        for step in steps:
            self.forget(step)
        jobs = [replace(_job(step), is_alone=alone) for step in steps]
        outcomes = self._runner.run(title, jobs, at_once=self._timings if alone else self._jobs)
        for step in steps:
            for line in self._runner.log_of(_job(step)).splitlines():
                if line.startswith(_WARNING):
                    _log.warning("%s: %s", step.label, line.removeprefix(_WARNING))
        return outcomes

    def forget(self, step: Step) -> None:
        """Make sure that the step is not recalled."""
        self._runner.forget(_job(step))


class LocalExecutor(Executor):
    """Runs each step in a process of its own, on the least busy GPU of its kind."""

    def __init__(self, folder: Path, *, jobs: int | None, timeout: float) -> None:
        self._gpus = all_gpus()
        # A build times kernels, so by default it has its GPU to itself.
        self._jobs = jobs or len(self._gpus) or min(max((os.cpu_count() or 1) // CORES_FOR_A_JOB, 1), _MOST_CPU_JOBS)
        self._timings = 1
        self._runner = JobRunner(folder=folder, worker=WORKER, timeout=timeout, place=self._place)

    def place_named(self, name: str | None) -> Place:
        if name is None:
            return Place(gpu=next(iter(self._gpus), None))
        for gpu in self._gpus:
            if names_gpu(name, gpu.name):
                return Place(gpu=gpu)
        here = listing(dict.fromkeys(gpu.name for gpu in self._gpus))
        raise UnavailableError(
            f"`gpus` asks for {name}, which this machine lacks. Its GPUs: {here}.",
            "Run this where there is one, name only other models, or change `gpus`.",
        )

    def _place(self, job: Job, running: Sequence[Job]) -> Job:
        assert isinstance(job, StepJob)
        if job.of.gpu is None:
            return job
        load = Counter(each.device for each in running if isinstance(each, StepJob))
        device = min((index for index, gpu in enumerate(self._gpus) if gpu == job.of.gpu), key=lambda at: load[at])
        return replace(job, device=device, arguments={**job.arguments, "words": [*job.of.words, f"--device={device}"]})


def remove_other_steps(folder: Path, keys: Collection[str]) -> None:
    """Delete the results, logs and outputs of all steps but these."""
    for path in folder.glob("*-*"):
        if path.name.partition(".")[0] in keys:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _job(step: Step) -> StepJob:
    arguments = {"words": step.words, "quiet": False}
    return StepJob(step="command", arguments=arguments, makes=step.makes, is_retried=True, of=step)
