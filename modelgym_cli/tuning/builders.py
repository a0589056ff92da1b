"""Finds out where a search builds: on this machine, or on a cluster's nodes with one type of GPU."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from modelgym_cli.errors import InputError, MgymError
from modelgym_cli.files.outputs import scratch_folder
from modelgym_cli.jobs.cluster import connected
from modelgym_cli.jobs.job import Job
from modelgym_cli.jobs.pools import Pool, survey
from modelgym_cli.tuning import trial
from modelgym_cli.tuning.schedule import Schedule, builds_at_once


@dataclass(frozen=True, kw_only=True)
class Builders:
    """The result of the step `machine`, with the nodes that gave it."""

    description: str
    """The GPU and the SDK's release."""
    sdk: str
    times_kernels: bool
    fits_gelu: bool
    pool: Pool | None = None

    def at_once(self, model_files: Sequence[Path]) -> int:
        """Return how many builds to start together. On a cluster, Ray holds each back until a GPU is free."""
        return sys.maxsize if self.pool else builds_at_once(model_files, times_kernels=self.times_kernels)


@contextmanager
def find_builders(
    *, sdk: str | None, device: int, ray: str | None, gpu: str | None, trial_timeout: float, deadline: float
) -> Iterator[Builders]:
    """Give the builders that these arguments of `tune` ask for. A cluster stays connected meanwhile."""
    if ray is None:
        if gpu is not None:
            raise InputError("--gpu chooses among a cluster's GPU types.", "Add --ray, or use --device.")
        yield Builders(**trial.machine(sdk, device))
        return
    if device:
        raise InputError("--device cannot apply with --ray, since Ray chooses the GPU.", "Give its type as --gpu.")
    with connected(ray) as cluster:
        pool = survey(cluster).named(gpu, "--gpu")
        with scratch_folder() as folder:
            schedule = Schedule.in_folder(folder, trial_timeout=trial_timeout, deadline=deadline, pool=pool)
            job = Job(step="machine", arguments={"sdk": sdk})
            try:
                outcome = schedule.run_required("Asking a node for its GPU", job, doing="waiting for a GPU")
            except MgymError as error:
                raise type(error)(f"On the {pool.gpu_type or 'CPU'} nodes: {error.message}", error.hint) from None
        yield Builders(**outcome.result, pool=pool)
