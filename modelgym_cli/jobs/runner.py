"""Runs trials in processes of their own, so that a crash or a hang costs one candidate, and keeps their results."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelgym_cli import progress
from modelgym_cli.errors import UnavailableError
from modelgym_cli.files.outputs import atomic_write
from modelgym_cli.jobs.process import PARENT_VARIABLE, signal_name

WORKER = (sys.executable, "-m", "modelgym_cli.tuning.trial")
OUT_OF_TIME = "the time limit came first"
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Job:
    step: str
    arguments: Mapping[str, Any]
    depends_on: str = ""
    """Stands for the content of the files that the arguments name."""
    makes: Path | None = None
    is_retried: bool = False
    """A failure of it is not taken over from an earlier run."""

    @property
    def key(self) -> str:
        text = json.dumps([self.step, self.arguments, self.depends_on], sort_keys=True)
        return f"{self.step}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Outcome:
    result: Mapping[str, Any]
    exit_code: int = 0
    is_resumed: bool = False

    @property
    def failure(self) -> str | None:
        message: str | None = self.result.get("error", {}).get("message")
        return message


def _failed(message: str, exit_code: int = 4) -> Outcome:
    return Outcome({"error": {"message": message, "hint": ""}}, exit_code)


class JobRunner:
    def __init__(self, folder: Path, timeout: float) -> None:
        self.folder, self._timeout = folder, timeout

    def run(self, title: str, jobs: Sequence[Job], at_once: int, deadline: float) -> list[Outcome]:
        outcomes = {job.key: found for job in jobs if (found := self._recorded(job))}
        waiting = [job for job in jobs if job.key not in outcomes]
        running: dict[str, tuple[subprocess.Popen[bytes], float]] = {}
        try:
            with progress.task(title, len(waiting)) as advance:
                while (waiting or running) and time.monotonic() < deadline:
                    while waiting and len(running) < at_once:
                        job = waiting.pop(0)
                        running[job.key] = self._start(job), time.monotonic()
                    time.sleep(_POLL_SECONDS)
                    for key, (process, start) in list(running.items()):
                        if process.poll() is not None or time.monotonic() - start > self._timeout:
                            outcomes[key] = self._finish(key, running.pop(key)[0])
                            advance(1)
        finally:
            for process, _ in running.values():
                _stop(process)
        return [outcomes.get(job.key) or _failed(OUT_OF_TIME) for job in jobs]

    def _path(self, key: str, kind: str) -> Path:
        return self.folder / f"{key}.{kind}"

    def _recorded(self, job: Job) -> Outcome | None:
        """A job that printed its whole result has finished, even if the search did not live to see it."""
        try:
            outcome = Outcome(json.loads(self._path(job.key, "result").read_bytes()), is_resumed=True)
        except (OSError, ValueError):
            return None
        if outcome.failure:
            return outcome if outcome.result.get("lasting") and not job.is_retried else None
        return outcome if job.makes is None or job.makes.exists() else None

    def _start(self, job: Job) -> "subprocess.Popen[bytes]":
        with atomic_write(file := self._path(job.key, "json")) as stream:
            stream.write(json.dumps({"step": job.step, "arguments": job.arguments}, indent=2).encode())
        with self._path(job.key, "result").open("wb") as result, self._path(job.key, "log").open("wb") as log:
            return subprocess.Popen(
                [*WORKER, file],
                stdin=subprocess.DEVNULL,
                stdout=result,
                stderr=log,
                start_new_session=True,
                env={**os.environ, PARENT_VARIABLE: str(os.getpid())},
            )

    def _finish(self, key: str, process: "subprocess.Popen[bytes]") -> Outcome:
        code, path = process.poll(), self._path(key, "result")
        _stop(process)
        if code is None:
            return _failed(f"it was stopped after {self._timeout:g} s, taken for a hang")
        try:
            outcome = Outcome(json.loads(path.read_bytes()), code)
        except ValueError:
            last = self._path(key, "log").read_text(errors="replace").strip().rpartition("\n")[2][:200]
            outcome = _failed(f"it crashed with {signal_name(-code)}" if code < 0 else f"it crashed: {last}")
        # Want of memory or disk may be gone next time. Any other failure would only come again.
        if outcome.failure and code not in (UnavailableError.exit_code, -signal.SIGKILL):
            with atomic_write(path) as file:
                file.write(json.dumps({**outcome.result, "lasting": True}).encode())
        return outcome


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
