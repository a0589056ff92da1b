"""Runs a project's steps on a Ray cluster."""

import sys
from pathlib import Path

from modelgym_cli.api import inputs
from modelgym_cli.jobs.cluster_runner import ClusterRunner
from modelgym_cli.jobs.job import Job
from modelgym_cli.jobs.needs import Needs
from modelgym_cli.jobs.pools import Pools
from modelgym_cli.project.executor import WORKER, Executor, Place, Step, StepJob
from modelgym_cli.project.reading import TIMING_CACHE

# How to find the files behind a key, or behind one of a command's arguments, where that is not a plain path.
_FILES = {
    "onnx": inputs.of_onnx,
    "engine": inputs.of_engine,
    "source": inputs.of_model,
    "against": inputs.of_model,
    "torch_model": inputs.of_model,
    "processor": inputs.of_processor,
    "metric": inputs.of_metric,
}


class ClusterExecutor(Executor):
    """Runs each step as a Ray task, on a node with its type of GPU."""

    def __init__(self, folder: Path, pools: Pools, *, jobs: int | None, timeout: float) -> None:
        self._pools = pools
        self._jobs = jobs or sys.maxsize
        # Ray keeps timings apart, and lets each node run one.
        self._timings = self._jobs
        self._runner = ClusterRunner(folder=folder, worker=WORKER, timeout=timeout, needs=_needs)

    def place_named(self, name: str | None) -> Place:
        pool = self._pools.named(name, "`gpus`")
        return Place(gpu=pool.gpu, pool=pool)


def _needs(job: Job) -> Needs:
    assert isinstance(job, StepJob)
    step = job.of
    files: dict[str, list[Path]] = {}
    for key, name in step.paths:
        files.setdefault(name, []).extend(_files(step, key, name))
    outputs = [str(step.makes)] if step.makes else []
    outputs += [name for key, name in step.paths if key == TIMING_CACHE]
    return Needs(inputs=files, outputs=outputs, pool=step.pool, is_alone=job.is_alone)


def _files(step: Step, key: str, name: str) -> list[Path]:
    if key == "data" and step.words[0] == "eval":
        columns = [word.removeprefix("--column=") for word in step.words if word.startswith("--column=")]
        return inputs.of_labelled(name, next(iter(columns), None))
    return _FILES.get(key, inputs.of_path)(name)
