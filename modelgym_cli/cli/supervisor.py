"""Does the work in a child process, so that a native crash or a signal still ends in a message and a true exit code.

Outputs take their names only when whole, so the child can be killed at any moment.
"""

import mmap
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from modelgym_cli.cli import terminal
from modelgym_cli.errors import ToolError, UnavailableError
from modelgym_cli.files.outputs import scratch_folder
from modelgym_cli.jobs.process import die_with_parent, signal_name

_STOPS = {signal.SIGINT: "Interrupted", signal.SIGTERM: "Terminated", signal.SIGHUP: "Hung up"}
_INTACT = "Each output is whole: the old one, or the new."


def supervised(work: Callable[[], int], screen: terminal.Terminal) -> int:
    # A signal that the caller ignores, as under nohup, stays ignored.
    stops = {number for number in _STOPS if signal.getsignal(number) != signal.SIG_IGN}
    status, parent, watched = mmap.mmap(-1, 512), os.getpid(), {*stops, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    with scratch_folder() as scratch:
        if not (child := os.fork()):
            for number in stops:
                signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
            _work_in_child(work, parent, status)
        ended = 0
        while not ended and (received := signal.sigwait(watched)) == signal.SIGCHLD:
            ended, state = os.waitpid(child, os.WNOHANG)
        if not ended:
            os.kill(child, signal.SIGKILL)
            state = os.waitpid(child, 0)[1]
    code = os.waitstatus_to_exitcode(state)
    if code >= 0:
        return code
    has_answered, doing = status[0], status[1:].partition(b"\0")[0].decode(errors="ignore")
    screen.recover(has_answered=bool(has_answered))
    during = f" during: {doing}" if doing else ""
    if not ended:
        screen.fail(f"{_STOPS[signal.Signals(received)]}{during}.", _INTACT)
        return 128 + received
    if code == -signal.SIGKILL:
        screen.fail(
            f"The work was killed{during}, most likely for want of memory.", "Free some, or use smaller shapes."
        )
        return UnavailableError.exit_code
    screen.fail(
        f"Native code crashed with {signal_name(-code)}{during}.",
        f"{_INTACT} Try another --precision, --no-optimize or another TensorRT version. -v shows its log.",
    )
    return ToolError.exit_code


def _work_in_child(work: Callable[[], int], parent: int, status: mmap.mmap) -> NoReturn:
    code = ToolError.exit_code
    try:
        die_with_parent(parent)
        terminal.share_status(status)
        code = work()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        # Libraries' exit handlers can only add crashes: everything of ours is closed by now.
        os._exit(code)
