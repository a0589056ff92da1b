"""A node's side of a job: lays the driver's files out in a mirror, runs the job there, and packs what it made."""

import glob
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelgym_cli.errors import InputError, MgymError, UnavailableError
from modelgym_cli.files.folders import files_under
from modelgym_cli.files.mirror import MIRROR_VARIABLE
from modelgym_cli.files.outputs import scratch_folder
from modelgym_cli.jobs.failures import explain_failure
from modelgym_cli.jobs.job import Job, Outcome
from modelgym_cli.jobs.machine import sdk_digests
from modelgym_cli.jobs.parcels import Parcel, pack
from modelgym_cli.jobs.pools import Pool
from modelgym_cli.jobs.runner import JobRunner
from modelgym_cli.version import __version__

_FLAG_AND_VALUE = re.compile(r"(--[\w-]+=)?(.*)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Order:
    """All that a node is told about a job. Its paths are the driver's."""

    job: Job
    worker: Sequence[str]
    """The arguments for the node's own Python that run a job."""
    timeout: float
    version: str
    pool: Pool | None
    working_folder: Path
    names: Collection[str]
    """The arguments that name files."""
    folders: Sequence[Path]
    """The folders that must exist, even if no file in them is sent."""
    parcels: Sequence[Parcel]
    outputs: Sequence[Path]


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """All that comes back from a job."""

    outcome: Outcome
    record: bytes = b""
    """The content of its result file."""
    log: bytes = b""
    parcel: Parcel | None = None
    """Its outputs. A job that failed has none."""


def run_order(order: Order) -> Delivery:
    """Run a job on this node, and leave nothing of it behind."""
    try:
        _check_node(order)
        with scratch_folder() as scratch:
            return _Mirror(root=scratch.resolve() / "driver").run(order, scratch / "job")
    except MgymError as error:
        return Delivery(outcome=Outcome.of_error(error))
    except OSError as error:
        # The file's name would be that of the copy, which the user never sees.
        unnamed = OSError(error.errno, error.strerror, "the step's files on its node")
        return Delivery(outcome=Outcome.of_error(explain_failure(unnamed, "Check the node's TMPDIR.")))


def _check_node(order: Order) -> None:
    """Refuse a node that has joined or changed since the step was named after its pool."""
    if order.version != __version__ or (order.pool and order.pool.sdks != sdk_digests()):
        raise UnavailableError(
            "Its node has another mgym or SDK than the cluster had when the run began.", "Run again to see which."
        )


@dataclass(frozen=True, kw_only=True)
class _Mirror:
    root: Path

    def run(self, order: Order, job_folder: Path) -> Delivery:
        self._unpack(order)
        before = self._outputs(order.outputs)
        job = replace(order.job, arguments=self._moved(order.job.arguments, order.names))
        variables = {MIRROR_VARIABLE: str(self.root)} | ({"MGYM_SDK": order.pool.default_sdk} if order.pool else {})
        runner = JobRunner(
            folder=job_folder,
            worker=(sys.executable, *order.worker),
            timeout=order.timeout,
            working_folder=self._place(order.working_folder),
            variables=variables,
        )
        (outcome,) = runner.run(job.step, [job])
        made = [file for file, stamp in self._outputs(order.outputs).items() if before.get(file) != stamp]
        return Delivery(
            outcome=replace(outcome, result=json.loads(self._unmirrored(json.dumps(outcome.result).encode()))),
            record=self._unmirrored(runner.path_of(job, "result").read_bytes()),
            log=self._unmirrored(runner.path_of(job, "log").read_bytes()),
            parcel=None if outcome.failure else self._pack(made),
        )

    def _place(self, path: Path) -> Path:
        place = self.root / path.relative_to(path.anchor)
        if not Path(os.path.normpath(place)).is_relative_to(self.root):
            raise InputError(f"{path} climbs above the root folder.", "Write it with no '..'.")
        return place

    def _unpack(self, order: Order) -> None:
        for folder in (order.working_folder, *order.folders):
            self._place(folder).mkdir(parents=True, exist_ok=True)
        for parcel in order.parcels:
            parcel.unpack(self._place)

    def _moved(self, value: Any, names: Collection[str]) -> Any:
        """Point the arguments that name files into the mirror. A relative path leads there as it is."""
        if isinstance(value, Mapping):
            return {key: self._moved(item, names) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._moved(item, names) for item in value]
        if isinstance(value, str) and (word := _FLAG_AND_VALUE.fullmatch(value)):
            flag, name = word.groups("")
            if name in names and Path(name).is_absolute():
                return f"{flag}{self.root}{name}"
        return value

    def _outputs(self, outputs: Iterable[Path]) -> dict[Path, tuple[int, int]]:
        """Return the files that lie at or beside the outputs, each with numbers that change if it is written."""
        places = [self._place(output) for output in outputs]
        found = [path for place in places for path in sorted(place.parent.glob(f"{glob.escape(place.stem)}*"))]
        files = [file for path in found for file in files_under(path) if file.suffix != ".lock"]
        return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}

    def _pack(self, files: Sequence[Path]) -> Parcel:
        for file in files:
            # A manifest names its source, its data and its plugins.
            if file.suffix == ".json":
                file.write_bytes(self._unmirrored(file.read_bytes()))
        return pack((Path("/", file.relative_to(self.root)), file) for file in files)

    def _unmirrored(self, text: bytes) -> bytes:
        """Make each path in plain text or JSON the driver's again."""
        return text.replace(json.dumps(str(self.root))[1:-1].encode(), b"").replace(os.fsencode(self.root), b"")
