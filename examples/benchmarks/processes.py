"""Keeps each route of a benchmark in a process of its own, so that all are built at once and each fails alone."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import routes

SPAWN = multiprocessing.get_context("spawn")
PASSED = "passed"
FAILED = "FAILED"
NOT_VERIFIED = "-"
# The seconds that a route which is ready may take over one request.
CALL_LIMIT = 60

# In a route's own process, the object that `RouteProcess` made there.
_worker: Any = None


class RouteProcess:
    """A process that makes a worker, which has a `verdict`, and then runs its methods on request."""

    def __init__(self, model: str, route: object, make_worker: Callable, *arguments: object) -> None:
        self.model = model
        self.route = route
        self.error: str | None = None
        """The first thing that went wrong."""
        self._process = ProcessPoolExecutor(1, SPAWN)
        self._pid = self._process.submit(os.getpid)
        self.prepared = self._process.submit(_make_worker, f"{model}, {route}", make_worker, *arguments)
        self.verdict: str | None = None
        """What `verify` found. None if the route never became ready."""

    def start(self, method: str, *arguments: object) -> Future:
        """Start one of the worker's methods. `result` waits for it."""
        try:
            return self._process.submit(_call_worker, method, *arguments)
        except RuntimeError as error:  # The process has died.
            failed = Future()
            failed.set_exception(error)
            return failed

    def result(self, request: Future, patience: float = CALL_LIMIT) -> Any:
        """Return a request's result. If it fails or takes too long, note the error and return None."""
        if not wait([request], patience).done:
            os.kill(self._pid.result(), signal.SIGKILL)
            self.error = self.error or "it took too long"
            log(f"{self.model}, {self.route} took too long")
            return None
        if error := request.exception():
            if not self.error:
                self.error = f"{error!r:.300}"
                print(f"{self.model}, {self.route} failed:", file=sys.stderr)
                traceback.print_exception(error)
            return None
        return request.result()

    def call(self, method: str, *arguments: object) -> Any:
        """Run one of the worker's methods, and return its result, or None if it failed."""
        return self.result(self.start(method, *arguments))

    @property
    def outcome(self) -> str:
        """What `verify` found, or the error that stopped the route."""
        return f"ERROR {self.error}" if self.error else self.verdict

    @property
    def succeeded(self) -> bool:
        """Whether nothing has gone wrong with the route."""
        return self.outcome in (PASSED, NOT_VERIFIED)


def _make_worker(label: str, make_worker: Callable, *arguments: object) -> str:
    global _worker
    _worker = make_worker(*arguments)
    log(f"{label} is ready")
    return _worker.verdict


def _call_worker(method: str, *arguments: object) -> Any:
    return getattr(_worker, method)(*arguments)


def log(message: str) -> None:
    """Tell the user of a step, with the time."""
    print(time.strftime("%X"), message, file=sys.stderr, flush=True)


def wait_until_prepared(processes: Sequence[RouteProcess], patience: float) -> None:
    """Wait for every route to be ready, and give up those that take more than `patience` seconds."""
    wait([process.prepared for process in processes], patience)
    for process in processes:
        process.verdict = process.result(process.prepared, patience=0)


def start_exports(work: Path, model: str, kinds: Iterable[str], manager) -> dict:
    """Start a process for each kind of export, and return by kind the event that is set when it ends."""
    events = {}
    for kind in dict.fromkeys(kinds):
        events[kind] = manager.Event()
        SPAWN.Process(target=_export, args=(work, model, kind, events[kind])).start()
    return events


def _export(work: Path, model: str, kind: str, ended) -> None:
    try:
        routes.export(work, model, kind)
        log(f"{model} is exported as {kind}")
    finally:
        # Even after a failure, so that no route waits for ever.
        ended.set()


def use_work_folder(work: Path) -> None:
    """Make the folder, and set what the routes' processes inherit."""
    work.mkdir(parents=True, exist_ok=True)
    os.environ.update(MGYM_CACHE=str(work / "kernels"), OMP_NUM_THREADS="2")
