"""Does the work in a child process, so that a native crash or a signal still ends in a message and a true exit code.

Outputs take their names only when whole, so the worker can be killed at any moment.
"""

import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from modelgym_cli.cli.status import worker_status
from modelgym_cli.cli.terminal import Terminal
from modelgym_cli.errors import ToolError, UnavailableError
from modelgym_cli.files.outputs import remove_partial_files, scratch_folder
from modelgym_cli.jobs.process import LAST_WORDS, die_with_parent, signal_name

_STOP_SIGNALS = {signal.SIGINT: "Interrupted", signal.SIGTERM: "Terminated", signal.SIGHUP: "Hung up"}
# Shells give a command that a signal stopped this exit code plus the signal's number.
_SIGNAL_EXIT_BASE = 128
_OUTPUTS_INTACT = "Each output is whole: the old one, or the new."


@dataclass(frozen=True, kw_only=True)
class _Ending:
    code: int
    """The worker's exit code, or minus the number of the signal that killed it."""
    stopped_by: signal.Signals | None = None
    """The signal that asked the supervisor to kill the worker, if one did."""

    @property
    def is_crash(self) -> bool:
        """Whether the worker brought its end on itself."""
        return self.code < 0 and -self.code not in (signal.SIGKILL, *_STOP_SIGNALS)


def supervised(work: Callable[[], int], terminal: Terminal) -> int:
    """Run `work` in a forked worker and return its exit code. If the worker is killed, say why."""
    # A signal that the caller ignores, as under nohup, stays ignored.
    stops = {number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN}
    watched = {*stops, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Blocked before the fork, so that none is lost before the wait begins.
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    supervisor = os.getpid()
    with scratch_folder() as scratch:
        worker = os.fork()
        if worker == 0:
            # Ctrl-C reaches both processes, and only the supervisor acts on it.
            for number in stops:
                signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
            _work_and_exit(work, supervisor, scratch)
        ending = _wait_for(worker, watched)
        if ending.is_crash and (job := next(scratch.glob(f"*/{LAST_WORDS}"), None)):
            signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
            return supervised(partial(_explain_crash, job, ending, terminal), terminal)
    if ending.code >= 0:
        return ending.code
    if output := worker_status.growing_output:
        remove_partial_files(output, min_age=0)
    return _report_death(ending, terminal)


def _work_and_exit(work: Callable[[], int], supervisor: int, scratch: Path) -> NoReturn:
    code = ToolError.exit_code
    try:
        # Libraries' temporary files go where the supervisor removes them, however the worker ends.
        os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
        die_with_parent(supervisor)
        code = work()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        # Libraries' exit handlers can only add crashes: everything of ours is closed by now.
        os._exit(code)


def _wait_for(worker: int, watched: set[signal.Signals]) -> _Ending:
    """Wait until the worker ends. A stop signal kills it, since native code may never look at a gentler one."""
    while True:
        received = signal.Signals(signal.sigwait(watched))
        if received != signal.SIGCHLD:
            os.kill(worker, signal.SIGKILL)
            _, status = os.waitpid(worker, 0)
            return _Ending(code=os.waitstatus_to_exitcode(status), stopped_by=received)
        # SIGCHLD also comes when the worker is only paused or resumed.
        ended, status = os.waitpid(worker, os.WNOHANG)
        if ended:
            return _Ending(code=os.waitstatus_to_exitcode(status))


def _explain_crash(job: Path, ending: _Ending, terminal: Terminal) -> int:
    """Find the node on which TensorRT crashed, and report it."""
    from modelgym_cli.api.build.refusals.inquiry import explain_crash

    terminal.take_over()
    with terminal.watching():
        error = explain_crash(job, signal_name(-ending.code))
    terminal.fail(error.message, error.hint)
    return error.exit_code


def _report_death(ending: _Ending, terminal: Terminal) -> int:
    """Say what killed the worker and during which task, and return the exit code for that."""
    terminal.take_over()
    during = f" during: {worker_status.task}" if worker_status.task else ""
    if ending.stopped_by is not None:
        terminal.fail(f"{_STOP_SIGNALS[ending.stopped_by]}{during}.", _OUTPUTS_INTACT)
        return _SIGNAL_EXIT_BASE + ending.stopped_by
    if ending.code == -signal.SIGKILL:
        terminal.fail(
            f"The work was killed{during}, most likely for want of memory.", "Free some, or use smaller shapes."
        )
        return UnavailableError.exit_code
    terminal.fail(
        f"Native code crashed with {signal_name(-ending.code)}{during}.",
        f"{_OUTPUTS_INTACT} Try another --precision, --no-optimize or another TensorRT version. -v shows its log.",
    )
    return ToolError.exit_code
