"""Runs jobs as Ray tasks, on nodes that share no files with this machine. Ray places them, and retries them."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from modelgym_cli.errors import InputError, MgymError, UnavailableError, first_line
from modelgym_cli.files.outputs import atomic_write, temporary_file_for
from modelgym_cli.jobs.job import Job, Outcome
from modelgym_cli.jobs.needs import Needs
from modelgym_cli.jobs.node_task import Delivery, Order, run_order
from modelgym_cli.jobs.parcels import Parcel, pack
from modelgym_cli.jobs.pools import TYPE_RESOURCE, working_nodes
from modelgym_cli.jobs.runner import CORES_FOR_A_JOB, JobRunner, Started
from modelgym_cli.version import __version__

_RETRIES = 3
# Ray would wait for ever for a node to take the place of the last one of its type.
_SECONDS_WITHOUT_A_NODE = 120
_SECONDS_BETWEEN_LOOKS = 2


@dataclass(kw_only=True)
class _Task:
    job: Job
    reference: Any = None
    error: MgymError | None = None
    """Why it could not start, or was given up."""
    gpu_type: str | None = None
    patience: float = _SECONDS_WITHOUT_A_NODE
    node_seen_at: float = field(default_factory=time.monotonic)

    @property
    def is_over(self) -> bool:
        if self.error or ray.wait([self.reference], timeout=0)[0]:
            return True
        waited = time.monotonic() - self.node_seen_at
        if waited > _SECONDS_BETWEEN_LOOKS and working_nodes(ray, self.gpu_type):
            self.node_seen_at = time.monotonic()
        elif waited > max(self.patience, _SECONDS_BETWEEN_LOOKS):
            self.kill()
            self.error = UnavailableError(
                f"The cluster has had no {self.gpu_type or 'working'} node for {self.patience:g} s.",
                "Add one, and run again.",
            )
        return self.error is not None

    def kill(self) -> None:
        if self.reference is not None:
            ray.cancel(self.reference)


@dataclass(frozen=True, kw_only=True)
class ClusterRunner(JobRunner):
    """Keeps the same files as a JobRunner, and leaves each output where that would. It needs `cluster.connected`."""

    needs: Callable[[Job], Needs]
    _sent: dict[tuple[Path, ...], Parcel] = field(default_factory=dict)
    # A step has a process of its own, so Ray need not start a new worker to free the GPU's memory.
    _task: Any = field(default_factory=lambda: ray.remote(max_calls=0, max_retries=_RETRIES)(run_order))

    def run(self, title: str, jobs: Sequence[Job], **limits: Any) -> list[Outcome]:
        """Return each job's outcome, in order. A file that several of them read is put in Ray's store once."""
        try:
            return super().run(title, jobs, **limits)
        finally:
            self._sent.clear()

    def _start(self, job: Job) -> Started:
        self.forget(job)
        job.save(self.path_of(job, "json"))
        self.path_of(job, "log").write_bytes(b"")
        try:
            needs = self.needs(job)
            order = self._order(job, needs)
        except MgymError as error:
            return _Task(job=job, error=error)
        except OSError as error:
            message = f"Cannot read {error.filename}: {error.strerror}."
            return _Task(job=job, error=InputError(message, "Check the path and its permissions."))
        except RayError as error:
            return _Task(job=job, error=_lost(error))
        gpu_type = needs.pool.gpu_type if needs.pool else None
        reference = self._task.options(name=job.key, **_resources(gpu_type, needs.is_alone)).remote(order)
        patience = min(self.timeout, _SECONDS_WITHOUT_A_NODE)
        return _Task(job=job, reference=reference, gpu_type=gpu_type, patience=patience)

    def _order(self, job: Job, needs: Needs) -> Order:
        outputs = [Path(name).absolute() for name in needs.outputs]
        return Order(
            job=Job(step=job.step, arguments=job.arguments),
            worker=self.worker[1:],
            timeout=self.timeout,
            version=__version__,
            pool=needs.pool,
            working_folder=Path.cwd(),
            names={*needs.inputs, *needs.outputs},
            folders=[Path(name).absolute() for name in needs.inputs if Path(name).is_dir()],
            parcels=[self._parcel(tuple(file.absolute() for file in files)) for files in needs.inputs.values()],
            outputs=outputs,
        )

    def _parcel(self, files: tuple[Path, ...]) -> Parcel:
        if files not in self._sent:
            self._sent[files] = pack(zip(files, files, strict=True))
        return self._sent[files]

    def _finish(self, ended: Started) -> Outcome:
        assert isinstance(ended, _Task)
        if ended.error:
            return Outcome.of_error(ended.error)
        try:
            return self._receive(ended.job, ray.get(ended.reference))
        except RayError as error:
            return Outcome.of_error(_lost(error))
        except MgymError as error:
            return Outcome.of_error(error)

    def _receive(self, job: Job, delivery: Delivery) -> Outcome:
        """Put the outputs in place once all are here, and then the result, by which the job counts as done."""
        with atomic_write(self.path_of(job, "log")) as file:
            file.write(delivery.log)
        with ExitStack() as stack:
            arrived = []
            for path, content in delivery.parcel.contents() if delivery.parcel else ():
                arrived.append(stack.enter_context(temporary_file_for(path)))
                arrived[-1].file.writelines(content)
            for each in arrived:
                each.commit()
                # A job that starts later must get the new content, as of a timing cache.
                for stale in [files for files in self._sent if each.destination in files]:
                    del self._sent[stale]
        with atomic_write(self.path_of(job, "result")) as file:
            file.write(delivery.record)
        return delivery.outcome


def _resources(gpu_type: str | None, is_alone: bool) -> dict[str, Any]:
    """Return what a task asks Ray for, which the smallest node of its type can give."""
    counts = [node["Resources"].get("CPU", 0) for node in working_nodes(ray, gpu_type)]
    cores = min((count for count in counts if count or gpu_type), default=1)
    options: dict[str, Any] = {"num_cpus": cores if is_alone else min(cores, CORES_FOR_A_JOB)}
    if gpu_type is None:
        return options
    if is_alone:
        # Every task that names the type takes a little of this, and a node has one unit however many its GPUs.
        return {**options, "num_gpus": 1, "resources": {f"{TYPE_RESOURCE}{gpu_type}": 1}}
    return {**options, "num_gpus": 1, "accelerator_type": gpu_type}


def _lost(error: Exception) -> UnavailableError:
    # An error from inside a task starts with its traceback.
    cause = getattr(error, "cause", None) or error
    return UnavailableError(
        f"Ray gave up on it, with {type(cause).__name__}: {first_line(cause)}",
        "Ray's logs on the node may say why. Run again to go on from here.",
    )
