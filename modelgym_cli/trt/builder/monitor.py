"""Turns TensorRT's build phases into progress tasks, and lets Ctrl-C stop a build."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from modelgym_cli import progress
from modelgym_cli.trt.sdk import Sdk


@contextmanager
def build_monitor(sdk: Sdk) -> Iterator[Any]:
    # TensorRT calls from its own threads, which do not see this one's context.
    reporter = progress.current_reporter()
    tasks: dict[str, int] = {}
    steps_done: dict[str, int] = {}
    interrupted = threading.Event()

    class Monitor(sdk.api.IProgressMonitor):  # type: ignore[misc, name-defined]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            tasks[phase_name] = reporter.start(phase_name, num_steps, minor=bool(parent_phase))
            steps_done[phase_name] = 0

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in tasks:
                reporter.advance(tasks[phase_name], step + 1 - steps_done[phase_name])
                steps_done[phase_name] = step + 1
            return not interrupted.is_set()

        def phase_finish(self, phase_name: str) -> None:
            if phase_name in tasks:
                reporter.finish(tasks.pop(phase_name))

    # The bindings swallow a KeyboardInterrupt raised in a callback, so note the signal and raise after.
    catches = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if catches:
        signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield Monitor()
    finally:
        if catches:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        for task in tasks.values():
            reporter.finish(task)
    if interrupted.is_set():
        raise KeyboardInterrupt
