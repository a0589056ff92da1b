"""`self_test`: plans the rows, runs each in a worker, times those that passed, and makes the report."""

import logging
import os
import platform
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path

from modelgym_cli.api.doctor import diagnose
from modelgym_cli.api.selftest.graphs import GRAPHS, SeededGraph
from modelgym_cli.api.selftest.privacy import anonymous
from modelgym_cli.errors import InputError
from modelgym_cli.files.inputs import StrPath
from modelgym_cli.files.json_records import from_record
from modelgym_cli.files.outputs import check_outputs, scratch_folder
from modelgym_cli.formats.self_test import SelfTestReport, SelfTestRow, Status
from modelgym_cli.jobs.job import Job
from modelgym_cli.jobs.runner import JobRunner
from modelgym_cli.settings.precision import Precision
from modelgym_cli.trt.builder.compiler import MIN_COMPUTE_CAPABILITY
from modelgym_cli.trt.cuda import Gpu, describe_gpu, find_gpu
from modelgym_cli.trt.sdk import Sdk, load_sdk

_log = logging.getLogger(__name__)

# The workers fill the cores, so NumPy's own threads would only take turns.
WORKER = ("env", "OPENBLAS_NUM_THREADS=1", sys.executable, "-m", "modelgym_cli.api.selftest.steps")
_MOST_WORKERS = 16
# What is set aside for each worker, on the host and on the GPU. A Jetson has one memory for both.
_WORKER_BYTES = 2 * 2**30


def self_test(
    output: StrPath | None = None,
    *,
    sdk: str | None = None,
    device: int = 0,
    only: str = "*",
    seed: int = 0,
    timeout: float = 300,
) -> SelfTestReport:
    """Build, run, verify and time seeded graphs in each precision, with and without the speed rewrites.

    It needs neither PyTorch nor a network. A wrong engine, a crash or a hang fails its own row. With no GPU,
    TensorRT-RTX still builds every engine, and the report is false since none ran.

    Args:
        output: Where to write the report, as JSON. It holds no user name, host name or path.
        sdk: 'tensorrt', 'rtx' or 'auto'. None leaves the choice to MGYM_SDK.
        device: The index of the GPU.
        only: A glob over the names of the rows to run, such as 'encoder-int8-*'.
        seed: The seed of the weights and the inputs.
        timeout: The seconds after which a row counts as hung.
    """
    started = time.monotonic()
    if seed < 0:
        raise InputError(f"The seed is {seed}.", "Give 0 or more.")
    check_outputs([Path(output)] if output else [])
    loaded = load_sdk(sdk)
    gpu = find_gpu(device) if loaded.builds_without_gpu else describe_gpu(device)
    planned = [row for row in _plan(loaded, gpu) if fnmatchcase(row.name, only)]
    if not planned:
        raise InputError(f"No row of the self-test matches '{only}'.", "Rows have names such as encoder-fp16-plain.")
    if gpu and (caveat := loaded.gpu_caveat(gpu)):
        _log.warning("%s", caveat)

    with scratch_folder() as folder:
        runner = JobRunner(folder=folder, worker=WORKER, timeout=timeout)
        workers = _Workers(runner=runner, sdk=loaded.name, device=device, gpu=gpu, seed=seed)
        rows = {row.name: row for row in planned}
        rows |= workers.check([row for row in planned if row.status != Status.SKIPPED])
        rows |= workers.time([row for row in rows.values() if row.status == Status.PASSED])

    report = SelfTestReport(
        date=date.today().isoformat(),
        platform=f"{platform.system()} {platform.machine()}",
        versions={name: version for name, version in diagnose(sdk=sdk, device=device).versions.items() if version},
        sdk=loaded.to_json(),
        gpu=gpu.to_json() if gpu else None,
        seed=seed,
        seconds=round(time.monotonic() - started, 1),
        rows=tuple(rows.values()),
    )
    if output:
        report.save(output)
    return report


def _plan(sdk: Sdk, gpu: Gpu | None) -> Iterator[SelfTestRow]:
    """Yield every row. One that is not skipped counts as failed until a worker says otherwise."""
    for name, graph in GRAPHS.items():
        for precision in graph.precisions:
            reason = _skip_reason(graph, precision, sdk, gpu)
            status = Status.SKIPPED if reason else Status.FAILED
            for rewrites in (False, True):
                yield SelfTestRow(name, precision.value, rewrites, status, detail=reason)


def _skip_reason(graph: SeededGraph, precision: Precision, sdk: Sdk, gpu: Gpu | None) -> str:
    needed = MIN_COMPUTE_CAPABILITY.get(precision, 0)
    if gpu and gpu.compute_capability < needed:
        return f"{precision} needs compute capability {needed / 10} or more"
    if graph.has_convolutions and precision == Precision.FP8 and not sdk.capabilities.fp8_conv:
        return "this SDK has no working FP8 convolution"
    return ""


@dataclass(frozen=True, kw_only=True)
class _Workers:
    """Takes rows through the steps of `steps.py`. Each method returns the rows as they then are, by name."""

    runner: JobRunner
    sdk: str
    device: int
    gpu: Gpu | None
    seed: int

    def check(self, rows: Sequence[SelfTestRow]) -> dict[str, SelfTestRow]:
        """Build and verify the engines side by side, each in a process of its own."""
        jobs = [self._check_job(row) for row in rows]
        outcomes = self.runner.run("Building and verifying engines", jobs, at_once=self._at_once())
        checked = {}
        for row, outcome in zip(rows, outcomes, strict=True):
            if outcome.failure:
                checked[row.name] = _failed(row, outcome.failure)
            else:
                checked[row.name] = from_record(outcome.result["row"], SelfTestRow)
        return checked

    def time(self, rows: Sequence[SelfTestRow]) -> dict[str, SelfTestRow]:
        """Time the engines one after another, with nothing else running.

        They have all run before, so they share a process, whose start takes far longer than a timing. If it fails,
        each gets its own.
        """
        if not rows:
            return {}
        arguments = {"folders": [self._folder(row) for row in rows], "sdk": self.sdk, "device": self.device}
        (outcome,) = self.runner.run("Timing engines", [Job(step="time", arguments=arguments)])
        if not outcome.failure:
            return {row.name: replace(row, gpu_ms=ms) for row, ms in zip(rows, outcome.result["gpu_ms"], strict=True)}
        if len(rows) == 1:
            return {rows[0].name: _failed(rows[0], f"while it was timed, {outcome.failure}")}
        return {row.name: self.time([row])[row.name] for row in rows}

    def _check_job(self, row: SelfTestRow) -> Job:
        engine = {"folder": self._folder(row), "graph": row.graph, "precision": row.precision, "rewrites": row.rewrites}
        machine = {"sdk": self.sdk, "device": self.device, "has_gpu": self.gpu is not None}
        return Job(step="check", arguments={**engine, **machine, "seed": self.seed})

    def _folder(self, row: SelfTestRow) -> str:
        return str(self.runner.folder / row.name)

    def _at_once(self) -> int:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if self.gpu:
            memory = min(memory, self.gpu.memory_bytes)
        return max(1, min(len(os.sched_getaffinity(0)), memory // _WORKER_BYTES, _MOST_WORKERS))


def _failed(row: SelfTestRow, error: str) -> SelfTestRow:
    """Return the row with an error's text, which is the only part of a report that mgym does not word itself."""
    return replace(row, status=Status.FAILED, detail=anonymous(error))
