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
    """Yield a TensorRT progress monitor. If Ctrl-C stopped the build, raise KeyboardInterrupt after the block."""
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

    try:
        with _deferred_interrupt(interrupted):
            yield Monitor()
    finally:
        for task in tasks.values():
            reporter.finish(task)
    if interrupted.is_set():
        raise KeyboardInterrupt


@contextmanager
def _deferred_interrupt(interrupted: threading.Event) -> Iterator[None]:
    """Make Ctrl-C set the event, since the bindings swallow a KeyboardInterrupt that is raised in a callback."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
